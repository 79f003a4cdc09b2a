//! Progress on stderr: redrawn in place on a terminal, else one line per change.

use std::time::{Duration, Instant};

use drover_proto::pb;

use super::board::{Board, Changes};
use super::render::lines::Lines;
use super::render::live;
use super::terminal::{self, Screen};

pub const REDRAW: Duration = Duration::from_millis(200);

pub struct Display {
    pub board: Board,
    title: String,
    start: Instant,
    screen: Option<Screen>,
    pub lines: Lines,
}

impl Display {
    pub fn new(verb: &str, what: &str) -> Self {
        Self {
            board: Board::default(),
            title: format!("{verb} {what}"),
            start: Instant::now(),
            screen: Screen::open(),
            lines: Lines::default(),
        }
    }

    /// For when something else writes to the same terminal.
    pub fn plain(self) -> Self {
        Self { screen: None, ..self }
    }

    /// `whole` says that a VM not in `update` is gone.
    pub fn update(&mut self, update: pb::StatusReply, whole: bool) -> Changes {
        let now = self.start.elapsed();
        let changes = self.board.absorb(update, whole, now);
        if self.screen.is_none() {
            terminal::note(&self.lines.next(&self.board, &changes, now));
        }
        changes
    }

    pub fn draw(&mut self) {
        if let Some(screen) = &mut self.screen {
            screen.draw(&live::frame(
                &self.title,
                &self.board,
                self.start.elapsed(),
                screen.size(),
            ));
        } else {
            // A wait becomes news by lasting.
            let now = self.start.elapsed();
            terminal::note(&self.lines.next(&self.board, &Changes::default(), now));
        }
    }

    /// Prints a line that stays.
    pub fn say(&mut self, text: &str) {
        if let Some(screen) = &mut self.screen {
            screen.draw("");
        }
        terminal::note(text);
    }
}
