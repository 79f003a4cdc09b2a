//! What a plan can say of the VMs after its apply.
//!
//! Every name is known, so `for_each` works on a first apply. Of a VM that exists, only what the work may
//! change is unknown, so that what depends on its address is not replaced because another VM is added.

use drover_proto::pb::action::Kind;
use drover_proto::pb::{self, Phase};

use crate::plugin::Value;
use crate::vms::{self, Vm, Vms};

/// Values come from `prior`, which is the same when Terraform plans again during the apply.
pub fn vms(fleet: &str, prior: &Vms, present: &[pb::VmStatus], actions: &[pb::Action]) -> Vms {
    let unknown = |name: &str| Vm {
        fleet: fleet.to_owned(),
        name: name.to_owned(),
        group: Value::unknown(),
        index: Value::unknown(),
        cluster: Value::unknown(),
        node: Value::unknown(),
        vmid: Value::unknown(),
        ips: Value::unknown(),
        phase: Value::unknown(),
    };
    // The group is known too, so that `for_each` can pick by it.
    let new = |name: &String, group: &String| {
        (name.clone(), Vm { group: group.clone().into(), ..unknown(name) })
    };
    let mut vms = Vms::from_iter(vms::lasting(present).map(|vm| match prior.get(&vm.name) {
        Some(held) if is_at_rest(held) => (vm.name.clone(), held.clone()),
        Some(held) => (vm.name.clone(), once_finished(held)),
        None => new(&vm.name, &vm.group),
    }));
    for action in actions.iter().filter(|it| it.kind() == Kind::Delete) {
        vms.remove(&action.name);
    }
    for action in actions.iter().filter(|it| is_of_a_vm(it)) {
        match (action.kind(), vms.get_mut(&action.name)) {
            (Kind::Delete, _) => {}
            (Kind::Create | Kind::Adopt, _) | (_, None) => {
                vms.extend([new(&action.name, &action.group)])
            }
            (_, Some(vm)) => change(vm, action),
        }
    }
    vms
}

/// False while work on it is under way, which the next apply is to wait for.
pub fn is_at_rest(vm: &Vm) -> bool {
    let at_work = [Phase::Pending, Phase::Provisioning, Phase::Updating];
    !vm.phase.known().is_some_and(|phase| at_work.iter().any(|it| it.name() == phase))
}

/// Not of a template, a bake, or a group as such.
fn is_of_a_vm(action: &pb::Action) -> bool {
    action.vmid != 0 && !matches!(action.kind(), Kind::Import | Kind::Replicate | Kind::Bake)
}

/// It may be moving, or waiting for DHCP. One that is not yet made may still lose its VMID to a stranger.
fn once_finished(vm: &Vm) -> Vm {
    let is_made = vm.phase == Phase::Updating.name().to_owned().into();
    let has_address = vm.ips.known().is_some_and(|ips| !ips.is_empty());
    Vm {
        node: Value::unknown(),
        vmid: if is_made { vm.vmid.clone() } else { Value::unknown() },
        ips: if has_address { vm.ips.clone() } else { Value::unknown() },
        phase: Value::unknown(),
        ..vm.clone()
    }
}

fn change(vm: &mut Vm, action: &pb::Action) {
    vm.phase = Value::unknown();
    if vm.group != action.group.clone().into() {
        (vm.group, vm.index) = (action.group.clone().into(), Value::unknown());
    }
    if vm.node != action.node.clone().into() {
        vm.node = Value::unknown();
    }
    if vm.vmid != action.vmid.into() {
        vm.vmid = Value::unknown();
    }
    let has_these_addresses = !action.ips.is_empty() && vm.ips.known() == Some(&action.ips);
    if !has_these_addresses && may_change_addresses(action) {
        vm.ips = Value::unknown();
    }
}

/// By a boot, or by a change of its NICs.
fn may_change_addresses(action: &pb::Action) -> bool {
    let stays_up =
        action.needs.is_empty() && matches!(action.kind(), Kind::Amend | Kind::Change | Kind::Move);
    let concerns_them = |field: &str| {
        ["net", "ip", "mac", "start", "status"].iter().any(|it| field.starts_with(it))
    };
    !stays_up || action.changes.iter().any(|change| concerns_them(&change.field))
}

/// Where the VMs differ so from the plan that what depends on them must not be applied.
pub fn misses(planned: &Vms, actual: &[pb::VmStatus]) -> Vec<String> {
    let actual = vms::by_name(actual);
    let miss = |(name, vm): (&String, &Vm)| {
        let Some(actual) = actual.get(name) else {
            return Some(format!("{name}: another command has removed it"));
        };
        let (then, now) = (vm.ips.known()?, actual.ips.known()?);
        let is_other =
            !then.is_empty() && !now.is_empty() && !then.iter().any(|ip| now.contains(ip));
        is_other.then(|| format!("{name}: its address has changed to {}", now.join(", ")))
    };
    planned.iter().filter_map(miss).collect()
}

