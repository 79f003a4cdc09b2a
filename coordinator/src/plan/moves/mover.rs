//! A VM that is to move, and what keeps it from any node or from one.

use std::sync::LazyLock;

use drover_proto::pb::{Failure, Reason};
use drover_proto::{Version, pb};

use crate::fleet::{Source, VmSpec};
use crate::plan::cluster::{Cluster, Node, vcpus_of};
use crate::plan::erasure::protection_of;
use crate::plan::model::{is_missing_or_gone, list, settings_of, target_of};
use crate::plan::placement::{Capacity, Load, Need};
use crate::plan::startable::{NextConfig, on_node};
use crate::store::GuestRecord;

#[derive(Clone, Copy)]
pub struct Mover<'a> {
    pub record: &'a GuestRecord,
    pub guest: &'a pb::Guest,
    pub mobility: &'a pb::Mobility,
}

/// Why a VM cannot go, worded to follow "it cannot move:", and what would work.
#[derive(Clone, Debug)]
pub struct Blocked {
    pub why: String,
    pub hint: String,
}

impl Blocked {
    pub fn new(why: impl Into<String>, hint: impl Into<String>) -> Self {
        Self { why: why.into(), hint: hint.into() }
    }

    pub fn err<T>(why: impl Into<String>, hint: impl Into<String>) -> Result<T, Self> {
        Err(Self::new(why, hint))
    }

    /// `cannot` is such as "cannot move to pve2".
    pub fn refusal(self, record: &GuestRecord, cannot: &str) -> Failure {
        Failure::new(
            Reason::Unschedulable,
            format!("{} {cannot}: {}", target_of(record), self.why),
            self.hint,
        )
    }
}

/// The node, if its agent can carry out a move now.
pub fn working_node<'a>(cluster: &'a Cluster<'a>, name: &str) -> Result<&'a Node<'a>, Blocked> {
    let since = Version::FIRST_TO_MOVE;
    match cluster.node(name) {
        None => Blocked::err(
            format!("{name} has no connected agent"),
            format!(
                "see `drover nodes`; if it is gone for good, run `drover node lost {name} --powered-off`"
            ),
        ),
        Some(node) if !node.inventory.quorate => {
            Blocked::err(format!("{name} has no quorum"), "see `pvecm status` there")
        }
        Some(node) if !node.inventory.agent_is_at_least(since) => Blocked::err(
            format!("the agent on {name} is too old"),
            format!("upgrade drover-agent there to {since} or later"),
        ),
        Some(node) => Ok(node),
    }
}

impl<'a> Mover<'a> {
    /// A VM of drover's as its own node describes it.
    pub fn seen(cluster: &'a Cluster<'a>, record: &'a GuestRecord) -> Result<Self, Blocked> {
        working_node(cluster, cluster.host_of(record))?;
        let guest = cluster.marked_guest(record).filter(|_| !is_missing_or_gone(record));
        let Some((guest, mobility)) = guest.and_then(|it| Some((it, it.mobility.as_ref()?))) else {
            return Blocked::err(
                "it is not there, or has lost drover's marker",
                "see `drover status`",
            );
        };
        Ok(Self { record, guest, mobility })
    }

    /// The same, unless a move would take the place of other work.
    pub fn at_rest(cluster: &'a Cluster<'a>, record: &'a GuestRecord) -> Result<Self, Blocked> {
        let (fleet, target) = (record.fleet_name(), target_of(record));
        working_node(cluster, cluster.host_of(record))?;
        if record.is_busy() {
            let hint =
                format!("`drover watch {fleet}` waits for that; `drover cancel {target}` ends it");
            return Blocked::err("it is still being worked on", hint);
        }
        let mover = Self::seen(cluster, record)?;
        let only_move_failed = record.errand.kind() == pb::errand::Kind::Move;
        if record.is_leaving() || !(record.has_succeeded() || only_move_failed) {
            let hint = format!(
                "`drover retry {target}` finishes that; after `drover stop {target}` it moves as it is"
            );
            return Blocked::err("its last operation has failed", hint);
        }
        if record.open_swap().is_some() {
            return Blocked::err(
                "its last replace has not ended",
                "apply its file, which finishes that",
            );
        }
        if mover.guest.lock == "suspended" {
            return Blocked::err(
                "it is hibernated",
                format!("run `qm resume {}` on {}", record.vmid, mover.guest.node),
            );
        }
        Ok(mover)
    }

