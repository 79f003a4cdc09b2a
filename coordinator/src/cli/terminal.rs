//! The only code that writes to stdout and stderr. It lets no control character through, and a
//! closed pipe is no error.

use std::fs::File;
use std::io::{self, BufRead, BufReader, IsTerminal, Write};
use std::sync::OnceLock;

use console::{Term, style};

use super::render::text::printable;

/// Writes whole lines to stdout. False once the pipe is closed.
pub fn stdout(text: &str) -> bool {
    let mut stdout = io::stdout().lock();
    let written = text.lines().try_for_each(|line| writeln!(stdout, "{}", printable(line)));
    match written.and_then(|()| stdout.flush()) {
        Ok(()) => true,
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => false,
        // Any other error, such as a full disk, is fatal: half a document must not pass for success.
        Err(error) => {
            stderr(&format!("error: cannot write to stdout: {error}"));
            std::process::exit(1)
        }
    }
}

/// Writes whole lines to stderr.
pub fn stderr(text: &str) {
    let lines: String = text.lines().map(|line| coloured(printable(line)) + "\n").collect();
    let _ = io::stderr().write_all(lines.as_bytes());
}

fn coloured(line: String) -> String {
    match line.split_once(':') {
        Some(("error", rest)) => format!("{}:{rest}", style("error").for_stderr().red().bold()),
        Some(("warning", rest)) => format!("{}:{rest}", style("warning").for_stderr().yellow()),
        _ => line,
    }
}

pub fn stdout_is_terminal() -> bool {
    io::stdout().is_terminal()
}

/// The terminal itself, once stdin is a pipe that holds a fleet file.
static KEYBOARD: OnceLock<File> = OnceLock::new();

/// Leaves stdin to a fleet file. Answers then come from the command's terminal, if it has one.
pub fn reserve_stdin() {
    if io::stdin().is_terminal() {
        stderr("Reading a fleet file from stdin; Ctrl-D ends it.");
    } else if let Ok(keyboard) = File::open("/dev/tty") {
        KEYBOARD.get_or_init(|| keyboard);
    }
}

pub fn can_prompt() -> bool {
    (io::stdin().is_terminal() || KEYBOARD.get().is_some()) && io::stderr().is_terminal()
}

/// Asks, and gives the answer in lower case; empty when input has ended.
pub async fn prompt(question: &str) -> String {
    let _ = write!(io::stderr(), "{} ", printable(question));
    let read = tokio::task::spawn_blocking(|| match KEYBOARD.get() {
        Some(keyboard) => BufReader::new(keyboard).lines().next()?.ok(),
        None => io::stdin().lines().next()?.ok(),
    });
    read.await.ok().flatten().unwrap_or_default().trim().to_lowercase()
}

/// Lines at the foot of the terminal that are redrawn in place, and wiped when it is dropped.
/// The cursor is never hidden, so no exit can leave it hidden.
pub struct Screen {
    term: Term,
    /// The width of each line on screen.
    drawn: Vec<usize>,
}

impl Screen {
    pub fn open() -> Option<Self> {
        let term = Term::buffered_stderr();
        let dumb = std::env::var_os("TERM").is_some_and(|name| name == "dumb");
        (term.is_term() && !dumb).then(|| Self { term, drawn: Vec::new() })
    }

    /// Rows and columns.
    pub fn size(&self) -> (usize, usize) {
        let (rows, columns) = self.term.size();
        (rows.into(), columns.into())
    }

    pub fn draw(&mut self, frame: &str) {
        // A window that was narrowed has wrapped what it showed.
        let columns = self.size().1.max(1);
        let rows = self.drawn.drain(..).map(|width| width.div_ceil(columns).max(1)).sum();
        let _ = self.term.move_cursor_up(rows);
        let _ = self.term.clear_to_end_of_screen();
        for line in frame.lines().map(printable) {
            self.drawn.push(console::measure_text_width(&line));
            let _ = self.term.write_line(&line);
        }
        let _ = self.term.flush();
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        self.draw("");
    }
}
