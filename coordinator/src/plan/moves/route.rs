//! How a VM gets to one node and storage: which disks go when, whether it has to stop, and what that takes.

use std::collections::BTreeSet;

use drover_proto::pb::disk::Kind;
use drover_proto::{Size, pb};

use super::mover::{Blocked, Mover, working_node};
use super::volumes::{Volume, has_snapshots, volumes_of};
use crate::plan::cluster::Node;
use crate::plan::model::{join, list};
use crate::plan::placement::{Capacity, Need};
use crate::plan::replication::ZFS;

/// The disks at `keys` of the VM's config are to end up on `storage`.
#[derive(Default)]
pub struct StorageChange {
    pub storage: String,
    pub keys: Vec<String>,
}

#[derive(Clone)]
pub struct Route {
    pub to: pb::Destination,
    /// Memory first, if it changes node.
    pub needs: Vec<Need>,
    /// How it goes, as clauses for the plan.
    pub how: Vec<String>,
}

impl Route {
    /// `change` is empty unless disks go to another storage.
    pub fn plan<'a>(
        capacity: &Capacity<'a>,
        mover: &Mover<'a>,
        target: &'a Node<'a>,
        change: &StorageChange,
    ) -> Result<Self, Blocked> {
        let source = working_node(capacity.cluster, &mover.guest.node)?;
        let mut why_stop = None;
        if source.index != target.index {
            mover.check_unpinned()?;
            let unreplicated = mover.check_replica(target)?;
            working_node(capacity.cluster, target.name())?;
            mover.check_host(target)?;
            why_stop = mover
                .mobility
                .live_obstacles
                .first()
                .cloned()
                .or_else(|| unlike_cpus(mover, source, target))
                .or(unreplicated);
        }
        let trip =
            Trip { capacity, mover, source, target, change, volumes: volumes_of(mover, source)? };
        if mover.guest.running && why_stop.is_none() {
            let live = trip.disks(true)?;
            why_stop = live.why_stop.clone();
            if why_stop.is_none() {
                return Ok(trip.route(live, "live".to_owned()));
            }
        }
        let mut disks = trip.disks(false)?;
        let Some(why) = why_stop.filter(|_| mover.guest.running) else {
            return Ok(trip.route(disks, "while stopped".to_owned()));
        };
        if mover.is_protected() {
            let why = format!("it would have to stop, as {why}, and it has `protect: true`");
            return Blocked::err(why, "shut it down yourself, or first apply `protect: false`");
        }
        disks.to.stop = true;
        Ok(trip.route(disks, format!("shut down and started again, as {why}")))
    }
}

/// A guest that has seen its node's own processor crashes on one that lacks any of its features.
fn unlike_cpus(mover: &Mover, source: &Node, target: &Node) -> Option<String> {
    let (from, to) = (source.inventory, target.inventory);
    let lacks_a_flag = || {
        let flags = BTreeSet::from_iter(to.cpu_flags.split(' '));
        from.cpu_flags.split(' ').any(|flag| !flags.contains(flag))
    };
    let unlike = mover.mobility.host_cpu
        && (from.cpu_model != to.cpu_model || (from.cpu_flags != to.cpu_flags && lacks_a_flag()));
    unlike.then(|| format!("it has `cpu: host` and {} another kind of CPU", target.name()))
}

struct Trip<'a, 'b> {
    capacity: &'b Capacity<'a>,
    mover: &'b Mover<'a>,
    source: &'a Node<'a>,
    target: &'a Node<'a>,
    change: &'b StorageChange,
    volumes: Vec<Volume<'a>>,
}

/// What becomes of the VM's volumes.
#[derive(Default)]
struct DiskPlan {
    to: pb::Destination,
    needs: Vec<Need>,
    copied_bytes: u64,
    why_stop: Option<String>,
}

