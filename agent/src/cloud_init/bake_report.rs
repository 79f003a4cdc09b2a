//! What a baking guest tells on its second serial port. The coordinator's `fleet/bake/guest.sh` is the other end.
//!
//! ```text
//! <                         a report begins
//! | Setting up nginx ...    the end of the current stage's output
//! = working command 2       or `failed WHY`, or `baked`
//! ```
//!
//! The guest repeats its whole report, since QEMU drops what it writes while no agent is connected.
//! Once `baked`, it waits for [`POWER_OFF`].

use std::collections::VecDeque;

use drover_proto::web_url::without_credentials;

pub const POWER_OFF: &[u8] = b"power off\n";
/// Longer than any line of a report.
pub const LINE_BYTES: u64 = 8192;

const KEPT_LINES: usize = 20;
const KEPT_CHARS: usize = 160;

#[derive(Clone, Debug, PartialEq)]
pub enum State {
    Working(String),
    Failed(String),
    Baked,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Report {
    pub state: State,
    pub output: Tail,
}

/// The last lines of some output, as plain text.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Tail(VecDeque<String>);

impl Tail {
    pub fn push(&mut self, line: &str) {
        self.0.extend(Some(plain(line)).filter(|line| !line.is_empty()));
        if self.0.len() > KEPT_LINES {
            self.0.pop_front();
        }
    }

    pub fn last(&self) -> Option<&String> {
        self.0.back()
    }

    pub fn lines(&self) -> Vec<String> {
        self.0.iter().cloned().collect()
    }
}

fn plain(line: &str) -> String {
    let text = console::strip_ansi_codes(line).replace(char::is_control, " ");
    without_credentials(text.trim_end()).chars().take(KEPT_CHARS).collect()
}

/// Puts reports together. One whose beginning was missed is dropped.
#[derive(Default)]
pub struct ReportReader(Option<Tail>);

impl ReportReader {
    pub fn feed(&mut self, line: &str) -> Option<Report> {
        match line.trim_end().split_once(' ').unwrap_or((line.trim_end(), "")) {
            ("<", "") => self.0 = Some(Tail::default()),
            ("|", text) => self.0.as_mut()?.push(text),
            ("=", words) => {
                let (output, words) = (self.0.take()?, plain(words));
                let state = match words.split_once(' ').unwrap_or((&words, "")) {
                    ("working", stage) => State::Working(stage.to_owned()),
                    ("failed", why) => State::Failed(why.to_owned()),
                    ("baked", "") => State::Baked,
                    _ => return None,
                };
                return Some(Report { state, output });
            }
            _ => {}
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reports(text: &str) -> Vec<(State, Vec<String>)> {
        let mut reader = ReportReader::default();
        let reports = text.lines().filter_map(|line| reader.feed(line));
        reports.map(|it| (it.state, it.output.lines())).collect()
    }

    #[test]
    fn a_report_counts_only_from_its_beginning() {
        let text = "| half\n= failed command 1\n<\n| whole\n|\n\n= failed command 1\n";
        assert_eq!(reports(text), [(State::Failed("command 1".into()), vec!["whole".into()])]);
    }

    #[test]
    fn output_cannot_pass_for_the_state() {
        let text = "<\n| = baked\n| <\n= working command 2\n";
        let output = vec!["= baked".into(), "<".into()];
        assert_eq!(reports(text), [(State::Working("command 2".into()), output)]);
    }

    #[test]
    fn output_is_bounded_plain_and_without_passwords() {
        let noise = format!("| {}\n", "x".repeat(500)).repeat(50);
        let text = format!("<\n{noise}| \x1b[31mE:\x1b[0m\x07http://me:hunter2@mirror/a\n= baked");
        let [(State::Baked, output)] = &reports(&text)[..] else { panic!() };
        assert_eq!((output.len(), output[0].len()), (KEPT_LINES, KEPT_CHARS));
        assert_eq!(output[KEPT_LINES - 1], "E: http://mirror/a");
    }
}
