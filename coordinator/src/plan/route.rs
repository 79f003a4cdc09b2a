//! How a source gets to one node: what is cloned, linked or in full, and onto which storage.

use drover_proto::{Size, pb};

use super::obstacle::{Obstacle, storage_for};
use super::source::{KnownImage, Origin, Template};
use super::view::{Cluster, Node, roomiest};
use super::words::list;
use crate::fleet::{CloneMode, VmSpec};

/// Stands in for an image's size until it has been downloaded.
const UNKNOWN_IMAGE_SIZE: Size = Size::from_gib(4);

#[derive(Clone, Copy)]
pub enum Via<'a> {
    Base {
        image: KnownImage<'a>,
        storage: &'a pb::Storage,
    },
    /// On the template's own node, or from there over shared storage.
    Template(Template<'a>),
    /// Cloned to `stage` on the template's node, then migrated to `storage`. With neither, every
    /// disk keeps its storage.
    Replica {
        template: Template<'a>,
        stage: Option<&'a pb::Storage>,
        storage: Option<&'a pb::Storage>,
    },
}

pub struct Route<'a> {
    pub via: Via<'a>,
    pub full: bool,
    /// Where all disks of the source end up, unless they keep their several storages.
    pub storage: Option<&'a pb::Storage>,
    /// The source's disks as they land on the node, the boot disk first.
    pub disks: Vec<(&'a pb::Storage, u64)>,
}

impl<'a> Route<'a> {
    pub fn template(&self) -> Option<Template<'a>> {
        match self.via {
            Via::Base { .. } => None,
            Via::Template(template) | Via::Replica { template, .. } => Some(template),
        }
    }
}

/// `named` is the spec's `storage` on this node, and `usual` is where a VM that is replaced has its boot disk.
pub fn find<'a>(
    cluster: &Cluster,
    spec: &'a VmSpec,
    origin: &Origin<'a>,
    node: &Node<'a>,
    (named, usual): (Option<&'a pb::Storage>, Option<&'a pb::Storage>),
) -> Result<Route<'a>, Obstacle<'a>> {
    let router = Router { cluster, spec, node, named, usual };
    match origin {
        Origin::Image(image) => router.through_base(*image),
        Origin::Templates(templates) => {
            let template = router.choose(templates)?;
            if template.home.index == node.index {
                return router.direct(template);
            }
            if !template.guest.migrate_obstacles.is_empty() {
                let why = template.guest.migrate_obstacles.join("; ");
                let what = format!(
                    "{} cannot leave {} ({why}) to run",
                    template.label(),
                    template.home.name()
                );
                let hint = format!(
                    "mend that in the template, or use `nodes: [{}]`",
                    template.home.name()
                );
                return Err(Obstacle::new("template", &spec.source.place, what).hint(hint));
            }
            if router.is_shared(template) {
                router.direct(template)
            } else {
                router.through_replica(template)
            }
        }
    }
}

struct Router<'a, 'b> {
    cluster: &'b Cluster<'b>,
    spec: &'a VmSpec,
    node: &'b Node<'a>,
    named: Option<&'a pb::Storage>,
    usual: Option<&'a pb::Storage>,
}

