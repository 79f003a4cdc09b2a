//! Takes a VM that drover did not make under management. Only the marker is added to it.

use std::net::IpAddr;

use drover_proto::pb::action::Kind;
use drover_proto::{ClusterName, Vmid, pb};

use super::addresses::Addresses;
use super::asked::{self, Asked};
use super::model::{action, succeed};
use super::problems::Problems;
use super::recipe::{self, Parts};
use super::view::{Cluster, Node, describe_guest, is_marked_as, is_settled, setback, target_of};
use super::{Input, Plan, checks, site, version};
use crate::fleet::{At, Group, Vm};
use crate::store::{GuestRecord, Role};

pub struct Adoption<'a> {
    pub cluster: &'a ClusterName,
    pub group: &'a Group,
    pub vm: &'a Vm,
    pub vmid: Vmid,
    pub guest: &'a pb::Guest,
    pub node: &'a Node<'a>,
    pub asked: Asked,
    /// The record of a try that failed.
    pub previous: Option<&'a GuestRecord>,
}

/// Its adoption ended before the marker was set, so the VM is still a stranger.
pub fn has_failed(cluster: &Cluster, record: &GuestRecord) -> bool {
    let guest = cluster.guests.get(&record.vmid.get());
    record.errand.kind() == pb::errand::Kind::Adopt
        && setback(record).is_some()
        && !is_settled(record)
        && !guest.is_some_and(|guest| is_marked_as(record, guest))
}

/// The VM at `vmid`, if it can be adopted.
pub fn candidate<'a>(
    cluster: &'a Cluster<'a>,
    vm: &Vm,
    vmid: &At<Vmid>,
    previous: Option<&GuestRecord>,
) -> Result<(&'a pb::Guest, &'a Node<'a>), pb::Problem> {
    let refuse = |why: String, hint: &str| {
        vmid.place.problem(format!("{} cannot be adopted: {why}", vm.name.value)).hint(hint)
    };
    let Some(home) = cluster.node_of(vmid.get()) else {
        let why = format!("cluster {} has no VM {}", cluster.name, vmid.value);
        return Err(refuse(why, "correct `vmid`; to have a VM made, leave `adopted` out"));
    };
    let (Some(guest), Some(node)) = (cluster.guests.get(&vmid.get()), cluster.node(home)) else {
        let why = format!("guest {} is on {home}, which has no connected agent", vmid.value);
        return Err(refuse(why, "start or join drover-agent there"));
    };
    let it = describe_guest(guest);
    let first = cluster.records.partition_point(|record| record.vmid < vmid.value);
    let holder = (cluster.records.iter().skip(first))
        .take_while(|record| record.vmid == vmid.value)
        .find(|record| previous.is_none_or(|previous| previous.uid != record.uid));
    if guest.container || guest.template {
        Err(refuse(format!("{it} is not a plain VM"), "correct `vmid`"))
    } else if let Some(record) = holder {
        let target = target_of(record);
        let hint = format!("to manage it under another name, first run `drover release {target}`");
        Err(refuse(format!("{it} is on record as {target}"), &hint).because(pb::Reason::VmidTaken))
    } else if let Some(mark) = &guest.mark {
        let why = format!("{it} is marked as {}/{}", mark.fleet, mark.name);
        let hint = "`drover recover` with that fleet's file takes it up again; or remove drover's line from the VM's notes";
        Err(refuse(why, hint).because(pb::Reason::VmidTaken))
    } else if !guest.lock.is_empty() {
        let why = format!("{it} is locked ({})", guest.lock);
        Err(refuse(why, "apply again when that work has ended").because(pb::Reason::Locked))
    } else if let Some(pin) = vm.node.as_ref().filter(|pin| pin.as_str() != home) {
        Err(refuse(format!("{it} is not on {}", pin.value), "correct `node`, or leave it out"))
    } else if cluster.is_cut_off(node) {
        Err(checks::no_quorum(home))
    } else {
        Ok((guest, node))
    }
}

pub fn plan(
    input: &Input,
    adoption: &Adoption,
    addresses: &Addresses,
    ips: &[IpAddr],
    plan: &mut Plan,
    problems: &mut Problems,
) {
    let Adoption { cluster, group, vm, vmid, guest, node, previous, .. } = *adoption;
    let spec = &*vm.spec;
    let storages = guest.disks.iter().map(|disk| disk.storage.as_str());
    // Only what drover has to choose is checked; the rest describes a VM that works as it is.
    let mut fit = site::fit(spec, node, Some(guest), storages, |key| key == "cloud_init");
    let data_storages =
        version::data_storages(spec, node, version::boot_storage(Some(guest)), |_| None);
    let data_storages = data_storages.map_err(|it| fit.obstacles.push(it)).unwrap_or_default();
    for obstacle in &fit.obstacles {
        let problem = || obstacle.problem(&[node.name()]);
        problems.errors.of_vm(&group.name, &vm.name, obstacle.cause, problem);
    }

    let documents = recipe::documents(input, addresses, (group, vm), vmid, ips, problems);
    let snippets = documents.zip(fit.snippet_storage);
    let parts = Parts { data_storages, snippets, ips, from_image: false, guest_agent: false };
    let settings = recipe::settings(vm, parts, |secret| input.seal(secret, &mut plan.secrets));
    let mut asked = adoption.asked.clone();
    // Nothing says which edition of the template it came from.
    asked.remove(asked::TEMPLATE_CONTENT);
    let timeout_seconds = recipe::seconds(spec.ready_timeout);
    let mut record = GuestRecord {
        uid: input.mint().uid(cluster, vmid, &format!("{}/{}", *input.fleet.name, *vm.name)),
        cluster: cluster.clone(),
        vmid,
        vmids: None,
        name: vm.name.value.clone(),
        role: Role::Vm(recipe::role(&input.fleet.name, group, vm, asked)),
        revision: 1,
        goal: pb::Goal::Present,
        recipe: pb::Recipe {
            adopted: true,
            node: node.name().to_owned(),
            settings: Some(settings),
            start: spec.start,
            ready: Some(pb::Readiness { timeout_seconds, ..Default::default() }),
            stop_timeout_seconds: recipe::seconds(spec.stop_timeout),
            ..Default::default()
        },
        driver: node.id.name.clone(),
        promise: version::held_by(guest),
        placement: format!("It was on {} when it was adopted.", node.name()),
        source: "Adopted; drover did not make it.".to_owned(),
        report: None,
        verdict: None,
        collisions: 0,
        errand: pb::Errand {
            kind: pb::errand::Kind::Adopt.into(),
            digest: guest.digest.clone(),
            ..Default::default()
        },
        queued: None,
        previous: None,
        held_running: None,
        stints: Vec::new(),
        consent: Some(pb::Consent::default()),
        applied_protection: None,
    };
    if let Some(previous) = previous {
        succeed(&mut record, previous);
    }
    let why =
        format!("{} gets drover's marker, and is otherwise left as it is", describe_guest(guest));
    plan.add(action(Kind::Adopt, &record, why), record);
}
