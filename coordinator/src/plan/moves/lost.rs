//! `node lost`: gives the VMs of a node that is gone for good to the others.
//!
//! A VM's config outlives its node, so the next one takes that over, and with it the VMID, the MACs and
//! every disk on shared storage or in a replica. A VM that had other disks is then given new ones, as in a replace.

use std::collections::BTreeMap;

use drover_proto::pb::action::Kind;
use drover_proto::pb::disk::Kind as DiskKind;
use drover_proto::pb::errand::{Kind as OpKind, Power};
use drover_proto::pb::owned_volume::{Attachment, Role};
use drover_proto::pb::{Failure, Goal, Reason};
use drover_proto::{Allow, NodeId, Uid, pb};

use super::commands::{home_after_leaving, note_other_guests, open_nodes, vms_of};
use super::mover::{Blocked, Mover, working_node};
use super::output::{MoveInput, MovePlan};
use super::relocate::{Candidate, relocate};
use super::replica::Replicas;
use super::route::Route;
use super::volumes::free_command;
use super::volumes::storage_of;
use crate::fleet::Rollout;
use crate::plan::cluster::{Cluster, Node};
use crate::plan::context::Resources;
use crate::plan::erasure::{Consent, ObservedGuest, owner_of};
use crate::plan::model::{Plan, action, count, list, settings_of, target_of};
use crate::plan::replace::{RecordedSource, resources_for_replace};
use crate::store::GuestRecord;

/// `is_connected` says that the node's own agent is.
pub fn recover_from(
    input: &MoveInput,
    node: &NodeId,
    is_connected: bool,
) -> Result<MovePlan, Failure> {
    let (cluster, name) =
        (&Cluster::new(&node.cluster, input.records, input.inventories), node.name.as_str());
    check_gone(cluster, name, is_connected)?;
    let (cannot, mut plan) = (format!("cannot be recovered from {name}"), MovePlan::default());
    let mut casualties = BTreeMap::new();
    let is_affected = |it: &GuestRecord| {
        it.driver == node.name || cluster.guest_of(it).is_some_and(|guest| guest.node == name)
    };
    let vms = vms_of(cluster, is_affected);
    for record in &vms {
        match assess(input, cluster, name, record, &mut plan) {
            Ok(casualty) => casualties.extend(casualty.map(|it| (&record.uid, it))),
            Err(blocked) => plan.refusals.push(blocked.refusal(record, &cannot)),
        }
    }

    let mut resources = resources_for_replace(cluster, input.policy, input.nonce);
    let mut candidates = Vec::new();
    for casualty in vms.iter().filter_map(|record| casualties.get(&record.uid)) {
        if casualty.mover.record.goal == Goal::Absent {
            casualty.go_on_deleting(cluster, name, &mut plan);
            continue;
        }
        let route = |node| casualty.route(&resources, node);
        let candidate = Candidate::new(casualty.mover, open_nodes(cluster, name), &cannot, route);
        candidates.extend(candidate.map_err(|refusal| plan.refusals.push(refusal)));
    }
    let (routes, refusals) = relocate(&resources.capacity, candidates, input.relax, &cannot);
    plan.refusals.extend(refusals);
    for (mover, route) in routes {
        let uid: &Uid = &mover.record.uid;
        let added =
            casualties.get(uid).map(|it| it.add(input, node, route, &mut resources, &mut plan));
        plan.refusals.extend(
            added.and_then(Result::err).map(|blocked| blocked.refusal(mover.record, &cannot)),
        );
    }
    note_other_guests(cluster, name, &mut plan);
    plan.forecast(&resources.capacity);
    Ok(plan)
}

fn check_gone(cluster: &Cluster, name: &str, is_connected: bool) -> Result<(), Failure> {
    let alive = |sign: &str| {
        let hint = format!(
            "`drover node drain {name}` empties a node that works; for this command, power it off first"
        );
        Err(Failure::new(Reason::InvalidConfiguration, format!("{name} is alive: {sign}"), hint))
    };
    let mut witnesses = cluster.nodes.iter().filter(|node| node.inventory.quorate).peekable();
    if is_connected {
        alive("its agent is connected")
    } else if witnesses.peek().is_none() {
        let message = format!(
            "no connected node of cluster {} has quorum, so none can take over from {name}",
            cluster.name
        );
        let hint = format!(
            "see `pvecm status`; `drover node remove {name} --force` forgets a node that has no cluster left"
        );
        Err(Failure::new(Reason::NoQuorum, message, hint))
    } else if let Some(witness) =
        witnesses.find(|it| it.inventory.members.iter().any(|it| it.name == name && it.online))
    {
        alive(&format!("{} sees it online", witness.name()))
    } else {
        Ok(())
    }
}

