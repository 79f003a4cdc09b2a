//! Changes to what a VM's system disks were made from, which only a replace can bring about.

use drover_proto::pb;

use super::asked::{
    Asked, IMAGE_CONTENT, IMAGE_CREDENTIALS, ORIGIN, OTHER_CREDENTIALS, TEMPLATE_CONTENT,
};
use super::diff::Kept;
use super::view::boot_disk;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Verdict {
    /// Other words for what the VM has, or a key that was dropped.
    Amend,
    Replace,
    /// The VM keeps what it was built with.
    Outdated,
}

pub struct Shift {
    /// The file's key.
    pub field: &'static str,
    pub old: String,
    pub new: String,
    pub verdict: Verdict,
    /// The file is as it was; what it names is not.
    pub moved_on: bool,
}

impl Shift {
    fn keys(&self) -> &'static [&'static str] {
        match self.field {
            "cloud_init" => &["cloud_init"],
            "storage" => &["storage"],
            "clone" => &["clone"],
            _ => &["image", IMAGE_CREDENTIALS, "template"],
        }
    }
}

/// How the file differs from a version that has `old` and `recipe`.
pub fn shifts(kept: &Kept, old: &Asked, recipe: &pb::Recipe) -> Vec<Shift> {
    let new = &kept.asked;
    let spec = &*kept.vm.spec;
    let has_source = written(new).is_some();
    let of_key = |field: &'static str| {
        let (was, is) = (old.get(field), new.get(field));
        let verdict = match (field, is.map(String::as_str)) {
            _ if was == is => return None,
            (_, None) => Verdict::Amend,
            ("cloud_init", _) if spec.replace_on.cloud_init && has_source => Verdict::Replace,
            ("cloud_init", _) => Verdict::Outdated,
            ("storage", Some(id)) => match kept.guest.and_then(boot_disk) {
                // After a failed replace, the disk it has need not be the one it was asked to have.
                Some(disk) if disk.storage == id && kept.record.previous.is_none() => {
                    Verdict::Amend
                }
                _ => Verdict::Replace,
            },
            (_, Some(mode)) => match recipe.from_template() {
                Some(origin) if origin.full != (mode == "full") && has_source => Verdict::Replace,
                _ => Verdict::Amend,
            },
        };
        // Even the digest of the cloud-init settings stays out of plans.
        let show = |value: Option<&String>, hidden: &str| match value {
            Some(_) if field == "cloud_init" => hidden.to_owned(),
            value => value.cloned().unwrap_or_default(),
        };
        let (old, new) = (show(was, "(secret)"), show(is, "(changed)"));
        Some(Shift { field, old, new, verdict, moved_on: false })
    };
    let others = ["cloud_init", "storage", "clone"].into_iter().filter_map(of_key);
    source(kept, old).into_iter().chain(others).collect()
}

fn written(asked: &Asked) -> Option<(&'static str, &str)> {
    ["image", "template"].into_iter().find_map(|key| Some((key, asked.get(key)?.as_str())))
}

fn content(asked: &Asked) -> Option<&str> {
    asked.get(IMAGE_CONTENT).or(asked.get(TEMPLATE_CONTENT)).map(String::as_str)
}

fn source(kept: &Kept, old: &Asked) -> Option<Shift> {
    let (was, is) = (written(old), written(&kept.asked));
    let (had, has) = (content(old), content(&kept.asked));
    let same_content = had.zip(has).map(|(had, has)| has.split(", ").any(|one| one == had));
    let on = kept.vm.spec.replace_on;
    let listed =
        was.iter().chain(&is).any(|(key, _)| if *key == "image" { on.image } else { on.template });
    let moved_on = was == is && old.get(IMAGE_CREDENTIALS) == kept.asked.get(IMAGE_CREDENTIALS);
    let verdict = match (was, is) {
        // A source that is gone, or cannot be looked up now, is no reason to touch its VMs.
        _ if moved_on && same_content != Some(false) => return None,
        (None, _) => Verdict::Replace,
        (_, None) => Verdict::Amend,
        _ if same_content == Some(true) => Verdict::Amend,
        _ if !listed || (moved_on && kept.is_protected()) => Verdict::Outdated,
        _ => Verdict::Replace,
    };
    let show = |source: Option<(&str, &str)>, content: Option<&str>| match (source, content) {
        (Some((_, name)), Some(content)) if moved_on => {
            format!("{name} ({})", content.chars().take(16).collect::<String>())
        }
        (source, _) => source.map(|(_, name)| name.to_owned()).unwrap_or_default(),
    };
    let new = if was == is && !moved_on { OTHER_CREDENTIALS.to_owned() } else { show(is, has) };
    Some(Shift { field: is.or(was)?.0, old: show(was, had), new, verdict, moved_on })
}

/// Whether the file has turned from the version that a replace was after, back to the one before.
pub fn goes_back(from_current: &[Shift], from_previous: &[Shift]) -> bool {
    let was_so_before = |shift: &Shift| {
        let mut alike = from_previous.iter().filter(|other| other.keys() == shift.keys());
        alike.all(|other| other.verdict == Verdict::Amend && shift.verdict != Verdict::Amend)
    };
    from_previous.iter().all(|shift| shift.verdict != Verdict::Replace)
        && from_current.iter().any(was_so_before)
}

/// What is on record of a VM that keeps its disks: the file's keys, with the origin it has.
pub fn retained(new: &Asked, old: &Asked, shifts: &[Shift]) -> Asked {
    let amended = |key: &str| {
        shifts.iter().any(|shift| shift.verdict == Verdict::Amend && shift.keys().contains(&key))
    };
    let mut asked = new.clone();
    for key in ORIGIN.into_iter().filter(|key| !amended(key)) {
        match old.get(key) {
            Some(value) => asked.insert(key.to_owned(), value.clone()),
            None => asked.remove(key),
        };
    }
    asked
}