    pub fn target(&self) -> String {
        target_of(self.record)
    }

    pub fn is_protected(&self) -> bool {
        protection_of(self.record, Some(self.guest)).protect
    }

    pub fn load(&self) -> Load {
        Load::of_record(self.record, Some(self.guest)).unwrap_or_default()
    }

    /// Fails if it could run on no other node.
    pub fn check_unpinned(&self) -> Result<(), Blocked> {
        let Some(device) = self.mobility.pinned_by.first() else { return Ok(()) };
        Blocked::err(
            device,
            "take that out of the VM, or pass a device through by a resource mapping that both nodes have",
        )
    }

    /// Proxmox moves a replicated VM live only to a node that has its replica. Gives why it must stop otherwise.
    pub fn check_replica(&self, node: &Node) -> Result<Option<String>, Blocked> {
        let (replicas, name) = (&self.mobility.replicas, node.name());
        if replicas.is_empty() || replicas.iter().any(|it| it == name) {
            return Ok(None);
        }
        let why = format!("it is replicated to {}, and not to {name}", list(replicas));
        match settings_of(&self.record.recipe).replication {
            Some(_) => Blocked::err(
                why,
                format!("move it to one of those, or first add {name} to `replicate.to`"),
            ),
            None => Ok(Some(why)),
        }
    }

    /// The memory, CPUs and devices that it takes on a node, memory first.
    pub fn needs_on(&self, capacity: &Capacity, node: &Node) -> Vec<Need> {
        let (load, wanted) = (self.load(), &settings_of(&self.record.recipe).pci);
        let is_mediated = |id: &str| wanted.iter().any(|it| it.mapping == id && it.mdev.is_some());
        let devices = self
            .guest
            .pci_mappings
            .iter()
            .filter_map(|id| capacity.pci(node.index, id, is_mediated(id)));
        Capacity::compute_needs(node.index, load.memory, load.vcpus)
            .into_iter()
            .chain(devices)
            .collect()
    }

    /// Fails unless another node has all that the VM needs to start, its disks aside.
    pub fn check_host(&self, node: &Node) -> Result<(), Blocked> {
        let (name, inventory, vcpus) = (node.name(), node.inventory, vcpus_of(self.guest));
        let lacks = |what: String| {
            Blocked::err(
                format!("{name} has no {what}"),
                format!("add it to {name} in Proxmox, or choose another node"),
            )
        };
        if vcpus > inventory.cores {
            let why = format!("it has {vcpus} vCPUs, and {name} only {} cores", inventory.cores);
            return Blocked::err(why, "lower `cores`, or choose another node");
        }
        if let Some(bridge) =
            self.guest.bridges.iter().find(|it| !it.is_empty() && !inventory.bridges.contains(it))
        {
            return lacks(format!("bridge `{bridge}`"));
        }
        if let Some(id) =
            self.guest.pci_mappings.iter().find(|id| !inventory.pci.iter().any(|it| it.id == **id))
        {
            return lacks(format!("PCI mapping `{id}`"));
        }
        static AS_IT_IS: LazyLock<VmSpec> = LazyLock::new(|| VmSpec::of_source(Source::None));
        if let Some(it) =
            on_node(&NextConfig::of_vm(&AS_IT_IS, self.guest), node, self.guest.running).pop()
        {
            return Blocked::err(format!("on {name}, {}", it.what), it.hint);
        }
        let mut storages =
            self.guest.snippets.values().filter_map(|volume| Some(volume.split_once(':')?.0));
        match storages.find(|id| !node.storages_for("snippets").any(|it| it.id == *id)) {
            Some(id) => lacks(format!("storage `{id}` for its snippets")),
            None => Ok(()),
        }
    }

    /// Agents keep drover's own snippets on every node. Nothing copies those that came with a template.
    pub fn snippet_note(&self, node: &Node) -> Option<String> {
        let is_local = |volume: &&String| {
            let storage = volume.split_once(':').and_then(|(id, _)| node.storage(id));
            !volume.contains(":snippets/drover-") && !storage.is_some_and(|it| it.shared)
        };
        let volume = self.guest.snippets.values().find(is_local)?;
        Some(format!("it starts there only if {} has its own {volume}", node.name()))
    }
}
