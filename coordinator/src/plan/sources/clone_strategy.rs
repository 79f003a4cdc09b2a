//! How a source gets to one node: what is cloned, linked or in full, and onto which storage.

use drover_proto::{Size, pb};

use super::lookup::{ResolvedImage, ResolvedSource, Template};
use crate::fleet::{CloneMode, VmSpec};
use crate::plan::cluster::{Cluster, Node, Obstacle, OrObstacle, SizedDisk};
use crate::plan::cluster::{most_free, usable_storage};
use crate::plan::model::list;

/// Stands in for an image's size until it has been downloaded.
const UNKNOWN_IMAGE_SIZE: Size = Size::from_gib(4);

/// What a VM is cloned from directly.
#[derive(Clone, Copy)]
pub enum CloneVia<'a> {
    Base {
        image: ResolvedImage<'a>,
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

pub struct CloneStrategy<'a> {
    pub node: &'a Node<'a>,
    pub via: CloneVia<'a>,
    pub full: bool,
    /// Where all disks of the source end up, unless they keep their several storages.
    pub storage: Option<&'a pb::Storage>,
    /// The storage and size of each of the source's disks on the node, the boot disk first.
    pub disks: Vec<SizedDisk<'a>>,
}

impl<'a> CloneStrategy<'a> {
    pub fn template(&self) -> Option<Template<'a>> {
        match self.via {
            CloneVia::Base { .. } => None,
            CloneVia::Template(template) | CloneVia::Replica { template, .. } => Some(template),
        }
    }

    pub fn boot_storage(&self) -> Option<&'a str> {
        self.disks.first().map(|(storage, _)| storage.id.as_str())
    }

    pub fn template_guest(&self) -> Option<&'a pb::Guest> {
        self.template().map(|template| template.guest)
    }
}

pub struct StrategyChooser<'a, 'b> {
    pub cluster: &'b Cluster<'b>,
    pub spec: &'a VmSpec,
    pub node: &'a Node<'a>,
    /// The spec's `storage` on this node.
    pub named: Option<&'a pb::Storage>,
    /// Where a VM that is being replaced has its boot disk now.
    pub current: Option<&'a pb::Storage>,
}

