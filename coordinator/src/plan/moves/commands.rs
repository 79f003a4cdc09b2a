//! `move`, `node drain` and `node uncordon --return`.

use std::collections::{BTreeSet, HashSet};

use drover_proto::pb::{Failure, Reason};
use drover_proto::{NodeId, NodeName};

use super::mover::{Blocked, Mover, working_node};
use super::output::{MoveInput, MovePlan};
use super::relocate::{Candidate, relocate};
use super::route::{Route, StorageChange};
use crate::plan::cluster::{Cluster, Node, describe_guest};
use crate::plan::erasure::owner_of;
use crate::plan::model::{is_missing_or_gone, list, typo_or};
use crate::plan::placement::{Capacity, no_room};
use crate::store::GuestRecord;

/// The nodes that take VMs, but for `except`.
pub fn open_nodes<'a>(
    cluster: &'a Cluster<'a>,
    except: &'a str,
) -> impl Iterator<Item = &'a Node<'a>> {
    cluster.nodes.iter().filter(move |node| !node.cordoned && node.name() != except)
}

/// A cluster's VMs in the order that plans list them.
pub fn vms_of<'a>(
    cluster: &Cluster<'a>,
    wanted: impl Fn(&'a GuestRecord) -> bool,
) -> Vec<&'a GuestRecord> {
    let mut vms = Vec::from_iter(
        cluster.records.iter().copied().filter(|it| it.vm().is_some() && wanted(it)),
    );
    vms.sort_by_key(|record| record.vm().map(|vm| (&vm.fleet, &vm.group, vm.index)));
    vms
}

/// Where a VM that leaves `node` returns to. One that is only passing through keeps the node it first left.
pub fn home_after_leaving(
    input: &MoveInput,
    record: &GuestRecord,
    node: &NodeId,
) -> Option<NodeName> {
    let is_away =
        |home: &NodeName| input.records.node_of(record, home).is_some_and(|it| it.cordoned);
    record.home.clone().filter(is_away).or_else(|| Some(node.name.clone()))
}

/// Names the guests on a node that are not drover's to move.
pub fn note_other_guests(cluster: &Cluster, node: &str, plan: &mut MovePlan) {
    let here = cluster.guests.values().filter(|guest| guest.node == node && !guest.template);
    let others = here
        .filter(|guest| !cluster.records_at(guest.vmid).any(|it| cluster.guest_of(it).is_some()));
    plan.notes.extend(others.map(|guest| {
        format!(
            "{} is not drover's, and stays{}",
            describe_guest(guest),
            if guest.running { "; it is running" } else { "" }
        )
    }));
}