impl<'a> Router<'a, '_> {
    /// Where neither the file nor a template says, a VM stays on its storage, whichever has the most room today.
    fn unnamed_storage(
        &self,
        reachable: impl Fn(&pb::Storage) -> bool,
    ) -> Result<&'a pb::Storage, Obstacle<'a>> {
        let usual = self.usual.filter(|storage| reachable(storage));
        usual.map_or_else(|| default_storage(self.spec, self.node, reachable), Ok)
    }

    fn through_base(&self, image: KnownImage<'a>) -> Result<Route<'a>, Obstacle<'a>> {
        let storage = self.named.map_or_else(|| self.unnamed_storage(|_| true), Ok)?;
        Ok(Route {
            via: Via::Base { image, storage },
            full: !self.links(&[storage], true)?,
            storage: Some(storage),
            disks: vec![(storage, image.size.unwrap_or(UNKNOWN_IMAGE_SIZE).0)],
        })
    }

    fn choose(&self, templates: &[Template<'a>]) -> Result<Template<'a>, Obstacle<'a>> {
        let mut own = templates.iter().filter(|template| template.home.index == self.node.index);
        match (templates, own.next(), own.next()) {
            ([only], ..) if !only.has_namesakes => Ok(*only),
            (_, Some(own), None) => Ok(*own),
            _ => {
                let all =
                    list(templates.iter().map(|t| format!("{} on {}", t.guest.vmid, t.guest.node)));
                let what = format!("the name fits several templates ({all}), so it is ambiguous");
                Err(Obstacle::new("template", &self.spec.source.place, what)
                    .hint("name one by its VMID"))
            }
        }
    }

    /// `qm clone --target` needs every storage involved to be shared by both nodes.
    fn is_shared(&self, template: Template) -> bool {
        let shared = |id: &str| {
            [template.home, self.node].iter().all(|n| n.disk_storage(id).is_some_and(|s| s.shared))
        };
        template.guest.disks.iter().all(|disk| shared(&disk.storage))
            && self.named.is_none_or(|storage| shared(&storage.id))
    }

    fn direct(&self, template: Template<'a>) -> Result<Route<'a>, Obstacle<'a>> {
        let linkable = template.unlinkable_disk().is_none() && !template.is_moved_by(self.spec);
        let full = !(linkable && self.links(&self.linked_storages(template, None), true)?);
        let storage = self.named.filter(|_| full);
        Ok(Route {
            via: Via::Template(template),
            full,
            storage,
            disks: self.land(template, storage)?,
        })
    }

    fn through_replica(&self, template: Template<'a>) -> Result<Route<'a>, Obstacle<'a>> {
        let kept: Option<Vec<_>> =
            template.guest.disks.iter().map(|d| self.node.disk_storage(&d.storage)).collect();
        let storage = match (self.named, kept.as_deref()) {
            (Some(named), _) => Some(named),
            (None, Some([first, rest @ ..])) if rest.iter().all(|other| other.id == first.id) => {
                Some(*first)
            }
            (None, Some(_)) => None,
            (None, None) => Some(self.unnamed_storage(|s| stage_for(template, s).is_some())?),
        };
        let stage = storage.map(|storage| self.stage(template, storage)).transpose()?;
        let full = !self
            .links(&self.linked_storages(template, storage), !template.is_moved_by(self.spec))?;
        let disks = self.land(template, storage)?;
        Ok(Route { via: Via::Replica { template, stage, storage }, full, storage, disks })
    }

    fn stage(
        &self,
        template: Template<'a>,
        target: &pb::Storage,
    ) -> Result<&'a pb::Storage, Obstacle<'a>> {
        stage_for(template, target).ok_or_else(|| {
            let (home, label) = (template.home.name(), template.label());
            let what = format!("{home} has no storage with room from which Proxmox can send {label} to `{}`", target.id);
            let place = self.spec.storage.as_ref().map_or(&self.spec.source.place, |storage| &storage.place);
            Obstacle::new("template", place, what)
                .hint("ZFS migrates only to and from ZFS; choose another `storage`, or put the template on shared storage")
        })
    }

    fn linked_storages(
        &self,
        template: Template,
        storage: Option<&'a pb::Storage>,
    ) -> Vec<&'a pb::Storage> {
        template
            .linked_disks()
            .filter_map(|disk| storage.or(self.node.storage(&disk.storage)))
            .collect()
    }

    /// Whether to link. `auto` does only where that does not tie the VM to its node.
    fn links(&self, storages: &[&pb::Storage], allowed: bool) -> Result<bool, Obstacle<'a>> {
        let unable = storages.iter().find(|storage| !storage.linked_clones);
        let movable = |storage: &&pb::Storage| storage.shared || storage.r#type == "lvmthin";
        match (*self.spec.clone, unable) {
            _ if !allowed => Ok(false),
            (CloneMode::Linked, Some(storage)) => {
                let what = format!("storage `{}` has no linked clones", storage.id);
                let able =
                    self.node.storages_for("images").filter(|s| s.linked_clones).map(|s| &s.id);
                Err(Obstacle::new("linked clone", &self.spec.clone.place, what)
                    .detail(format!("has them on {}", list(able)))
                    .hint("use `clone: full`, or another `storage`"))
            }
            (CloneMode::Linked, None) => Ok(true),
            (CloneMode::Auto, None) => {
                Ok(self.cluster.has_one_node() || storages.iter().all(movable))
            }
            (CloneMode::Auto | CloneMode::Full, _) => Ok(false),
        }
    }

    fn land(
        &self,
        template: Template<'a>,
        storage: Option<&'a pb::Storage>,
    ) -> Result<Vec<(&'a pb::Storage, u64)>, Obstacle<'a>> {
        let mut disks: Vec<_> = template.guest.disks.iter().collect();
        disks.sort_by_key(|disk| disk.key != template.guest.boot_disk);
        let own = |disk: &pb::Disk| {
            storage_for(self.node, &disk.storage, "images", &self.spec.source.place)
        };
        disks
            .into_iter()
            .map(|disk| Ok((storage.map_or_else(|| own(disk), Ok)?, disk.bytes)))
            .collect()
    }
}

