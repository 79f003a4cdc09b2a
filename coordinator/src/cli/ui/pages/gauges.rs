//! How much of something is in use, as a bar and in words.

use askama::Template;
use askama::filters::HtmlSafe;
use drover_proto::Size;

use super::widgets::Bar;

/// A share in millionths.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Fill(u128);

impl Fill {
    const NEARLY_FULL: Self = Self(900_000);

    pub fn of(used: u64, total: u64) -> Self {
        Self((u128::from(used) * 1_000_000).checked_div(total.into()).unwrap_or(0))
    }
}

pub struct Gauge {
    name: String,
    words: String,
    bar: Bar,
    pub fill: Fill,
}

impl Gauge {
    pub fn of_bytes(name: &str, used: u64, total: u64) -> Self {
        Self::limited(name, used, total, format!("{} of {}", Size(used), Size(total)))
    }

    pub fn of_count(name: &str, used: u64, total: u64) -> Self {
        Self::limited(name, used, total, format!("{used} of {total}"))
    }

    fn limited(name: &str, used: u64, total: u64, words: String) -> Self {
        let fill = Fill::of(used, total);
        let (sign, class) =
            if fill < Fill::NEARLY_FULL { ("", "level") } else { ("! ", "nearly-full") };
        Self {
            name: name.into(),
            words: format!("{sign}{words}"),
            bar: Bar::level(class, used, total),
            fill,
        }
    }

    /// Never nearly full, since more vCPUs than cores are usual.
    pub fn of_vcpus(vcpus: u64, cores: u32) -> Self {
        let (words, bar) =
            (format!("{vcpus} on {cores} cores"), Bar::level("level", vcpus, cores.into()));
        Self { name: "vCPUs".into(), words, bar, fill: Fill::default() }
    }
}

#[derive(Template)]
#[template(path = "gauges.html")]
pub struct Gauges(pub Vec<Gauge>);

impl HtmlSafe for Gauges {}
