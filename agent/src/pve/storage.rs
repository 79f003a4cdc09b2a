//! `storage.cfg`, and what each type of storage can do.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::props::{Props, is_true};

/// Shared whether or not they say so.
const SHARED: &[&str] =
    &["nfs", "cifs", "rbd", "cephfs", "iscsi", "iscsidirect", "zfs", "pbs", "glusterfs"];
/// The other types that come with Proxmox.
const UNSHARED: &[&str] = &["dir", "btrfs", "lvm", "lvmthin", "zfspool", "esxi"];
const LOCAL: &str = "/var/lib/vz";
const MOUNTED: &[&str] = &["nfs", "cifs", "cephfs", "glusterfs"];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Storage {
    pub id: String,
    pub kind: String,
    settings: BTreeMap<String, String>,
    /// Unset until its plugin has answered.
    pub(super) abilities: Option<Abilities>,
}

/// What a storage's plugin says that it can do.
#[derive(Clone, Debug, PartialEq, Eq, serde::Deserialize)]
pub struct Abilities {
    shared: bool,
    links: bool,
    renames: bool,
    qcow2: bool,
    streams: Vec<String>,
}

impl Storage {
    fn new(kind: &str, id: &str) -> Self {
        Self { id: id.into(), kind: kind.into(), settings: BTreeMap::new(), abilities: None }
    }

    pub(super) fn get(&self, key: &str) -> Option<&str> {
        self.settings.get(key).map(String::as_str)
    }

    /// A flag may stand alone on its line.
    fn flag(&self, key: &str) -> bool {
        self.get(key).is_some_and(|value| value.is_empty() || is_true(value))
    }

    fn is_one_of(&self, kinds: &[&str]) -> bool {
        kinds.contains(&self.kind.as_str())
    }

    pub fn is_enabled_on(&self, node: &str) -> bool {
        !self.flag("disable")
            && self.get("nodes").is_none_or(|nodes| list(nodes).any(|name| name == node))
    }

    pub fn is_shared(&self) -> bool {
        let by_type = || self.flag("shared") || self.is_one_of(SHARED) || self.kind == "drbd";
        self.abilities.as_ref().map_or_else(by_type, |it| it.shared)
    }

    pub fn is_third_party(&self) -> bool {
        !self.is_one_of(SHARED) && !self.is_one_of(UNSHARED)
    }

    pub fn content(&self) -> Vec<&str> {
        let default = match self.kind.as_str() {
            "dir" | "btrfs" | "lvmthin" | "zfspool" => "images,rootdir",
            "pbs" | "cephfs" => "backup",
            "esxi" => "import",
            _ => "images",
        };
        list(self.get("content").unwrap_or(default)).filter(|kind| *kind != "none").collect()
    }

    pub fn holds(&self, content: &str) -> bool {
        self.content().contains(&content)
    }

    pub(crate) fn zfs_pool(&self) -> Option<&str> {
        self.get("pool").filter(|_| self.kind == "zfspool")
    }

    /// Disks are files that may be qcow2. Btrfs has a path too, but keeps raw disks in subvolumes.
    pub fn is_file_based(&self) -> bool {
        self.kind == "dir" || self.is_one_of(MOUNTED)
    }

    pub fn is_thin(&self) -> bool {
        let preallocates = matches!(self.get("preallocation"), Some("falloc" | "full"));
        match self.kind.as_str() {
            "zfspool" | "zfs" => self.flag("sparse"),
            "lvmthin" | "rbd" | "btrfs" => true,
            _ => self.is_file_based() && !preallocates,
        }
    }

    /// A snapshot renames the volume, and a new one takes its name.
    pub fn has_volume_chains(&self) -> bool {
        self.flag("snapshot-as-volume-chain")
    }

    pub fn has_linked_clones(&self) -> bool {
        let by_type =
            self.is_file_based() || self.is_one_of(&["lvmthin", "zfspool", "zfs", "rbd", "btrfs"]);
        self.abilities.as_ref().map_or(by_type, |it| it.links)
    }

    /// A disk on it can be handed to another VM.
    pub fn renames(&self) -> bool {
        self.abilities.as_ref().map_or(self.kind != "zfs", |it| it.renames)
    }

    /// The formats in which a migration can send it a raw disk. Empty when not known.
    pub fn streams(&self) -> &[String] {
        self.abilities.as_ref().map_or(&[], |it| &it.streams)
    }

    /// Disks take snapshots there only as qcow2.
    pub fn wants_qcow2(&self) -> bool {
        self.kind != "btrfs" && self.abilities.as_ref().map_or(self.is_file_based(), |it| it.qcow2)
    }

    /// It takes a qcow2 volume, but Proxmox cannot migrate one from there. No plugin says so before it tries.
    pub fn traps_qcow2(&self) -> bool {
        self.kind == "btrfs" || self.has_volume_chains()
    }