/// The node's roomiest storage for disks, preferring those that allow what the spec asks for.
pub fn default_storage<'a>(
    spec: &'a VmSpec,
    node: &Node<'a>,
    reachable: impl Fn(&pb::Storage) -> bool,
) -> Result<&'a pb::Storage, Obstacle<'a>> {
    let suits = |storage: &&pb::Storage| {
        (storage.shared || spec.ha.as_deref() != Some(&true))
            && (storage.linked_clones || *spec.clone != CloneMode::Linked)
            && reachable(storage)
    };
    roomiest(node.storages_for("images").filter(suits))
        .or_else(|| roomiest(node.storages_for("images")))
        .ok_or_else(|| {
            Obstacle::new("storage", &spec.place.place, "no storage takes VM disks")
                .hint("see `pvesm status --content images` there")
                .because(pb::Reason::StorageUnavailable)
        })
}

/// The storage of the template's node from which an offline migration can reach `target`.
fn stage_for<'a>(template: Template<'a>, target: &pb::Storage) -> Option<&'a pb::Storage> {
    let bytes =
        template.guest.disks.iter().fold(0, |sum: u64, disk| sum.saturating_add(disk.bytes));
    let usable = || {
        let storages = template.home.storages_for("images");
        storages.filter(|stage| stage.thin || stage.free_bytes() >= bytes)
    };
    let same = usable().find(|stage| stage.id == target.id);
    same.or_else(|| roomiest(usable().filter(|stage| can_migrate(stage, target))))
}

/// Migration leaves shared volumes where they are and converts nothing: ZFS speaks only its own
/// stream format, the others raw bytes. An agent of release 0.2 does not say which, so there the type tells.
fn can_migrate(from: &pb::Storage, to: &pb::Storage) -> bool {
    if !from.streams.is_empty() && !to.streams.is_empty() {
        return !from.shared && from.streams.iter().any(|format| to.streams.contains(format));
    }
    let raw = |storage: &pb::Storage| {
        storage.file_based || matches!(&*storage.r#type, "lvm" | "lvmthin" | "btrfs" | "rbd")
    };
    let zfs = |storage: &pb::Storage| storage.r#type == "zfspool";
    !from.shared && ((raw(from) && raw(to)) || (zfs(from) && zfs(to)))
}
