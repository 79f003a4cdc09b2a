//! `move`, `rebalance`, and `node drain`, `uncordon --return` and `lost`.

use std::collections::BTreeMap;

use drover_proto::Allow;
use drover_proto::pb::apply_reply::Outcome;
use drover_proto::pb::move_request::Command;
use drover_proto::pb::{MoveReply, MoveRequest};

use super::{command, consent, history};
use crate::plan::moves::{self, MoveInput, MovePlan};
use crate::server::agents;
use crate::server::auth::Caller;
use crate::server::hooks::gate;
use crate::server::prelude::*;
use crate::server::target::{Target, one_node};

/// A command's plan, and what it does to the records of nodes.
struct Decision {
    /// In the history and the VMs' events.
    name: &'static str,
    plan: Result<MovePlan, Failure>,
    nodes: Vec<NodeRecord>,
}

pub async fn run(
    coordinator: &Coordinator,
    caller: &Caller,
    request: MoveRequest,
) -> Result<MoveReply> {
    let command =
        request.command.as_ref().ok_or_else(|| Status::invalid_argument("say what to move"))?;
    let inventories = &agents::inventories(coordinator).await;
    coordinator.write(|state| {
        let input = MoveInput {
            records: &state.records,
            inventories,
            policy: &coordinator.settings.placement,
            relax: request.relax,
            allow: Allow::granted(&request.allow),
            nonce: random().map_err(internal)?,
        };
        let Decision { name, plan, nodes } = decide(state, &caller.scope, &input, command)?;
        let mut plan = match plan {
            Ok(plan) => plan,
            Err(refusal) => {
                return Ok(MoveReply {
                    outcome: Outcome::Refused.into(),
                    refusals: vec![refusal],
                    ..Default::default()
                });
            }
        };
        gate::announce(&state.records, &plan.guests, &mut plan.actions);
        // Another VM may have taken a name and VMID since the operator looked.
        let acted_on = plan.guests.iter().filter(|it| it.vm().is_some()).map(|it| it.uid.as_str());
        let digest = consent::digest(&String::from_iter(acted_on), &plan.actions);
        let outcome = match () {
            () if request.dry_run => Outcome::Applied,
            () if consent::is_stale(&request.digest, &digest) => Outcome::Stale,
            () if !consent::covers(&request.allow, &plan.actions) => Outcome::NeedsConsent,
            () => {
                tracing::info!("{}: {name}, {} actions", caller.name, plan.actions.len());
                let mut changes = changes(&state.records, &plan, name, &caller.name);
                changes.extend(nodes.into_iter().map(Change::PutNode));
                command::commit(state, changes, command::hooks(&request.allow))
                    .map(|()| Outcome::Applied)?
            }
        };
        let MovePlan { actions, refusals, notes, loads, vms, .. } = plan;
        Ok(MoveReply { outcome: outcome.into(), actions, refusals, digest, notes, loads, vms })
    })
}

fn decide(state: &State, scope: &Scope, input: &MoveInput, command: &Command) -> Result<Decision> {
    let records = input.records;
    Ok(match command {
        Command::Vms(pb::MoveVms { target, node, storage }) => {
            let path = target.as_ref().map(|it| it.path.as_str()).filter(|path| !path.is_empty());
            let path = path
                .ok_or_else(|| Status::invalid_argument("name a fleet, FLEET/GROUP or FLEET/VM"))?;
            let vms = Target::exact(records, scope, path)?.vms(records);
            let [node, storage] =
                [node, storage].map(|it| Some(it.as_str()).filter(|it| !it.is_empty()));
            Decision {
                name: "move",
                plan: moves::move_vms(input, &vms, node, storage),
                nodes: Vec::new(),
            }
        }
        Command::Rebalance(options) => Decision {
            name: "rebalance",
            plan: Ok(moves::rebalance(input, options.max_moves)),
            nodes: Vec::new(),
        },
        Command::Drain(name) => {
            let node = one_node(records, name)?;
            let plan = Ok(moves::drain(input, &node.id));
            Decision { name: "drain", plan, nodes: vec![NodeRecord { cordoned: true, ..node }] }
        }
        Command::BringBack(name) => {
            let node = one_node(records, name)?;
            let plan = moves::bring_back(input, &node.id);
            Decision {
                name: "return",
                plan,
                nodes: vec![NodeRecord { cordoned: false, lost: false, ..node }],
            }
        }
        Command::Lost(name) => {
            let node = NodeRecord { cordoned: true, lost: true, ..one_node(records, name)? };
            let plan = moves::recover_from(input, &node.id, state.is_connected(&node.id));
            let nodes = with_evictions(records, node, plan.iter().flat_map(|it| &it.guests));
            Decision { name: "lost", plan, nodes }
        }
    })
}

/// The lost node, and any other on which a migration of one of its VMs may have left a process.
fn with_evictions<'a>(
    records: &Records,
    lost: NodeRecord,
    recovered: impl Iterator<Item = &'a GuestRecord>,
) -> Vec<NodeRecord> {
    let (id, mut nodes) = (lost.id.clone(), BTreeMap::from([(lost.id.clone(), lost)]));
    for vm in recovered.filter(|it| it.vm().is_some()) {
        let ends = vm
            .errand
            .moving()
            .filter(|_| !vm.has_succeeded())
            .into_iter()
            .flat_map(|to| [&to.from, &to.node]);
        let ends = ends.filter_map(|name| vm.node_id(name)).chain([id.clone()]);
        for node in ends.filter_map(|id| records.nodes.get(&id)) {
            let node = nodes.entry(node.id.clone()).or_insert_with(|| node.clone());
            node.evictions.retain(|it| it.vmid != vm.vmid.get());
            node.evictions.push(pb::Eviction { vmid: vm.vmid.get(), lost_ms: now_ms() });
        }
    }
    nodes.into_values().collect()
}

fn changes(records: &Records, plan: &MovePlan, command: &str, operator: &str) -> Vec<Change> {
    let mut by_fleet: BTreeMap<FleetName, Vec<pb::Action>> = BTreeMap::new();
    for action in &plan.actions {
        action
            .fleet
            .parse()
            .into_iter()
            .for_each(|fleet| by_fleet.entry(fleet).or_default().push(action.clone()));
    }
    let whys = BTreeMap::from_iter(
        plan.actions.iter().map(|it| ((it.cluster.as_str(), it.vmid), &it.why)),
    );
    let mut changes = Vec::from_iter(plan.forgotten.iter().cloned().map(Change::DropGuest));
    for (fleet, actions) in &by_fleet {
        changes.push(history::entry(fleet, operator, command, actions));
        changes.push(Change::PutFleet(records.commanded(fleet, operator)));
    }
    for record in &plan.guests {
        let why =
            whys.get(&(record.cluster.as_str(), record.vmid.get())).map(|why| format!(": {why}"));
        changes.push(Change::log(
            &record.uid,
            format!("{command} by {operator}{}", why.unwrap_or_default()),
        ));
        changes.push(record.clone().into());
    }
    changes
}
