//! Changes to what a VM's system disks were built from, which only a replace can bring about.

use drover_proto::pb;

use crate::plan::cluster::boot_disk;
use crate::plan::diff::{AppliedConfig, ExistingVm, IMAGE_CONTENT};
use crate::plan::diff::{IMAGE_CREDENTIALS, OTHER_CREDENTIALS, SOURCE_KEYS, TEMPLATE_CONTENT};
use crate::store::VmRole;

/// What happens to a VM's system disks.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum DiskAction {
    Keep,
    /// It gets new system disks, and new data disks except those marked `keep`.
    Replace,
    /// It gets back the disks that it had before an unfinished replace.
    Revert,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Effect {
    /// Only the record changes: another name for what the VM has, or a key that was dropped.
    Amend,
    Replace,
    /// The VM keeps what it was built with.
    Outdated,
}

pub struct SourceChange {
    /// The file's key.
    pub field: &'static str,
    pub old: String,
    pub new: String,
    pub effect: Effect,
    /// The file is unchanged, but the image or template that it names has other content.
    pub content_changed: bool,
}

impl SourceChange {
    fn keys(&self) -> &'static [&'static str] {
        match self.field {
            "cloud_init" => &["cloud_init"],
            "storage" => &["storage"],
            "clone" => &["clone"],
            _ => &["image", IMAGE_CREDENTIALS, "template"],
        }
    }
}

/// How the file differs from a version of the VM that has this role and guest spec.
pub fn source_changes(
    existing: &ExistingVm,
    role: &VmRole,
    spec: &pb::Recipe,
) -> Vec<SourceChange> {
    let (old, new, replace_on) = (&role.asked, &existing.desired, existing.vm.spec.replace_on);
    let has_source = written(new).is_some();
    let of_key = |field: &'static str| {
        let (was, is) = (old.get(field), new.get(field));
        let effect = match (field, is.map(String::as_str)) {
            _ if was == is => return None,
            (_, None) => Effect::Amend,
            ("cloud_init", _) if replace_on.cloud_init && has_source => Effect::Replace,
            ("cloud_init", _) => Effect::Outdated,
            ("storage", Some(id)) => match existing.guest.and_then(boot_disk) {
                // After a failed replace, the disk it has need not be the one it was asked to have.
                Some(disk) if disk.storage == id && existing.record.previous.is_none() => {
                    Effect::Amend
                }
                _ => Effect::Replace,
            },
            (_, Some(mode)) => match spec.from_template() {
                Some(origin) if origin.full != (mode == "full") && has_source => Effect::Replace,
                _ => Effect::Amend,
            },
        };
        // Even the digest of the cloud-init settings stays out of plans.
        let show = |value: Option<&String>, hidden: &str| match value {
            Some(_) if field == "cloud_init" => hidden.to_owned(),
            value => value.cloned().unwrap_or_default(),
        };
        let (old, new) = (show(was, "(secret)"), show(is, "(changed)"));
        Some(SourceChange { field, old, new, effect, content_changed: false })
    };
    let others = ["cloud_init", "storage", "clone"].into_iter().filter_map(of_key);
    image_or_template_change(existing, old).into_iter().chain(others).collect()
}

fn written(config: &AppliedConfig) -> Option<(&'static str, &str)> {
    ["image", "template"].into_iter().find_map(|key| Some((key, config.get(key)?.as_str())))
}

fn content(config: &AppliedConfig) -> Option<&str> {
    config.get(IMAGE_CONTENT).or(config.get(TEMPLATE_CONTENT)).map(String::as_str)
}

fn image_or_template_change(existing: &ExistingVm, old: &AppliedConfig) -> Option<SourceChange> {
    let (was, is) = (written(old), written(&existing.desired));
    let (had, has) = (content(old), content(&existing.desired));
    let same_content = had.zip(has).map(|(had, has)| has.split(", ").any(|one| one == had));
    let on = existing.vm.spec.replace_on;
    let in_replace_on =
        was.iter().chain(&is).any(|(key, _)| if *key == "image" { on.image } else { on.template });
    let same_name =
        was == is && old.get(IMAGE_CREDENTIALS) == existing.desired.get(IMAGE_CREDENTIALS);
    let effect = match (was, is) {
        // A source that is gone, or cannot be looked up now, is no reason to touch its VMs.
        _ if same_name && same_content != Some(false) => return None,
        (None, _) => Effect::Replace,
        (_, None) => Effect::Amend,
        _ if same_content == Some(true) => Effect::Amend,
        _ if !in_replace_on || (same_name && existing.is_protected()) => Effect::Outdated,
        _ => Effect::Replace,
    };
    let show = |source: Option<(&str, &str)>, content: Option<&str>| match (source, content) {
        (Some((_, name)), Some(content)) if same_name => {
            format!("{name} ({})", content.chars().take(16).collect::<String>())
        }
        (source, _) => source.map(|(_, name)| name.to_owned()).unwrap_or_default(),
    };
    let new = if was == is && !same_name { OTHER_CREDENTIALS.to_owned() } else { show(is, has) };
    Some(SourceChange {
        field: is.or(was)?.0,
        old: show(was, had),
        new,
        effect,
        content_changed: same_name,
    })
}

/// Whether the file has turned from the version that a replace aimed at, back to the one before.
pub fn is_revert(from_current: &[SourceChange], from_previous: &[SourceChange]) -> bool {
    let was_so_before = |change: &SourceChange| {
        let mut alike = from_previous.iter().filter(|other| other.keys() == change.keys());
        alike.all(|other| other.effect == Effect::Amend && change.effect != Effect::Amend)
    };
    from_previous.iter().all(|change| change.effect != Effect::Replace)
        && from_current.iter().any(was_so_before)
}

/// For a VM that keeps its disks: puts the source that it was built from back into the file's config.
pub fn keep_built_source(
    config: &mut AppliedConfig,
    old: &AppliedConfig,
    changes: &[SourceChange],
) {
    let amends = || changes.iter().filter(|change| change.effect == Effect::Amend);
    let amended = |key: &str| amends().any(|change| change.keys().contains(&key));
    for key in SOURCE_KEYS.into_iter().filter(|key| !amended(key)) {
        match old.get(key) {
            Some(value) => config.insert(key.to_owned(), value.clone()),
            None => config.remove(key),
        };
    }
}