impl<'a> StrategyChooser<'a, '_> {
    pub fn choose(&self, source: &ResolvedSource<'a>) -> OrObstacle<'a, CloneStrategy<'a>> {
        let template = match source {
            ResolvedSource::Image(image) => return self.through_base(*image),
            ResolvedSource::Templates(templates) => self.choose_template(templates)?,
        };
        let is_local = template.home.index == self.node.index;
        if !is_local && !template.guest.migrate_obstacles.is_empty() {
            let (home, why) = (template.home.name(), template.guest.migrate_obstacles.join("; "));
            let what = format!("{} cannot leave {home} ({why}) to run", template.label());
            let hint = format!("fix that in the template, or use `nodes: [{home}]`");
            return Err(Obstacle::new("template", &self.spec.source.place, what).hint(hint));
        }
        if is_local || self.is_shared(template) {
            self.direct(template)
        } else {
            self.through_replica(template)
        }
    }

    /// Where neither file nor template says, a VM keeps its storage even if another has more room.
    fn fallback_storage(
        &self,
        usable: impl Fn(&pb::Storage) -> bool,
    ) -> OrObstacle<'a, &'a pb::Storage> {
        let current = self.current.filter(|storage| usable(storage));
        current.map_or_else(|| default_storage(self.spec, self.node, usable), Ok)
    }

    fn through_base(&self, image: ResolvedImage<'a>) -> OrObstacle<'a, CloneStrategy<'a>> {
        let storage = self.named.map_or_else(|| self.fallback_storage(|_| true), Ok)?;
        Ok(CloneStrategy {
            node: self.node,
            via: CloneVia::Base { image, storage },
            full: !self.should_link(&[storage])?,
            storage: Some(storage),
            disks: vec![(storage, image.size.unwrap_or(UNKNOWN_IMAGE_SIZE).0)],
        })
    }

    fn choose_template(&self, templates: &[Template<'a>]) -> OrObstacle<'a, Template<'a>> {
        let mut own = templates.iter().filter(|template| template.home.index == self.node.index);
        match (templates, own.next(), own.next()) {
            ([only], ..) if !only.is_ambiguous => Ok(*only),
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

    fn direct(&self, template: Template<'a>) -> OrObstacle<'a, CloneStrategy<'a>> {
        let full = template.unlinkable_disk().is_some() || !self.links_to(template, None)?;
        let storage = self.named.filter(|_| full);
        let (via, disks) = (CloneVia::Template(template), self.target_disks(template, storage)?);
        Ok(CloneStrategy { node: self.node, via, full, storage, disks })
    }

    fn through_replica(&self, template: Template<'a>) -> OrObstacle<'a, CloneStrategy<'a>> {
        let same: Option<Vec<_>> =
            template.guest.disks.iter().map(|d| self.node.disk_storage(&d.storage)).collect();
        let storage = match (self.named, same.as_deref()) {
            (Some(named), _) => Some(named),
            (None, Some([first, rest @ ..])) if rest.iter().all(|other| other.id == first.id) => {
                Some(*first)
            }
            (None, Some(_)) => None,
            (None, None) => {
                Some(self.fallback_storage(|s| staging_storage(template, s).is_some())?)
            }
        };
        let stage = storage.map(|storage| self.stage(template, storage)).transpose()?;
        let full = !self.links_to(template, storage)?;
        let disks = self.target_disks(template, storage)?;
        let via = CloneVia::Replica { template, stage, storage };
        Ok(CloneStrategy { node: self.node, via, full, storage, disks })
    }

    fn stage(&self, template: Template<'a>, to: &pb::Storage) -> OrObstacle<'a, &'a pb::Storage> {
        staging_storage(template, to).ok_or_else(|| {
            let (spec, home, label, id) =
                (self.spec, template.home.name(), template.label(), &to.id);
            let what = format!(
                "{home} has no storage with room from which Proxmox can send {label} to `{id}`"
            );
            let place = spec.storage.as_ref().map_or(&spec.source.place, |storage| &storage.place);
            Obstacle::new("template", place, what).hint(
                "ZFS migrates only to and from ZFS; choose another `storage`, \
                 or put the template on shared storage",
            )
        })
    }

    /// Whether to link a clone of `template` whose disks are on `storage`, or else on their own.
    fn links_to(&self, template: Template, storage: Option<&pb::Storage>) -> OrObstacle<'a, bool> {
        let target = |disk: &pb::Disk| storage.or(self.node.storage(&disk.storage));
        let storages: Vec<_> = template.linked_disks().filter_map(target).collect();
        Ok(!template.is_moved_by(self.spec) && self.should_link(&storages)?)
    }

    /// Whether to make a linked clone. `auto` does only where that does not tie the VM to its node.
    fn should_link(&self, storages: &[&pb::Storage]) -> OrObstacle<'a, bool> {
        let unable = storages.iter().find(|storage| !storage.linked_clones);
        let movable = |storage: &&pb::Storage| storage.shared || storage.r#type == "lvmthin";
        match (*self.spec.clone, unable) {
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

    fn target_disks(
        &self,
        template: Template<'a>,
        storage: Option<&'a pb::Storage>,
    ) -> OrObstacle<'a, Vec<SizedDisk<'a>>> {
        let mut disks: Vec<_> = template.guest.disks.iter().collect();
        disks.sort_by_key(|disk| disk.key != template.guest.boot_disk);
        let own = |id| usable_storage(self.node, id, "images", &self.spec.source.place);
        let target =
            |disk: &'a pb::Disk| Ok((storage.map_or_else(|| own(&disk.storage), Ok)?, disk.bytes));
        disks.into_iter().map(target).collect()
    }
}

/// The node's emptiest storage for disks, preferring those that allow what the spec asks for.
pub fn default_storage<'a>(
    spec: &'a VmSpec,
    node: &Node<'a>,
    usable: impl Fn(&pb::Storage) -> bool,
) -> OrObstacle<'a, &'a pb::Storage> {
    let suits = |storage: &&pb::Storage| {
        (storage.shared || spec.ha.as_deref() != Some(&true))
            && (storage.linked_clones || *spec.clone != CloneMode::Linked)
            && usable(storage)
    };
    most_free(node.storages_for("images").filter(suits))
        .or_else(|| most_free(node.storages_for("images")))
        .ok_or_else(|| {
            Obstacle::new("storage", &spec.place.place, "no storage takes VM disks")
                .hint("see `pvesm status --content images` there")
                .because(pb::Reason::StorageUnavailable)
        })
}

/// The storage of the template's node from which an offline migration can reach `target`.
fn staging_storage<'a>(template: Template<'a>, target: &pb::Storage) -> Option<&'a pb::Storage> {
    let bytes =
        template.guest.disks.iter().fold(0, |sum: u64, disk| sum.saturating_add(disk.bytes));
    let usable = || {
        let storages = template.home.storages_for("images");
        storages.filter(|stage| stage.thin || stage.free_bytes() >= bytes)
    };
    let same = usable().find(|stage| stage.id == target.id);
    same.or_else(|| most_free(usable().filter(|stage| can_migrate(stage, target))))
}

/// Migration leaves shared volumes in place and converts nothing: ZFS takes only its own stream
/// format, the others raw bytes. An agent of release 0.2 reports no formats, so the type decides.
pub fn can_migrate(from: &pb::Storage, to: &pb::Storage) -> bool {
    if !from.streams.is_empty() && !to.streams.is_empty() {
        return !from.shared && from.streams.iter().any(|format| to.streams.contains(format));
    }
    let raw = |storage: &pb::Storage| {
        storage.file_based || matches!(&*storage.r#type, "lvm" | "lvmthin" | "btrfs" | "rbd")
    };
    let zfs = |storage: &pb::Storage| storage.r#type == "zfspool";
    !from.shared && ((raw(from) && raw(to)) || (zfs(from) && zfs(to)))
}