/// A VM whose config is on the lost node.
struct Casualty<'a> {
    mover: Mover<'a>,
    /// Those that only the lost node can reach, the cloud-init drive aside.
    lost_volumes: Vec<String>,
    /// Those that would be among them, but for their replicas.
    replicas: Replicas<'a>,
    consent: Consent,
    /// Set if it needs new disks.
    source: Option<RecordedSource>,
}

/// `None` for a VM that needs no recovery, or none by drover.
fn assess<'a>(
    input: &MoveInput,
    cluster: &'a Cluster<'a>,
    node: &str,
    record: &'a GuestRecord,
    plan: &mut MovePlan,
) -> Result<Option<Casualty<'a>>, Blocked> {
    let forget =
        format!("restore it from a backup, or forget it with `drover node remove {node} --force`");
    let is_alive =
        |name: &str| name != node && input.records.node_of(record, name).is_some_and(|it| !it.lost);
    if record.pending_move().is_some_and(|to| to.lost && is_alive(&to.node)) {
        plan.follow(record);
        return Ok(None);
    }
    let Some(guest) = cluster.marked_guest(record) else {
        if cluster.guest_of(record).is_some() {
            return Blocked::err("it has lost drover's marker", forget);
        }
        let why =
            "it is not in the cluster, and is forgotten; `apply` makes it again if its file has it";
        plan.actions.push(pb::Action {
            fleet: record.fleet_name().to_owned(),
            ..action(Kind::Amend, record, why.to_owned())
        });
        plan.forgotten.push(record.uid.clone());
        return Ok(None);
    };
    if guest.node != node {
        let is_waiting = record.errand.recovering().is_some_and(|to| to.from == guest.node);
        let advice = || {
            format!(
                "{} is still on {1}; run `drover node lost {1}` again",
                target_of(record),
                guest.node
            )
        };
        plan.notes.extend(is_waiting.then(advice));
        return Ok(None);
    }
    let Some(mobility) = &guest.mobility else {
        return Blocked::err(
            "the agent that describes it is too old",
            "upgrade drover-agent on the other nodes",
        );
    };
    if mobility.ha {
        plan.notes
            .push(format!("{} is left to Proxmox's HA, and drover follows it", target_of(record)));
        return Ok(None);
    }
    if record.has_old_agent() {
        plan.notes.push(format!(
            "the agent on {node} is too old to stop {} if it comes back still running it",
            target_of(record)
        ));
    }
    if record.is_baking() {
        let hint =
            format!("end that with `drover cancel {}`, and run this again", target_of(record));
        return Blocked::err("it was baking an image", hint);
    }
    if record.goal == Goal::Released {
        return Blocked::err(
            "it is being released",
            format!("`drover node remove {node} --force` lets go of it"),
        );
    }

    let is_shared =
        |id: &str| cluster.nodes.iter().any(|node| node.storage(id).is_some_and(|it| it.shared));
    let is_cloud_init = |id: &String| {
        guest.disks.iter().any(|it| it.volume == *id && it.kind() == DiskKind::CloudInit)
    };
    let lost_volumes =
        guest.volumes.iter().filter(|id| !is_shared(storage_of(id)) && !is_cloud_init(id));
    let mover = Mover { record, guest, mobility };
    let mut lost_volumes = Vec::from_iter(lost_volumes.cloned());
    let replicas = if record.goal == Goal::Absent {
        Replicas::default()
    } else {
        Replicas::of(cluster, &mover, &lost_volumes)
    };
    lost_volumes.retain(|id| !replicas.volumes.contains(id));
    let mut casualty =
        Casualty { mover, lost_volumes, replicas, consent: Consent::default(), source: None };
    if record.goal != Goal::Absent {
        mover.check_unpinned().map_err(|it| Blocked { hint: forget.clone(), ..it })?;
        casualty
            .count_losses(input, cluster)
            .map_err(|it| if it.hint.is_empty() { Blocked { hint: forget, ..it } } else { it })?;
    }
    Ok(Some(casualty))
}

/// What the lost node last said of a volume. One that was moved since then is known by its slot.
fn last_known(id: &str, guest: &pb::Guest, known: &[pb::OwnedVolume]) -> pb::OwnedVolume {
    let key = guest.disks.iter().find(|disk| disk.volume == id).map(|disk| &disk.key);
    let moved = known.iter().find(|it| Some(&it.key) == key && !guest.volumes.contains(&it.volume));
    let found = known.iter().find(|it| it.volume == id).or(moved);
    pb::OwnedVolume { volume: id.to_owned(), ..found.cloned().unwrap_or_default() }
}

