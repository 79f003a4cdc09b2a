//! The parts that several pages have in common.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::time::Duration;

use askama::Template;
use askama::filters::HtmlSafe;
use drover_proto::pb::{self, Phase};
use jiff::tz::TimeZone;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use crate::cli::render::text::{self, printable};
use crate::cli::ui::mirror::State;

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_');

/// How many rows one page of a long list has.
pub const ROWS: u32 = 100;

/// What the coordinator answered, or why it did not.
pub type Fetched<T> = Result<T, String>;

/// Unhealthy, then in progress, then healthy.
pub const PHASES: [Phase; 9] = {
    use Phase::*;
    [Failed, Missing, Unknown, Pending, Provisioning, Updating, Deleting, Ready, Stopped]
};

/// The title, tabs and outage banner around every page.
pub struct Frame {
    pub title: String,
    tab: &'static str,
    /// Empty while the coordinator answers.
    pub outage: String,
}

impl Frame {
    pub fn new(state: &State, tab: &'static str, title: &str) -> Self {
        let outage = state.client.as_ref().err().map(|outage| {
            let (since, cause) = (local_time(outage.since_ms), printable(&outage.cause));
            format!("Not live since {since}: {cause}. This is what was last known; trying again.")
        });
        Self { title: title.into(), tab, outage: outage.unwrap_or_default() }
    }

    pub fn is_on(&self, tab: &str) -> bool {
        self.tab == tab
    }
}

/// The page for an address that shows nothing.
#[derive(Template)]
#[template(path = "notice.html")]
pub struct Notice {
    frame: Frame,
    text: String,
}

impl Notice {
    pub fn new(state: &State, title: &str, text: String) -> Self {
        Self { frame: Frame::new(state, "", title), text }
    }
}

/// An element's `id`, which is the same for as long as `item` is.
pub fn key(kind: &str, item: impl Hash) -> String {
    format!("{kind}-{:x}", BuildHasherDefault::<DefaultHasher>::default().hash_one(item))
}

pub struct Link {
    pub href: String,
    text: String,
}

#[derive(Template)]
#[template(ext = "html", source = r#"<a id="{{ id }}" href="{{ link.href }}">{{ link.text }}</a>"#)]
pub struct Anchor<'a> {
    id: String,
    link: &'a Link,
}

impl HtmlSafe for Anchor<'_> {}

impl Link {
    pub fn new(href: impl Into<String>, text: impl Into<String>) -> Self {
        Self { href: href.into(), text: text.into() }
    }

    pub fn to_vm(vm: &pb::VmStatus) -> Self {
        Self::new(vm_link(&vm.fleet, &vm.name), format!("{}/{}", vm.fleet, vm.name))
    }

    /// `parent` tells it from links to the same page in other places.
    pub fn within(&self, parent: &str) -> Anchor<'_> {
        Anchor { id: key("link", (parent, &self.href)), link: self }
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

pub fn group_link(vm: &pb::VmStatus) -> String {
    link("vms", &[("fleet", &vm.fleet), ("group", &vm.group)])
}

/// Formats a time in the zone of the machine that serves the page.
pub fn local_time(ms: i64) -> String {
    let local = |at: jiff::Timestamp| at.to_zoned_datetime(TimeZone::system());
    jiff::Timestamp::from_millisecond(ms)
        .map_or_else(|_| ms.to_string(), |at| local(at).strftime("%b %-d %H:%M:%S").to_string())
}

pub fn duration(ms: u64) -> String {
    match ms {
        0 => "0s".into(),
        1..1000 => format!("{ms}ms"),
        1000..60_000 => format!("{}.{}s", ms / 1000, ms % 1000 / 100),
        _ => text::duration(Duration::from_millis(ms)),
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

/// Text whose commands are between backticks.
#[derive(Template)]
#[template(path = "prose.html")]
pub struct Prose<'a>(pub &'a str);

impl HtmlSafe for Prose<'_> {}

impl Prose<'_> {
    /// Words and commands in turn. Text with an unpaired backtick, as in Perl's messages, is left whole.
    fn pieces(&self) -> Vec<&str> {
        let pieces = Vec::from_iter(self.0.split('`'));
        if pieces.len().is_multiple_of(2) { vec![self.0] } else { pieces }
    }
}

#[derive(Template)]
#[template(path = "hint.html")]
pub struct Hint<'a>(pub &'a str);

impl HtmlSafe for Hint<'_> {}

/// A bar in SVG, whose sizes are attributes: the content security policy allows no inline style.
#[derive(Template)]
#[template(path = "bar.html")]
pub struct Bar {
    pub total: u64,
    pub parts: Vec<Part>,
}

pub struct Part {
    pub class: String,
    pub title: String,
    pub from: u64,
    pub length: u64,
}

impl HtmlSafe for Bar {}

impl Bar {
    pub fn level(class: &str, length: u64, total: u64) -> Self {
        let part = Part { class: class.into(), title: String::new(), from: 0, length };
        Self { total, parts: vec![part] }
    }

    /// Each part is a class, a title and a length.
    pub fn stacked(parts: impl Iterator<Item = (String, String, u64)>) -> Self {
        let mut bar = Self { total: 0, parts: Vec::new() };
        for (class, title, length) in parts {
            bar.parts.push(Part { class, title, from: bar.total, length });
            bar.total += length;
        }
        bar
    }

    fn percent(&self, part: &u64) -> String {
        format!("{:.2}%", self.total.min(*part) as f64 * 100. / self.total.max(1) as f64)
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
        Bar::stacked(badges.map(|(it, (_, count))| (it.class, it.word, *count)))
    }
}

#[derive(Template)]
#[template(path = "pager.html")]
pub struct Pager {
    /// How many rows come before this page.
    pub skip: usize,
    total: usize,
    page: usize,
    last: usize,
    href: String,
}

impl HtmlSafe for Pager {}

impl Pager {
    /// `page` counts from 1, and one beyond the end is the last.
    pub fn new(total: usize, page: u32, href: String) -> Self {
        let last = total.div_ceil(ROWS as usize).max(1);
        let page = (page as usize).clamp(1, last);
        Self { skip: (page - 1) * ROWS as usize, total, page, last, href }
    }

    fn end(&self) -> usize {
        self.total.min(self.skip + ROWS as usize)
    }
}