    /// Where files of one kind of content are, as the node sees it.
    pub fn folder(&self, content: &str) -> Option<PathBuf> {
        let default_root = self.is_one_of(MOUNTED).then(|| format!("/mnt/pve/{}", self.id));
        let root = self.get("path").map(str::to_owned).or(default_root)?;
        let moved = Props::parse(self.get("content-dirs").unwrap_or_default());
        let default = match content {
            "iso" => "template/iso",
            "vztmpl" => "template/cache",
            other => other,
        };
        Some(Path::new(&root).join(moved.get(content).unwrap_or(default).trim_start_matches('/')))
    }
}

pub(crate) fn find<'a>(storages: &'a [Storage], id: Option<&str>) -> Option<&'a Storage> {
    storages.iter().find(|storage| Some(storage.id.as_str()) == id)
}

/// Proxmox splits a list at commas, semicolons and spaces alike.
fn list(text: &str) -> impl Iterator<Item = &str> {
    text.split([',', ';', ' ', '\t']).filter(|item| !item.is_empty())
}

pub fn parse(text: &str) -> Vec<Storage> {
    let mut storages: Vec<Storage> = Vec::new();
    for (header, settings) in super::section_config::parse(text) {
        storages.extend(header.split_once(':').map(|(kind, id)| Storage::new(kind, id.trim())));
        if let Some(storage) = storages.last_mut() {
            storage.settings.extend(settings);
        }
    }
    // Proxmox always has `local`, as this folder on every node, whatever is written down.
    storages.retain(|storage| {
        storage.id != "local"
            || (storage.kind == "dir" && storage.get("path").is_none_or(|path| path == LOCAL))
    });
    if !storages.iter().any(|storage| storage.id == "local") {
        let content = "backup,images,iso,rootdir,snippets,vztmpl";
        let settings = [("content".to_owned(), content.to_owned())].into();
        storages.push(Storage { settings, ..Storage::new("dir", "local") });
    }
    for local in storages.iter_mut().filter(|storage| storage.id == "local") {
        local.settings.insert("path".into(), LOCAL.into());
        local.settings.remove("nodes");
    }
    storages
}

/// The kinds of content among which people keep, or look for, disk images.
pub const IMAGE_CONTENT: [&str; 3] = ["iso", "import", "vztmpl"];

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_hand_edited_file_reads_as_proxmox_reads_it() {
        let storages = parse(
            "nfs: nas \r\n    content images, snippets\r\n\tcontent-dirs snippets=/ci\n# note\n\n\
             zfspool: tank\n\tsparse\n\tnodes a,b\n\nlvm: san\n\tshared 1\n\tdisable\n",
        );
        let [nas, tank, san, local] = &storages[..] else { panic!("{storages:?}") };
        assert!(nas.is_shared() && nas.holds("snippets"));
        assert_eq!(nas.folder("snippets").unwrap(), Path::new("/mnt/pve/nas/ci"));
        assert!(
            tank.is_thin()
                && tank.is_enabled_on("b")
                && !tank.is_enabled_on("c")
                && !tank.is_shared()
        );
        assert!(san.is_shared() && !san.has_linked_clones() && !san.is_enabled_on("a"));
        assert_eq!(local.folder("iso").unwrap(), Path::new("/var/lib/vz/template/iso"));
    }

    #[test]
    fn local_is_on_every_node_and_always_the_same_folder() {
        for text in ["dir: local\n\tnodes a\n", "dir: local\n\tpath /srv\n", "btrfs: local\n"] {
            let [local] = &parse(text)[..] else { panic!("{text}") };
            assert!(local.is_enabled_on("b"), "{text}");
            assert_eq!(local.folder("import").unwrap(), Path::new("/var/lib/vz/import"), "{text}");
        }
    }

    #[test]
    fn a_list_may_be_parted_by_spaces_or_semicolons() {
        let storages = parse("dir: d\n\tnodes a b;c\n\tcontent iso images\n");
        assert!(["a", "b", "c"].iter().all(|node| storages[0].is_enabled_on(node)));
        assert_eq!(storages[0].content(), ["iso", "images"]);
    }

    #[test]
    fn a_volume_cannot_name_a_file_outside_its_folder() {
        let (root, node) = crate::pve::tests::node();
        assert_eq!(
            node.image_file("local:iso/x.img").unwrap(),
            root.path().join("var/lib/vz/template/iso/x.img")
        );
        for volume in [
            "local:iso/../../../../etc/shadow",
            "local:iso//etc/shadow",
            "local:images/100",
            "local:iso/..",
        ] {
            assert!(node.image_file(volume).is_err(), "{volume}");
        }
    }

    proptest! {
        #![proptest_config(crate::pve::seeded())]

        #[test]
        fn what_is_written_is_read_back(
            sections in prop::collection::vec(prop::collection::btree_map("[a-z]{1,8}", "[!-~]{0,12}", 0..4), 0..4),
            indent in "[ \t]{1,4}",
        ) {
            let mut text = String::new();
            for (index, settings) in sections.iter().enumerate() {
                text += &format!("dir: s{index}\n");
                text.extend(settings.iter().map(|(key, value)| format!("{indent}{key} {value}\n")));
            }
            let read: Vec<_> = parse(&text).into_iter().filter(|s| s.id != "local").map(|s| s.settings).collect();
            prop_assert_eq!(read, sections);
        }
    }
}