impl<'a> Trip<'a, '_> {
    fn changes_storage(&self, volume: &Volume) -> bool {
        volume.disk.is_some_and(|disk| {
            self.change.keys.contains(&disk.key) && disk.storage != self.change.storage
        })
    }

    fn storage_on_target(&self, id: &str) -> Result<&'a pb::Storage, Blocked> {
        self.target.disk_storage(id).ok_or_else(|| {
            let has = list(self.target.storages_for("images").map(|it| &it.id));
            let (node, vm) = (self.target.name(), self.mover.target());
            let hint = format!(
                "`drover move {vm} --node {node} --storage ID` names another; it has {has}"
            );
            Blocked::new(format!("{node} has no storage `{id}` for disks"), hint)
        })
    }

    fn disks(&self, live: bool) -> Result<DiskPlan, Blocked> {
        let Self { source, target, change, mover, .. } = self;
        let mut plan = DiskPlan::default();
        let moving = || self.volumes.iter().filter(|it| self.changes_storage(it));
        let new = moving().next().map(|_| self.storage_on_target(&change.storage)).transpose()?;
        if let Some(other) =
            new.filter(|it| !mover.mobility.replicas.is_empty() && !it.shared && it.r#type != ZFS)
        {
            return Blocked::err(
                format!("it is replicated, and `{}` is not on ZFS", other.id),
                "end its replication first",
            );
        }
        plan.to.storage = new.map(|it| it.id.clone()).unwrap_or_default();
        if source.index == target.index {
            moving().try_for_each(|volume| self.move_disk(volume, source, &mut plan))?;
            return Ok(plan);
        }
        let new_here = new.and_then(|it| source.disk_storage(&it.id));
        // A migration takes all local disks to one storage or none, and HA's always keeps their storages.
        let mut local =
            self.volumes.iter().filter(|it| !it.storage.shared).filter_map(|it| it.disk);
        let direct = new.filter(|_| !mover.mobility.ha && !new_here.is_some_and(|it| it.shared));
        let direct = direct.filter(|_| local.all(|disk| change.keys.contains(&disk.key)));
        plan.to.migrates_to_storage = direct.is_some();

        for volume in &self.volumes {
            let changes = self.changes_storage(volume);
            let goes_directly = direct.is_some_and(|to| {
                volume
                    .check_sendable(mover, to, live)
                    .and(volume.check_name(mover, target, to))
                    .is_ok()
            });
            let is_due_first =
                |to: &&pb::Storage| to.shared || !(volume.storage.shared || goes_directly);
            if let Some(first) = new_here.filter(|_| changes).filter(is_due_first) {
                self.move_disk(volume, source, &mut plan)?;
                if !first.shared {
                    self.reserve(volume, target, &first.id, &mut plan);
                }
                continue;
            }
            if volume.storage.shared {
                let is_there =
                    target.storage(&volume.storage.id).is_some_and(|it| it.trouble.is_empty());
                if !is_there {
                    let (node, id) = (target.name(), &volume.storage.id);
                    return Blocked::err(
                        format!("{node} cannot use storage `{id}`"),
                        format!("see `pvesm status` on {node}"),
                    );
                }
            } else {
                // What no storage could take is said first.
                let there = direct.map_or_else(|| self.storage_on_target(&volume.storage.id), Ok);
                volume.check_sendable(
                    mover,
                    there.as_ref().map_or(volume.storage, |it| it),
                    live,
                )?;
                let there = there?;
                volume.check_name(mover, target, there)?;
                let has_replica =
                    there.volumes.iter().any(|it| it.id == volume.id && it.replicated_ms > 0);
                if !has_replica {
                    self.reserve(volume, target, &there.id, &mut plan);
                }
                if mover.guest.snapshots > 0
                    && !has_replica
                    && volume.kind() != Some(Kind::CloudInit)
                {
                    plan.why_stop = Some("it has snapshots on local storage".to_owned());
                }
            }
            if changes && (volume.storage.shared || direct.is_none()) {
                self.move_disk(volume, target, &mut plan)?;
            }
        }
        Ok(plan)
    }

    /// By `qm disk move`, on `node`.
    fn move_disk(&self, volume: &Volume, node: &Node, plan: &mut DiskPlan) -> Result<(), Blocked> {
        if self.mover.guest.snapshots > 0 {
            return Err(has_snapshots(self.mover, "move them to another storage"));
        }
        if volume.kind() == Some(Kind::Tpm) {
            plan.why_stop = Some("Proxmox moves no TPM state that is in use".to_owned());
        }
        let keys = if node.index == self.source.index {
            &mut plan.to.disks_before
        } else {
            &mut plan.to.disks_after
        };
        keys.push(volume.label().to_owned());
        self.reserve(volume, node, &self.change.storage, plan);
        Ok(())
    }

    fn reserve(&self, volume: &Volume, node: &Node, storage: &str, plan: &mut DiskPlan) {
        plan.needs.extend(self.capacity.space(node.index, storage, volume.bytes));
        plan.copied_bytes = plan.copied_bytes.saturating_add(volume.bytes);
    }

    fn route(&self, disks: DiskPlan, manner: String) -> Route {
        let Self { capacity, mover, source, target, .. } = self;
        let (mut needs, mut how) = (Vec::new(), vec![manner]);
        let keys = join(
            self.volumes.iter().filter(|it| self.changes_storage(it)).map(Volume::label),
            ", ",
        );
        if disks.copied_bytes > 0 {
            let which = if keys.is_empty() { "local disks" } else { &keys };
            how.push(format!("copies {which} ({})", Size(disks.copied_bytes)));
        }
        if source.index != target.index {
            needs = mover.needs_on(capacity, target);
            how.extend(mover.snippet_note(target));
        }
        needs.extend(disks.needs);
        let to = pb::Destination {
            from: source.name().to_owned(),
            node: target.name().to_owned(),
            ..disks.to
        };
        Route { to, needs, how }
    }
}
