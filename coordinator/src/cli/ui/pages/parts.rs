//! What several pages have in common.

use std::collections::BTreeMap;
use std::time::Duration;

use askama::Template;
use askama::filters::HtmlSafe;
use drover_proto::pb::{self, Phase};
use jiff::tz::TimeZone;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use super::ROWS;
use crate::cli::render::text::{self, lower, printable};
use crate::cli::ui::feed::Picture;

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_');

/// Trouble first, then work, then rest.
pub const PHASES: [Phase; 9] = [
    Phase::Failed,
    Phase::Missing,
    Phase::Unknown,
    Phase::Pending,
    Phase::Provisioning,
    Phase::Updating,
    Phase::Deleting,
    Phase::Ready,
    Phase::Stopped,
];

/// What surrounds every page.
pub struct Frame {
    pub title: String,
    pub tabs: [Choice; 4],
    /// Empty while the coordinator answers.
    pub outage: String,
}

/// A tab, or an option of a list.
pub struct Choice {
    pub value: String,
    pub label: String,
    pub chosen: bool,
}

impl Frame {
    pub fn new(picture: &Picture, tab: &str, title: &str) -> Self {
        let tabs = [("./", "Overview"), ("vms", "VMs"), ("nodes", "Nodes"), ("applies", "Applies")];
        let tabs = tabs.map(|(href, label)| Choice {
            value: href.into(),
            label: label.into(),
            chosen: label == tab,
        });
        let outage = picture.link.as_ref().err().map(|outage| {
            let (since, cause) = (when(outage.since_ms), printable(&outage.cause));
            format!("Not live since {since}: {cause}. This is what was last known; trying again.")
        });
        Self { title: title.into(), tabs, outage: outage.unwrap_or_default() }
    }
}

/// Parts that are empty are left out.
pub fn link(page: &str, query: &[(&str, &str)]) -> String {
    let given = query.iter().filter(|(_, value)| !value.is_empty());
    let pairs = given.map(|(key, value)| format!("{key}={}", utf8_percent_encode(value, ESCAPED)));
    format!("{page}?{}", Vec::from_iter(pairs).join("&"))
}

pub fn vm_link(fleet: &str, name: &str) -> String {
    link("vm", &[("fleet", fleet), ("name", name)])
}

/// In the time zone of the machine that serves the page.
pub fn when(ms: i64) -> String {
    let local = |at: jiff::Timestamp| at.to_zoned_datetime(TimeZone::system());
    jiff::Timestamp::from_millisecond(ms)
        .map_or_else(|_| ms.to_string(), |at| local(at).strftime("%b %-d %H:%M:%S").to_string())
}

pub fn span(ms: impl Into<u64>) -> String {
    match ms.into() {
        0 => "0s".into(),
        ms @ ..1000 => format!("{ms}ms"),
        ms @ ..60_000 => format!("{}.{}s", ms / 1000, ms % 1000 / 100),
        ms => text::duration(Duration::from_millis(ms)),
    }
}

/// A sign and a word, so that colour is never all that tells.
#[derive(Template)]
#[template(ext = "html", source = r#"<span class="badge {{ class }}">{{ word }}</span>"#)]
pub struct Badge {
    pub class: String,
    pub word: String,
}

impl HtmlSafe for Badge {}

impl Badge {
    /// In the look of that phase.
    pub fn like(phase: Phase, word: impl Into<String>) -> Self {
        Self { class: lower(phase), word: word.into() }
    }

    pub fn of(phase: Phase) -> Self {
        Self::like(phase, phase.to_string())
    }
}

/// A hint, whose commands are between backticks.
#[derive(Template)]
#[template(path = "hint.html")]
pub struct Hint {
    /// Every second one is a command.
    pieces: Vec<String>,
}

impl HtmlSafe for Hint {}

impl Hint {
    pub fn of(failure: &pb::Failure) -> Self {
        Self { pieces: failure.hint.split_terminator('`').map(printable).collect() }
    }
}

/// Drawn in SVG, whose sizes are attributes: the page's policy allows no inline style.
#[derive(Template)]
#[template(path = "bar.html")]
pub struct Bar {
    whole: u64,
    parts: Vec<Part>,
}

struct Part {
    class: String,
    title: String,
    x: String,
    width: String,
}

impl HtmlSafe for Bar {}

impl Bar {
    pub fn new(whole: u64) -> Self {
        Self { whole, parts: Vec::new() }
    }

    pub fn add(&mut self, class: &str, title: String, from: u64, length: u64) {
        let percent = |part: u64| {
            format!("{:.2}%", part.min(self.whole) as f64 * 100. / self.whole.max(1) as f64)
        };
        let part = Part { class: class.into(), title, x: percent(from), width: percent(length) };
        self.parts.extend((length > 0).then_some(part));
    }

    pub fn level(class: &str, part: u64, whole: u64) -> Self {
        let mut bar = Self::new(whole);
        bar.add(class, String::new(), 0, part);
        bar
    }

    /// Each is a class, a title and a length.
    pub fn stacked(parts: Vec<(String, String, u64)>) -> Self {
        let mut bar = Self::new(parts.iter().map(|(.., length)| length).sum());
        let mut from = 0;
        for (class, title, length) in parts {
            bar.add(&class, title, from, length);
            from += length;
        }
        bar
    }
}

/// How many VMs are in each phase that has any.
pub struct Census(pub Vec<(Phase, u64)>);

impl Census {
    pub fn of<'a>(vms: impl IntoIterator<Item = &'a pb::VmStatus>) -> Self {
        let mut counts = BTreeMap::new();
        vms.into_iter().for_each(|vm| *counts.entry(vm.phase()).or_default() += 1);
        Self(PHASES.iter().filter_map(|phase| Some((*phase, *counts.get(phase)?))).collect())
    }

    pub fn bar(&self) -> Bar {
        let part = |&(phase, count): &(Phase, u64)| {
            (lower(phase), format!("{count} {}", lower(phase)), count)
        };
        Bar::stacked(self.0.iter().map(part).collect())
    }

    pub fn badges(&self) -> Vec<Badge> {
        let badge = |&(phase, count): &(Phase, u64)| {
            Badge::like(phase, format!("{count} {}", lower(phase)))
        };
        self.0.iter().map(badge).collect()
    }
}

#[derive(Template)]
#[template(path = "pager.html")]
pub struct Pager {
    /// How many rows come before this page.
    pub skip: usize,
    words: String,
    previous: String,
    next: String,
}

impl HtmlSafe for Pager {}

impl Pager {
    /// `page` counts from 1, and one beyond the end is the last.
    pub fn new(total: usize, page: u32, href: &str) -> Self {
        let rows = ROWS as usize;
        let last = total.div_ceil(rows).max(1);
        let page = (page as usize).clamp(1, last);
        let to = |other| {
            if (1..=last).contains(&other) { format!("{href}&page={other}") } else { String::new() }
        };
        let skip = (page - 1) * rows;
        let words = match last {
            1 => String::new(),
            _ => format!("{} to {} of {total}", skip + 1, total.min(skip + rows)),
        };
        Self { skip, words, previous: to(page - 1), next: to(page + 1) }
    }
}
