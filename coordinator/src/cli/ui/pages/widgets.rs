//! The parts that several pages have in common.

use std::time::Duration;

use askama::Template;
use askama::filters::HtmlSafe;
use drover_proto::pb::{self, Phase};
use jiff::tz::TimeZone;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use crate::cli::render::text::{self, printable};
use crate::cli::ui::mirror::State;

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_');

/// On one page of a long list.
pub const ROWS: u32 = 100;

/// What the coordinator answered, or why it did not.
pub type Fetched<T> = Result<T, String>;

/// Unhealthy, then in progress, then healthy.
pub const PHASES: [Phase; 9] = {
    use Phase::*;
    [Failed, Missing, Unknown, Pending, Provisioning, Updating, Deleting, Ready, Stopped]
};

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
    pub fn new(state: &State, tab: &str, title: &str) -> Self {
        let tabs = [("./", "Overview"), ("vms", "VMs"), ("nodes", "Nodes"), ("applies", "Applies")];
        let tabs = tabs.map(|(href, label)| Choice {
            value: href.into(),
            label: label.into(),
            chosen: label == tab,
        });
        let outage = state.client.as_ref().err().map(|outage| {
            let (since, cause) = (local_time(outage.since_ms), printable(&outage.cause));
            format!("Not live since {since}: {cause}. This is what was last known; trying again.")
        });
        Self { title: title.into(), tabs, outage: outage.unwrap_or_default() }
    }
}

/// For a link to what is no longer there.
#[derive(Template)]
#[template(path = "not_found.html")]
pub struct NotFound {
    frame: Frame,
    text: String,
}

impl NotFound {
    pub fn new(state: &State, text: String) -> Self {
        Self { frame: Frame::new(state, "", "Not found"), text }
    }
}

/// Empty parameters are left out.
pub fn link(page: &str, query: &[(&str, &str)]) -> String {
    let given = query.iter().filter(|(_, value)| !value.is_empty());
    let pairs = given.map(|(key, value)| format!("{key}={}", utf8_percent_encode(value, ESCAPED)));
    format!("{page}?{}", Vec::from_iter(pairs).join("&"))
}

pub fn vm_link(fleet: &str, name: &str) -> String {
    link("vm", &[("fleet", fleet), ("name", name)])
}

/// In the time zone of the machine that serves the page.
pub fn local_time(ms: i64) -> String {
    let local = |at: jiff::Timestamp| at.to_zoned_datetime(TimeZone::system());
    jiff::Timestamp::from_millisecond(ms)
        .map_or_else(|_| ms.to_string(), |at| local(at).strftime("%b %-d %H:%M:%S").to_string())
}

pub fn duration(ms: impl Into<u64>) -> String {
    match ms.into() {
        0 => "0s".into(),
        ms @ ..1000 => format!("{ms}ms"),
        ms @ ..60_000 => format!("{}.{}s", ms / 1000, ms % 1000 / 100),
        ms => text::duration(Duration::from_millis(ms)),
    }
}

/// A sign and a word, so that no state is told by colour alone.
#[derive(Template)]
#[template(ext = "html", source = r#"<span class="badge {{ class }}">{{ word }}</span>"#)]
pub struct Badge {
    pub class: String,
    pub word: String,
}

impl HtmlSafe for Badge {}

impl Badge {
    /// Styled like that phase.
    pub fn styled(phase: Phase, word: impl Into<String>) -> Self {
        Self { class: text::phase_word(phase), word: word.into() }
    }

    pub fn of(phase: Phase) -> Self {
        Self::styled(phase, phase.to_string())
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
    total: u64,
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
    pub fn new(total: u64) -> Self {
        Self { total, parts: Vec::new() }
    }

    pub fn add(&mut self, class: &str, title: String, from: u64, length: u64) {
        let percent = |part: u64| {
            format!("{:.2}%", part.min(self.total) as f64 * 100. / self.total.max(1) as f64)
        };
        let part = Part { class: class.into(), title, x: percent(from), width: percent(length) };
        self.parts.extend((length > 0).then_some(part));
    }

    pub fn level(class: &str, part: u64, total: u64) -> Self {
        let mut bar = Self::new(total);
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
pub struct PhaseCounts(pub Vec<(Phase, u64)>);

impl PhaseCounts {
    pub fn of(vms: &[&pb::VmStatus]) -> Self {
        let count = |phase| vms.iter().filter(|vm| vm.phase() == phase).count() as u64;
        let counts = PHASES.iter().map(|&phase| (phase, count(phase)));
        Self(counts.filter(|(_, count)| *count > 0).collect())
    }

    pub fn badges(&self) -> Vec<Badge> {
        let word = |phase, count| format!("{count} {}", text::phase_word(phase));
        self.0.iter().map(|&(phase, count)| Badge::styled(phase, word(phase, count))).collect()
    }

    pub fn bar(&self) -> Bar {
        let badges = self.badges().into_iter().zip(&self.0);
        Bar::stacked(badges.map(|(it, (_, count))| (it.class, it.word, *count)).collect())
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
