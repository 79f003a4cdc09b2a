//! The fleet file, as the operator edits it.

use std::collections::BTreeMap;

use crate::step::{DataDisk, Edit, Source, Storage, Switch, word};

/// The least that LVM allocates.
const EXTENT_MIB: u32 = 4;

#[derive(Clone, Debug, PartialEq)]
pub struct Wanted {
    pub keep: bool,
    mib: u32,
    storage: Storage,
}

#[derive(Clone, Debug, PartialEq)]
pub struct File {
    pub disks: BTreeMap<DataDisk, Wanted>,
    pub protect: bool,
    pub count: u8,
    source: Source,
    storage: Storage,
    system_mib: u32,
    linked: bool,
    cores: u8,
    start: bool,
    tag: u8,
    /// Left to the source until it is first edited.
    hotplug: Option<bool>,
    bad_probe: bool,
    spread: bool,
    pub scaled: bool,
    expires: bool,
    hooks: bool,
}

/// The file in hand, and those that were applied.
#[derive(Clone)]
pub struct Desk {
    pub file: File,
    applied: Vec<File>,
}

impl Desk {
    pub fn new() -> Self {
        let file = File {
            disks: BTreeMap::new(),
            protect: false,
            count: 1,
            source: Source::Plain,
            storage: Storage::LocalLvm,
            system_mib: EXTENT_MIB,
            linked: false,
            cores: 1,
            start: true,
            tag: 0,
            hotplug: None,
            bad_probe: false,
            spread: false,
            scaled: false,
            expires: false,
            hooks: false,
        };
        Self { file, applied: Vec::new() }
    }

    /// Whether the file has changed.
    pub fn edit(&mut self, edit: &Edit) -> bool {
        let (before, file) = (self.file.clone(), &mut self.file);
        let on = |switch| switch == Switch::On;
        match *edit {
            Edit::AddDisk { disk, keep } => {
                let new = Wanted { keep: on(keep), mib: EXTENT_MIB, storage: file.storage };
                file.disks.entry(disk).or_insert(new);
            }
            Edit::DropDisk { disk } => _ = file.disks.remove(&disk),
            Edit::GrowDisk { disk } => {
                _ = file.disks.entry(disk).and_modify(|it| it.mib += EXTENT_MIB)
            }
            Edit::Keep { disk, keep } => {
                _ = file.disks.entry(disk).and_modify(|it| it.keep = on(keep))
            }
            Edit::GrowSystem => file.system_mib += EXTENT_MIB,
            Edit::Protect { protect } => file.protect = on(protect),
            Edit::Source { source } => file.source = source,
            Edit::Storage { storage } => file.storage = storage,
            Edit::Linked { linked } => file.linked = on(linked),
            Edit::Cores { cores } => file.cores = cores,
            Edit::Start { start } => file.start = on(start),
            Edit::Count { count } => file.count = count,
            Edit::Tag { tag } => file.tag = tag,
            Edit::Hotplug { disks } => file.hotplug = Some(on(disks)),
            Edit::BadProbe { bad } => file.bad_probe = on(bad),
            Edit::Spread { spread } => file.spread = on(spread),
            Edit::Scaled { scaled } => file.scaled = on(scaled),
            Edit::Expires { expires } => file.expires = on(expires),
            Edit::Hooks { hooks } => file.hooks = on(hooks),
            Edit::Undo => {
                *file = self.applied.iter().rfind(|old| **old != before).unwrap_or(&before).clone()
            }
        }
        self.file != before
    }

    pub fn note_applied(&mut self) {
        self.applied.push(self.file.clone());
    }

    /// A refused edit is taken back, or it would have every later apply refused too.
    pub fn note_refused(&mut self) {
        self.file = self.applied.last().cloned().unwrap_or_else(|| Self::new().file);
    }
}

impl File {
    /// `net` is the first three numbers of a loopback subnet.
    pub fn text(&self, net: &str) -> String {
        let Self { protect, count, system_mib, cores, start, tag, .. } = self;
        let source = match self.source {
            Source::Image | Source::BrokenImage => format!("image: ./{}.raw", word(&self.source)),
            template => format!("template: {}", word(&template)),
        };
        let disks = self.disks.iter().map(|(name, Wanted { keep, mib, storage })| {
            format!(
                "{{name: {}, size: {mib}M, keep: {keep}, storage: {}}}",
                word(name),
                word(storage)
            )
        });
        let disks = Vec::from_iter(disks).join(", ");
        let storage = word(&self.storage);
        let clone = if self.linked { "linked" } else { "full" };
        let count = if self.scaled { "{min: 1, max: 3}".to_owned() } else { count.to_string() };
        let expires = if self.expires { "expires: 1d" } else { "" };
        let hooks = if self.hooks {
            "hooks: {after_create: pass, before_stop: pass, after_ready: pass, before_delete: pass}"
        } else {
            ""
        };
        let nodes = if self.spread { "pve1, pve2" } else { "pve1" };
        let port = if self.bad_probe { 2223 } else { 2222 };
        let doomed = self.bad_probe || matches!(self.source, Source::Broken | Source::BrokenImage);
        let patience = if doomed { 1 } else { 3 };
        let options = match self.hotplug {
            None => "",
            Some(true) => "hotplug: 'disk,network,usb'",
            Some(false) => "hotplug: 'network,usb'",
        };
        format!(
            "version: 1
fleet: f
vmids: 700-799
networks:
  lo: {{bridge: vmbr0, subnet: {net}.0/24, range: {net}.2-{net}.99}}
groups:
  g:
    {source}
    count: {count}
    nodes: [{nodes}]
    networks: [lo]
    storage: {storage}
    clone: {clone}
    disk: {system_mib}M
    data_disks: [{disks}]
    cores: {cores}
    memory: 64M
    start: {start}
    protect: {protect}
    tags: [t{tag}]
    options: {{{options}}}
    ready: {{tcp: {port}, timeout: {patience}s}}
    replace_on: [image, template]
    {expires}
    {hooks}
"
        )
    }
}