/// Plans the move of each VM to one of `nodes`, and adds it with the home that `home` gives.
fn add_moves<'a, N: Iterator<Item = &'a Node<'a>>>(
    (input, capacity, plan): (&MoveInput, &Capacity<'a>, &mut MovePlan),
    vms: Vec<&'a GuestRecord>,
    cannot: &str,
    ways: impl Fn(&Mover<'a>) -> (N, StorageChange),
    home: impl Fn(&GuestRecord) -> Option<NodeName>,
) {
    let candidate = |record| {
        let mover =
            Mover::at_rest(capacity.cluster, record).map_err(|it| it.refusal(record, cannot))?;
        let (nodes, change) = ways(&mover);
        Candidate::new(mover, nodes, cannot, |node| Route::plan(capacity, &mover, node, &change))
    };
    let candidates =
        vms.into_iter().filter_map(|it| candidate(it).map_err(|why| plan.refusals.push(why)).ok());
    let (routes, refusals) = relocate(capacity, candidates.collect(), input.relax, cannot);
    plan.refusals.extend(refusals);
    for (mover, route) in routes {
        plan.add_move(input, capacity, &mover, route, home(mover.record));
    }
}

/// Moves drover's VMs off a node.
pub fn drain(input: &MoveInput, node: &NodeId) -> MovePlan {
    let (cluster, name) =
        (&Cluster::new(&node.cluster, input.records, input.inventories), node.name.as_str());
    let (capacity, mut plan) =
        (Capacity::new(cluster, input.policy, &HashSet::new()), MovePlan::default());
    let is_coming = |record: &GuestRecord| record.pending_move().is_some_and(|to| to.node == name);
    let mut vms = vms_of(cluster, |it| {
        (cluster.host_of(it) == name || is_coming(it)) && !is_missing_or_gone(it)
    });
    let going = vms.extract_if(.., |it| {
        (it.pending_move().is_some() && !is_coming(it)) || (it.is_leaving() && it.is_underway())
    });
    going.for_each(|record| plan.follow(record));
    let ways = |_: &Mover| (open_nodes(cluster, name), StorageChange::default());
    let home = |record: &GuestRecord| home_after_leaving(input, record, node);
    add_moves((input, &capacity, &mut plan), vms, &format!("cannot leave {name}"), ways, home);
    note_other_guests(cluster, name, &mut plan);
    plan.forecast(&capacity);
    plan
}

/// Moves back the VMs that left a node in a drain, or while it was lost.
pub fn bring_back(input: &MoveInput, node: &NodeId) -> Result<MovePlan, Failure> {
    let (cluster, name) =
        (&Cluster::new(&node.cluster, input.records, input.inventories), node.name.as_str());
    let target = target_node(cluster, name)?;
    let (capacity, mut plan) =
        (Capacity::new(cluster, input.policy, &HashSet::new()), MovePlan::default());
    let is_away = |it: &GuestRecord| cluster.host_of(it) != name || it.pending_move().is_some();
    let mut vms = vms_of(cluster, |it| {
        it.home.as_deref() == Some(name)
            && is_away(it)
            && !it.is_leaving()
            && !is_missing_or_gone(it)
    });
    vms.extract_if(.., |it| it.pending_move().is_some_and(|to| to.node == name))
        .for_each(|it| plan.follow(it));
    let ways = |_: &Mover| (std::iter::once(target), StorageChange::default());
    add_moves(
        (input, &capacity, &mut plan),
        vms,
        &format!("cannot return to {name}"),
        ways,
        |it| it.home.clone(),
    );
    plan.forecast(&capacity);
    Ok(plan)
}

/// Moves VMs to a node, their disks to a storage, or both. With neither, each goes to the best other node.
pub fn move_vms(
    input: &MoveInput,
    vms: &[&GuestRecord],
    node: Option<&str>,
    storage: Option<&str>,
) -> Result<MovePlan, Failure> {
    let mut plan = MovePlan::default();
    let uids = BTreeSet::from_iter(vms.iter().map(|vm| &vm.uid));
    for name in BTreeSet::from_iter(vms.iter().map(|vm| &vm.cluster)) {
        let cluster = &Cluster::new(name, input.records, input.inventories);
        let target = node.map(|name| named_node(cluster, name)).transpose()?;
        storage.map(|id| check_storage(cluster, id)).transpose()?;
        let mut capacity = Capacity::new(cluster, input.policy, &HashSet::new());
        let change = |mover: &Mover| {
            let own = mover.guest.disks.iter().filter(|it| {
                storage.is_some() && owner_of(&it.volume).is_none_or(|it| it == mover.guest.vmid)
            });
            StorageChange {
                storage: storage.unwrap_or_default().to_owned(),
                keys: own.map(|it| it.key.clone()).collect(),
            }
        };
        let mut vms = vms_of(cluster, |it| uids.contains(&it.uid));
        let stays = |it: &mut &GuestRecord| {
            node.map_or(storage.is_some(), |node| cluster.host_of(it) == node)
        };
        for record in
            vms.extract_if(.., stays).filter(|it| storage.is_some() || it.pending_move().is_some())
        {
            let cannot = format!("cannot move to {}", storage.or(node).unwrap_or_default());
            match on_its_node(&mut capacity, record, change) {
                Ok(Some((mover, route))) => {
                    plan.add_move(input, &capacity, &mover, route, record.home.clone())
                }
                Ok(None) => {}
                Err(blocked) => plan.refusals.push(blocked.refusal(record, &cannot)),
            }
        }
        if let Some(cordoned) = target.filter(|it| it.cordoned && !vms.is_empty()).map(Node::name) {
            let hint = format!("run `drover node uncordon {cordoned}` first");
            return Err(Failure::new(
                Reason::Unschedulable,
                format!("{cordoned} is cordoned"),
                hint,
            ));
        }
        let ways = |mover: &Mover<'_>| {
            let from = cluster.node(&mover.guest.node).map_or("", Node::name);
            (
                open_nodes(cluster, from).filter(|it| node.is_none_or(|node| it.name() == node)),
                change(mover),
            )
        };
        let cannot = node.map_or("cannot move".to_owned(), |node| format!("cannot move to {node}"));
        add_moves((input, &capacity, &mut plan), vms, &cannot, ways, |_| None);
        plan.forecast(&capacity);
    }
    Ok(plan)
}

/// A move of disks alone. `None` if they are there already.
fn on_its_node<'a>(
    capacity: &mut Capacity<'a>,
    record: &'a GuestRecord,
    change: impl Fn(&Mover) -> StorageChange,
) -> Result<Option<(Mover<'a>, Route)>, Blocked> {
    let mover = Mover::at_rest(capacity.cluster, record)?;
    let node = working_node(capacity.cluster, &mover.guest.node)?;
    let route = Route::plan(capacity, &mover, node, &change(&mover))?;
    capacity.reserve(route.needs.clone()).map_err(|need| {
        Blocked::new(
            no_room(capacity, need, "it", node.name()).message,
            "make room there, or choose another storage",
        )
    })?;
    Ok((!route.to.disks_before.is_empty()).then_some((mover, route)))
}

fn named_node<'a>(cluster: &'a Cluster<'a>, name: &str) -> Result<&'a Node<'a>, Failure> {
    if !cluster.node_names().any(|known| known == name) {
        let message = format!(
            "no node `{}` in cluster {}; it has {}",
            name.escape_debug(),
            cluster.name,
            list(cluster.node_names())
        );
        return Err(Failure::new(
            Reason::InvalidConfiguration,
            message,
            typo_or(name, cluster.node_names(), "name one of those"),
        ));
    }
    target_node(cluster, name)
}

/// Refuses the whole command if its one target cannot take VMs.
fn target_node<'a>(cluster: &'a Cluster<'a>, name: &str) -> Result<&'a Node<'a>, Failure> {
    working_node(cluster, name)
        .map_err(|it| Failure::new(Reason::Unschedulable, it.why, "see `drover nodes`"))
}

fn check_storage(cluster: &Cluster, id: &str) -> Result<(), Failure> {
    let known = cluster.storages().into_iter().filter(|(_, it)| it.holds("images"));
    let known = BTreeSet::from_iter(known.map(|(_, it)| it.id.as_str()));
    if known.contains(id) {
        return Ok(());
    }
    let message = format!(
        "no storage `{}` for disks in cluster {}; it has {}",
        id.escape_debug(),
        cluster.name,
        list(&known)
    );
    Err(Failure::new(
        Reason::InvalidConfiguration,
        message,
        typo_or(id, known, "name one of those"),
    ))
}
