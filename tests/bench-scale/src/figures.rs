//! Prints each figure as it is measured, and remembers the targets that were missed.

use std::process::ExitCode;
use std::time::Duration;

use drover_proto::Size;

#[derive(Clone, Copy)]
pub enum Figure {
    Time(Duration),
    Memory(Size),
    Ratio(f64),
    Percent(f64),
    Count(usize),
}

impl Figure {
    fn value(self) -> f64 {
        match self {
            Self::Time(time) => time.as_secs_f64(),
            Self::Memory(size) => size.0 as f64 / Size::MIB.0 as f64,
            Self::Ratio(value) | Self::Percent(value) => value,
            Self::Count(count) => count as f64,
        }
    }

    fn text(self) -> String {
        let (decimals, unit) = match self {
            Self::Time(_) => (3, " s"),
            Self::Memory(_) => (1, " MiB"),
            Self::Ratio(_) => (2, "x"),
            Self::Percent(_) => (2, "%"),
            Self::Count(_) => (0, ""),
        };
        format!("{:.decimals$}{unit}", self.value())
    }
}

#[derive(Default)]
pub struct Figures {
    met: usize,
    missed: usize,
}

impl Figures {
    pub fn heading(&self, text: &str) {
        println!("\n{text}");
    }

    /// A figure that has no target.
    pub fn note(&self, what: &str, figure: Figure) {
        println!("  {what:<52}{:>12}", figure.text());
    }

    pub fn at_most(&mut self, what: &str, figure: Figure, limit: Figure) {
        let target = format!("at most {}", limit.text());
        self.judge(what, figure, &target, figure.value() <= limit.value());
    }

    pub fn all(&mut self, what: &str, count: usize, of: usize) {
        self.judge(what, Figure::Count(count), &format!("all {of}"), count == of);
    }

    fn judge(&mut self, what: &str, figure: Figure, target: &str, met: bool) {
        *(if met { &mut self.met } else { &mut self.missed }) += 1;
        let verdict = if met { "met" } else { "MISSED" };
        println!("  {what:<52}{:>12}   {target:<20}{verdict}", figure.text());
    }

    pub fn conclude(self) -> ExitCode {
        println!("\n{} of {} targets met.", self.met, self.met + self.missed);
        ExitCode::from(u8::from(self.missed > 0))
    }
}

/// Of at least one.
pub fn median(mut times: Vec<Duration>) -> Duration {
    times.sort();
    times.get(times.len() / 2).copied().unwrap_or_default()
}

pub fn timed<T>(work: impl FnOnce() -> anyhow::Result<T>) -> anyhow::Result<(T, Duration)> {
    let began = std::time::Instant::now();
    Ok((work()?, began.elapsed()))
}