impl<'a> Casualty<'a> {
    /// Works out what goes with the node, and whether the VM has to be rebuilt for that.
    fn count_losses(&mut self, input: &MoveInput, cluster: &Cluster) -> Result<(), Blocked> {
        let Mover { record, guest, .. } = self.mover;
        let observed =
            ObservedGuest { record, guest: Some(guest), inventory: None, template: None };
        let known =
            observed.volumes().map_err(|it| Blocked::new(it.message, ""))?.unwrap_or_default();
        let lost = self.lost_volumes.iter().filter(|id| !id.contains(":iso/"));
        let mut lost = Vec::from_iter(lost.map(|id| last_known(id, guest, &known.volumes)));
        // The lost node's last word may be stale, so a kept disk counts as lost unless it is seen to be safe.
        let is_safe = |name: &String| {
            let survives =
                |id: &String| guest.volumes.contains(id) && !self.lost_volumes.contains(id);
            known.volumes.iter().any(|it| it.name == *name && survives(&it.volume))
        };
        let may_lose_kept = lost.iter().any(|it| it.role() == Role::Kept)
            || (!lost.is_empty() && !observed.protection().keep.iter().all(is_safe));
        let needs_disks =
            |it: &pb::OwnedVolume| it.role() != Role::Added && it.attachment() == Attachment::Drive;
        let boot_is_lost = guest
            .disks
            .iter()
            .any(|it| it.key == guest.boot_disk && self.lost_volumes.contains(&it.volume));
        let rebuilds = boot_is_lost
            // The next apply gives a VM that runs from its replica the data disks that were left out of that.
|| (self.replicas.volumes.is_empty() && lost.iter().any(needs_disks))
            || record.is_mid_swap()
            || (record.errand.kind() == OpKind::Replace
                && !record.has_succeeded()
                && record.errand.recovering().is_some())
            || !record.was_completed();

        if (rebuilds || !lost.is_empty()) && self.mover.is_protected() {
            return Blocked::err("it would lose a disk, and has `protect: true`", "");
        }
        let zfs = cluster.storages().into_iter().filter(|(_, it)| it.r#type == "zfspool");
        let mut replicas =
            zfs.flat_map(|(node, it)| it.volumes.iter().map(move |volume| (node, &volume.id)));
        if let Some((Some(node), id)) = replicas
            .find(|(_, id)| self.lost_volumes.contains(id) && owner_of(id) == Some(guest.vmid))
        {
            let (vmid, from, to) = (guest.vmid, &guest.node, node.name());
            let hint = format!(
                "to run it from that, `mv /etc/pve/nodes/{from}/qemu-server/{vmid}.conf /etc/pve/nodes/{to}/qemu-server/`; to do without, `{}`",
                free_command(to, id)
            );
            return Blocked::err(
                format!("{to} has a {id}, which may be a replica of its disk"),
                hint,
            );
        }
        self.consent.require_if(!rebuilds && !lost.is_empty(), Allow::Delete);
        self.consent.require_if(may_lose_kept, Allow::DeleteData);
        if rebuilds {
            if guest.protected {
                let hint = format!(
                    "take the line `protection: 1` out of /etc/pve/nodes/{}/qemu-server/{}.conf",
                    guest.node, guest.vmid
                );
                return Blocked::err("it has Proxmox's protection flag, and needs new disks", hint);
            }
            self.source = Some(RecordedSource::of(record, input.records).map_err(|_| {
                Blocked::new("it was adopted, and has no source to be rebuilt from", "")
            })?);
            let surviving =
                known.volumes.iter().filter(|it| !self.lost_volumes.contains(&it.volume));
            let surviving = surviving.filter(|it| guest.volumes.contains(&it.volume));
            lost.extend(
                surviving
                    .filter(|it| {
                        it.goes_in_a_replace() || it.attachment() == Attachment::SavedMemory
                    })
                    .cloned(),
            );
            self.consent.needs.insert(Allow::Replace);
            self.consent.require_if(guest.snapshots > 0, Allow::DeleteSnapshots);
            self.consent.erases.snapshots = known.snapshots;
        }
        self.consent.erases.volumes = lost;
        Ok(())
    }

    fn destination(&self, node: &str) -> pb::Destination {
        let (from, lost_volumes) = (self.mover.guest.node.clone(), self.lost_volumes.clone());
        pb::Destination {
            from,
            node: node.to_owned(),
            lost: true,
            lost_volumes,
            replicated_volumes: self.replicas.volumes.clone(),
            ..Default::default()
        }
    }

    fn route(&'a self, resources: &Resources<'a>, node: &'a Node<'a>) -> Result<Route, Blocked> {
        let (Resources { capacity, .. }, Mover { record, guest, .. }) = (resources, self.mover);
        working_node(capacity.cluster, node.name())?;
        let replica = self.replicas.offer(node.name(), self.source.is_some());
        if replica.is_none() && !self.replicas.volumes.is_empty() {
            let holders = list(self.replicas.holders.iter().map(|(name, _)| name));
            return Blocked::err(format!("its latest replica is on {holders}"), "make room there");
        }
        self.mover.check_host(node)?;
        let staying = guest
            .volumes
            .iter()
            .filter(|id| !self.lost_volumes.contains(id))
            .map(|id| storage_of(id));
        let data_disks =
            settings_of(&record.recipe).data_disks.iter().filter(|_| self.source.is_some());
        let mut storages = staying.chain(data_disks.map(|disk| disk.storage.as_str()));
        if let Some(id) =
            storages.find(|id| !node.storage(id).is_some_and(|it| it.trouble.is_empty()))
        {
            return Blocked::err(
                format!("{} cannot use storage `{id}`", node.name()),
                format!("see `pvesm status` on {}", node.name()),
            );
        }
        let (mut needs, mut how) = (self.mover.needs_on(capacity, node), Vec::new());
        if let Some(source) = &self.source {
            source
                .fit(capacity.cluster, node, record, guest)
                .map_err(|it| Blocked::new(it.message, it.hint))?;
            let remade = guest.disks.iter().filter(|disk| {
                self.consent.erases.volumes.iter().any(|it| it.volume == disk.volume)
            });
            needs.extend(
                remade.filter_map(|disk| capacity.space(node.index, &disk.storage, disk.bytes)),
            );
            how.push("rebuilt from its source, under the same VMID, address and MAC".to_owned());
        } else if replica.is_none() {
            how.push(format!(
                "keeps its {} on shared storage",
                count(
                    guest
                        .disks
                        .iter()
                        .filter(|it| it.kind() == DiskKind::Data
                            && !self.lost_volumes.contains(&it.volume))
                        .count(),
                    "disk"
                )
            ));
        }
        how.extend(replica.into_iter().chain(self.mover.snippet_note(node)));
        Ok(Route { to: self.destination(node.name()), needs, how })
    }

    fn add(
        &'a self,
        input: &MoveInput,
        lost: &NodeId,
        route: Route,
        resources: &mut Resources<'a>,
        plan: &mut MovePlan,
    ) -> Result<(), Blocked> {
        let Mover { record, guest, .. } = self.mover;
        let Some(mut version) = record.vm().map(|role| record.version(role)) else { return Ok(()) };
        let runs = record.held_running.unwrap_or(record.recipe.start)
            && record.state() != pb::report::State::Stopped;
        let mut operation = pb::Errand {
            kind: OpKind::Move.into(),
            power: if runs { Power::On } else { Power::Keep }.into(),
            destination: Some(route.to.clone()),
            ..Default::default()
        };
        if let Some(source) = &self.source {
            let (node, mut copies) =
                (working_node(resources.capacity.cluster, &route.to.node)?, Plan::default());
            let scratch =
                source.scratch_vm(node, (record, guest), &mut version, resources, &mut copies);
            let (scratch, _) = scratch.map_err(|it| Blocked::new(it.message, it.hint))?;
            (operation.kind, operation.may_restart, operation.donor_uid) =
                (OpKind::Replace.into(), true, scratch.uid.to_string());
            version.recipe.node.clone_from(&route.to.node);
            plan.actions.extend(copies.actions);
            plan.guests.extend(copies.guests.into_iter().chain([scratch]));
        }
        let kind = if self.source.is_some() { Kind::Replace } else { Kind::Move };
        let mut action = plan.action(kind, &resources.capacity, &self.mover, &route);
        self.consent.announce(&mut action);
        let (queued, home) = (
            Some(self.consent.queue(version, operation, Rollout::ALL)),
            home_after_leaving(input, record, lost),
        );
        plan.add(action, GuestRecord { queued, home, ..record.clone() });
        Ok(())
    }

    /// Its deletion has been agreed to, and needs only a node to run on.
    fn go_on_deleting(&self, cluster: &'a Cluster<'a>, lost: &'a str, plan: &mut MovePlan) {
        let record = self.mover.record;
        let Some(node) =
            cluster.nodes.iter().find(|node| working_node(cluster, node.name()).is_ok())
        else {
            return;
        };
        let errand = pb::Errand {
            kind: OpKind::Move.into(),
            destination: Some(self.destination(node.name())),
            ..Default::default()
        };
        let mut next = GuestRecord { driver: node.id.name.clone(), errand, ..record.clone() };
        let consent = record.consent.clone().unwrap_or_default();
        let why = format!("its deletion goes on without {lost}");
        let mut action = action(Kind::Delete, record, why);
        Consent { erases: consent.clone(), needs: [Allow::Delete].into() }.announce(&mut action);
        next.revise_with(Goal::Absent, consent);
        plan.add(action, next);
    }
}