/// The planned VMs with their unknown values filled in. A known one stays, as Terraform demands, until the next refresh.
pub fn fulfilled(planned: Vms, mut actual: Vms) -> Vms {
    let fill = |(name, vm): (String, Vm)| {
        let actual = actual.remove(&name).unwrap_or_default();
        let vm = Vm {
            group: vm.group.or(actual.group),
            index: vm.index.or(actual.index),
            cluster: vm.cluster.or(actual.cluster),
            node: vm.node.or(actual.node),
            vmid: vm.vmid.or(actual.vmid),
            ips: vm.ips.or(actual.ips),
            phase: vm.phase.or(actual.phase),
            ..vm
        };
        (name, vm)
    };
    planned.into_iter().map(fill).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const ADDRESS: &str = "192.0.2.50";

    fn status(name: &str, phase: Phase) -> pb::VmStatus {
        let (fleet, group, name, node) = ("lab".into(), "web".into(), name.into(), "pve1".into());
        let ips = vec![ADDRESS.into()];
        pb::VmStatus {
            fleet,
            group,
            name,
            node,
            vmid: 700,
            ips,
            phase: phase.into(),
            ..Default::default()
        }
    }

    fn action(kind: Kind, name: &str, ips: &[&str], field: &str) -> pb::Action {
        let pb::VmStatus { group, name, node, vmid, .. } = status(name, Phase::Ready);
        let changes = vec![pb::FieldChange { field: field.into(), ..Default::default() }];
        let ips = ips.iter().map(|it| (*it).to_owned()).collect();
        pb::Action {
            kind: kind.into(),
            name,
            group,
            node,
            vmid,
            ips,
            changes,
            ..Default::default()
        }
    }

    fn forecast(present: &[pb::VmStatus], actions: &[pb::Action]) -> Vms {
        vms("lab", &vms::by_name(present), present, actions)
    }

    #[test]
    fn adding_and_deleting_vms_leaves_the_others_known() {
        let present = [
            status("web-1", Phase::Ready),
            status("web-2", Phase::Ready),
            status("web-9", Phase::Deleting),
        ];
        let actions = [
            action(Kind::Create, "web-3", &[], ""),
            action(Kind::Delete, "web-2", &[], ""),
            action(Kind::Import, "base", &[], ""),
        ];
        let vms = forecast(&present, &actions);
        assert_eq!(Vec::from_iter(vms.keys()), ["web-1", "web-3"]);
        assert_eq!(vms["web-1"], Vm::from(&present[0]));
        assert!(vms["web-3"].ips.is_unknown() && vms["web-3"].group.known().is_some());
    }

    #[test]
    fn an_address_is_unknown_only_if_it_may_change() {
        for (kind, planned, field, is_unknown) in [
            (Kind::Replace, &[ADDRESS][..], "image", false),
            (Kind::Restart, &["192.0.2.51"], "ip", true),
            (Kind::Restart, &[], "cores", true),
            (Kind::Change, &[], "tags", false),
            (Kind::Change, &[], "networks", true),
            (Kind::Change, &[], "status", true),
        ] {
            let vms = forecast(
                &[status("web-1", Phase::Ready)],
                &[action(kind, "web-1", planned, field)],
            );
            assert_eq!(vms["web-1"].ips.is_unknown(), is_unknown, "{kind:?} {field}");
            assert_eq!(vms["web-1"].vmid, 700.into());
        }
    }

    #[test]
    fn a_missing_vm_or_a_new_address_is_a_miss_and_a_further_address_is_not() {
        let planned = forecast(&[status("web-1", Phase::Ready)], &[]);
        let with = |ips: &[&str]| {
            let ips = ips.iter().map(|it| (*it).to_owned()).collect();
            misses(&planned, &[pb::VmStatus { ips, ..status("web-1", Phase::Ready) }])
        };
        assert_eq!(with(&[ADDRESS, "2001:db8::1"]), [""; 0]);
        assert_eq!(with(&["192.0.2.9"]), ["web-1: its address has changed to 192.0.2.9"]);
        assert_eq!(misses(&planned, &[]), ["web-1: another command has removed it"]);
    }

    #[test]
    fn a_result_has_the_plan_s_names_and_known_values_and_nothing_unknown() {
        let planned =
            forecast(&[status("web-1", Phase::Ready)], &[action(Kind::Create, "web-2", &[], "")]);
        let moved = pb::VmStatus { node: "pve2".into(), ..status("web-1", Phase::Ready) };
        let result =
            fulfilled(planned.clone(), vms::by_name(&[moved, status("web-7", Phase::Ready)]));
        assert!(result.keys().eq(planned.keys()));
        assert_eq!((&result["web-1"], &result["web-2"].ips), (&planned["web-1"], &Value::Null));
    }
}
