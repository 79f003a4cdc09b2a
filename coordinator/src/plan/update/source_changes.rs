//! Changes to what a VM's system disks were built from, which only a replace can bring about.

use drover_proto::vm_settings::Key;

use crate::fleet::{CloneMode, OnStorageChange};
use crate::plan::cluster::boot_disk;
use crate::plan::diff::applied_config::source_entries;
use crate::plan::diff::{AppliedConfig, ExistingVm, IMAGE_CONTENT, value_of};
use crate::plan::diff::{IMAGE_CREDENTIALS, OTHER_CREDENTIALS, TEMPLATE_CONTENT};
use crate::store::VmVersion;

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
pub enum SourceEffect {
    /// The disks stay: another name for what the VM has, a key that was dropped, or a storage that they move to.
    Amend,
    Replace,
    /// The VM keeps what it was built with.
    Outdated,
}

pub struct SourceChange {
    pub key: Key,
    pub old: String,
    pub new: String,
    pub effect: SourceEffect,
    /// The file is unchanged, but the image or template that it names has other content.
    pub content_changed: bool,
}

impl SourceChange {
    /// Whether it is about this entry of the applied config. `image` and `template` replace each other.
    fn covers(&self, entry: &str) -> bool {
        match self.key {
            Key::Image | Key::Template => {
                [Key::Image.name(), Key::Template.name(), IMAGE_CREDENTIALS].contains(&entry)
            }
            key => key.name() == entry,
        }
    }
}

/// How the file differs from one version of the VM.
pub fn source_changes(existing: &ExistingVm, version: &VmVersion) -> Vec<SourceChange> {
    let VmVersion { role, recipe, .. } = version;
    let (old, new, replace_on) = (&role.asked, &existing.desired, existing.vm.spec.replace_on);
    let has_source = written(new).is_some();
    let wants_full = *existing.vm.spec.clone == CloneMode::Full;
    let of_key = |key: Key| {
        let (was, is) = (value_of(old, key), value_of(new, key));
        let effect = match (key, is) {
            _ if was == is => return None,
            (_, None) => SourceEffect::Amend,
            (Key::CloudInit, _) if replace_on.cloud_init && has_source => SourceEffect::Replace,
            (Key::CloudInit, _) => SourceEffect::Outdated,
            (Key::Storage, _)
                if existing.vm.spec.on_storage_change == OnStorageChange::Move
                    && existing.record.previous.is_none() =>
            {
                SourceEffect::Amend
            }
            (Key::Storage, Some(id)) => match existing.guest.and_then(boot_disk) {
                // After a failed replace, the disk it has need not be the one it was asked to have.
                Some(disk) if disk.storage == id && existing.record.previous.is_none() => {
                    SourceEffect::Amend
                }
                _ => SourceEffect::Replace,
            },
            _ if has_source && recipe.from_template().is_some_and(|it| it.full != wants_full) => {
                SourceEffect::Replace
            }
            _ => SourceEffect::Amend,
        };
        // Even the digest of the cloud-init settings stays out of plans.
        let show = |value: Option<&str>, hidden: &str| match value {
            Some(_) if key == Key::CloudInit => hidden.to_owned(),
            value => value.unwrap_or_default().to_owned(),
        };
        let (old, new) = (show(was, "(secret)"), show(is, "(changed)"));
        Some(SourceChange { key, old, new, effect, content_changed: false })
    };
    let others = [Key::CloudInit, Key::Storage, Key::Clone].into_iter().filter_map(of_key);
    image_or_template_change(existing, old).into_iter().chain(others).collect()
}

fn written(config: &AppliedConfig) -> Option<(Key, &str)> {
    [Key::Image, Key::Template].into_iter().find_map(|key| Some((key, value_of(config, key)?)))
}

fn content(config: &AppliedConfig) -> Option<&str> {
    config.get(IMAGE_CONTENT).or(config.get(TEMPLATE_CONTENT)).map(String::as_str)
}

fn image_or_template_change(existing: &ExistingVm, old: &AppliedConfig) -> Option<SourceChange> {
    let (was, is) = (written(old), written(&existing.desired));
    let (had, has) = (content(old), content(&existing.desired));
    let same_content = had.zip(has).map(|(had, has)| has.split(", ").any(|one| one == had));
    let on = existing.vm.spec.replace_on;
    let is_listed =
        |(key, _): &(Key, &str)| if *key == Key::Image { on.image } else { on.template };
    let in_replace_on = was.iter().chain(&is).any(is_listed);
    let same_name =
        was == is && old.get(IMAGE_CREDENTIALS) == existing.desired.get(IMAGE_CREDENTIALS);
    let effect = match (was, is) {
        // A source that is gone, or cannot be looked up now, is no reason to touch its VMs.
        _ if same_name && same_content != Some(false) => return None,
        (None, _) => SourceEffect::Replace,
        (_, None) => SourceEffect::Amend,
        _ if same_content == Some(true) => SourceEffect::Amend,
        _ if !in_replace_on || (same_name && existing.is_protected()) => SourceEffect::Outdated,
        _ => SourceEffect::Replace,
    };
    let show = |source: Option<(Key, &str)>, content: Option<&str>| match (source, content) {
        (Some((_, name)), Some(content)) if same_name => {
            format!("{name} ({})", content.chars().take(16).collect::<String>())
        }
        (source, _) => source.map(|(_, name)| name.to_owned()).unwrap_or_default(),
    };
    let new = if was == is && !same_name { OTHER_CREDENTIALS.to_owned() } else { show(is, has) };
    let (key, _) = is.or(was)?;
    Some(SourceChange { key, old: show(was, had), new, effect, content_changed: same_name })
}

/// Whether the file has turned from the version that a replace aimed at, back to the one before.
pub fn is_revert(from_current: &[SourceChange], from_previous: &[SourceChange]) -> bool {
    let was_so_before = |change: &SourceChange| {
        let mut alike = from_previous.iter().filter(|other| other.covers(change.key.name()));
        alike.all(|other| {
            other.effect == SourceEffect::Amend && change.effect != SourceEffect::Amend
        })
    };
    from_previous.iter().all(|change| change.effect != SourceEffect::Replace)
        && from_current.iter().any(was_so_before)
}

/// For a VM that keeps its disks: puts the source that it was built from back into the file's config.
pub fn keep_built_source(
    config: &mut AppliedConfig,
    old: &AppliedConfig,
    changes: &[SourceChange],
) {
    let amends = || changes.iter().filter(|change| change.effect == SourceEffect::Amend);
    let amended = |key: &str| amends().any(|change| change.covers(key));
    for key in source_entries().filter(|key| !amended(key)) {
        match old.get(key) {
            Some(value) => config.insert(key.to_owned(), value.clone()),
            None => config.remove(key),
        };
    }
}
