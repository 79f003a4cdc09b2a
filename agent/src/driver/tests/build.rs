//! From `Import` and `Clone` to `Pool` and `Ha`.

use drover_proto::pb::recipe::Origin;

use super::*;
use crate::queue::Weight;

const TEMPLATE: &str = "template: 1\nscsi0: s:base-900-disk-0,size=4G\n";

/// A clone of the user's template 900.
fn clone(origin: pb::FromTemplate) -> Case {
    let mut case = Case::new();
    case.guest.order.spec.origin =
        Some(Origin::FromTemplate(pb::FromTemplate { vmid: 900, ..origin }));
    case.node.configs.insert(900, config(TEMPLATE));
    case
}

#[test]
fn an_import_needs_its_image_and_a_storage_for_disks() {
    let mut case = Case::new();
    let from = |id: &str| {
        Some(Origin::FromImage(pb::FromImage { storage: id.into(), ..Default::default() }))
    };
    case.guest.order.spec.origin = from("gone");
    assert_eq!(
        case.need(Step::Import),
        "InvalidConfiguration: a has no storage `gone` that holds disk images"
    );
    case.guest.order.spec.origin = from("nas");
    assert_eq!(case.need(Step::Import), "retry AgentError: the image has not been fetched");
    case.guest.image = Some("/img".into());
    assert!(case.need(Step::Import).contains("--scsi0 nas:0,import-from=/img,format=qcow2,"));
    let action = case.action(Step::Import);
    assert_eq!((action.weight, action.footprint.storages), (Weight::Copy, vec!["nas".into()]));
}

#[test]
fn a_linked_clone_is_light_and_a_full_one_a_copy() {
    let mut linked = clone(Default::default());
    assert_eq!(linked.need(Step::Clone), "qm clone 900 100 --name web --description … --full 0");
    assert_eq!(linked.asked, ["FlockHolder", "ConfigOf", "ExclusiveFlockHolder", "Storages"]);
    let action = linked.action(Step::Clone);
    assert_eq!((action.weight, action.total_bytes), (Weight::Light, 0));
    assert_eq!(
        (action.storage.unwrap(), action.footprint.storages),
        ("s".into(), vec!["s".into()])
    );

    let mut full =
        clone(pb::FromTemplate { full: true, storage: "nas".into(), ..Default::default() });
    assert!(full.need(Step::Clone).ends_with("--full 1 --storage nas"));
    let action = full.action(Step::Clone);
    assert_eq!((action.weight, action.total_bytes), (Weight::Copy, 4 << 30));
    assert_eq!(action.footprint.storages, ["nas"]);
}

#[test]
fn a_clone_for_another_node_is_sent_there_or_made_fit_to_migrate() {
    for (migrate, end) in [(false, "--full 0 --target b"), (true, "--full 0 --format raw")] {
        let mut case = clone(pb::FromTemplate { migrate, ..Default::default() });
        case.guest.order.spec.node = "b".into();
        assert!(case.need(Step::Clone).ends_with(end), "{end}");
    }
}

#[test]
fn a_source_that_cannot_serve_is_refused() {
    let mut case = clone(Default::default());
    case.guest.order.settings.disk_bytes = Some(1 << 30);
    assert_eq!(
        case.need(Step::Clone),
        "InvalidConfiguration: disk is 1G, but its source is 4G, and disks cannot shrink"
    );
    case.node.configs.insert(900, config("template: 1\nscsi0: /dev/sdb\n"));
    assert!(
        case.need(Step::Clone).starts_with("InvalidConfiguration: template 900 cannot be cloned")
    );
    case.node.configs.insert(900, config("name: now-a-vm\n"));
    assert_eq!(
        case.need(Step::Clone),
        "InvalidConfiguration: VM 900 is no longer that template on a"
    );
}

#[test]
fn clones_share_the_flock_of_their_source() {
    let mut case = clone(Default::default());
    case.node.flock = Some((900, false));
    assert!(case.need(Step::Clone).starts_with("qm clone"));
    case.node.flock = Some((900, true));
    assert_eq!(case.need(Step::Clone), "waiting: VM 900 is locked by pid 7 [Locked]");
    case.node.flock = Some((100, false));
    assert_eq!(case.need(Step::Clone), "waiting: VM 100 is locked by pid 7 [Locked]");
}

#[test]
fn a_clone_waits_for_its_base_and_does_without_a_preset_that_failed() {
    let mut case = clone(pb::FromTemplate { uid: "base".into(), ..Default::default() });
    assert_eq!(case.need(Step::Clone), "waiting for its template");
    case.node.reports.insert("base".into(), (900, State::Ready));
    assert!(case.need(Step::Clone).contains("no longer that template"), "it has no marker");
    case.node
        .configs
        .extend([(900, marked(900, "base", TEMPLATE)), (901, marked(901, "preset", TEMPLATE))]);
    case.guest.order.preset = Some("preset".into());
    for (state, start) in [
        (State::Working, "waiting"),
        (State::Ready, "qm clone 901"),
        (State::Failed, "qm clone 900"),
    ] {
        case.node.reports.insert("preset".into(), (901, state));
        assert!(case.need(Step::Clone).starts_with(start), "{start}");
    }
}

#[test]
fn the_disks_of_a_fresh_clone_are_its_system_disks() {
    let mut case = clone(Default::default());
    case.set_config("scsi0: s:vm-100-disk-0\nide2: s:vm-100-cloudinit,media=cdrom\n");
    assert_eq!(case.need(Step::Clone), "done");
    case.set_config(VM);
    assert_eq!(case.need(Step::Clone), "done");
    assert_eq!(case.guest.entry.report.system_disks, ["scsi0"]);
}

#[test]
fn a_migration_erases_only_own_volumes_on_local_storage() {
    let mut case =
        clone(pb::FromTemplate { migrate_storage: "thick".into(), ..Default::default() });
    case.set_config(
        "scsi0: s:vm-100-disk-0\nscsi1: nas:100/vm-100-disk-1.raw\nscsi2: s:vm-9999-disk-0\n",
    );
    assert_eq!(case.need(Step::Migrate), "done");
    case.guest.order.spec.node = "b".into();
    assert_eq!(case.need(Step::Migrate), "qm migrate 100 b --targetstorage thick");
    let footprint = case.action(Step::Migrate).footprint;
    assert_eq!(footprint.erases, ["s:vm-100-disk-0"]);
    assert_eq!(footprint.target.unwrap().storages, ["thick"]);
}

#[test]
fn a_template_is_done_only_when_its_disks_are_renamed() {
    let mut case = Case::new();
    for (text, need) in [
        ("scsi0: thick:vm-100-disk-0", "qm template 100"),
        ("template: 1\nscsi0: s:vm-100-disk-0", "qm template 100"),
        ("template: 1\nscsi0: s:base-100-disk-0", "done"),
        ("template: 1\nscsi0: thick:vm-100-disk-0", "done"),
    ] {
        case.set_config(text);
        assert_eq!(case.need(Step::Template), need, "{text}");
    }
}

#[test]
fn configure_sets_what_differs_along_with_the_ledger() {
    let mut case = Case::built(OperationKind::Update);
    assert_eq!(case.need(Step::Configure), "done");
    assert!(case.guest.has(Condition::Configured));
    case.guest.order.settings.cores = Some(4);
    assert_eq!(case.need(Step::Configure), "qm set 100 --cores 4 --description …");
    assert_eq!(case.asked, ["Disks", "Expected", "Bridges", "Process"]);
    assert_eq!(case.action(Step::Configure).footprint.keys, ["cores"]);

    case.guest.order.operation.set_kind(OperationKind::Build);
    assert_eq!(case.need(Step::Configure), "done", "a build is configured once");
    assert_eq!(case.asked, [""; 0]);
}

#[test]
fn configure_refuses_a_missing_bridge_and_another_s_pending_change() {
    let mut case = Case::built(OperationKind::Update);
    case.guest.order.settings.cores = Some(4);
    case.set_config(&format!("{VM}[PENDING]\nmemory: 64\n"));
    assert!(
        case.need(Step::Configure).starts_with("NotOurs: someone's change to `memory` is pending")
    );
    case.node.running = true;
    assert!(case.need(Step::Configure).starts_with("qm set 100 --cores 4"));
    let list = vec![pb::Nic { bridge: "vmbr9".into(), ..Default::default() }];
    case.guest.order.settings.nics = Some(pb::Nics { list, implied: false });
    assert_eq!(
        case.need(Step::Configure),
        "InvalidConfiguration: no bridge `vmbr9` on a; it has vmbr0"
    );
}

#[test]
fn a_change_that_is_pending_on_a_running_vm_is_done() {
    let mut case = Case::built(OperationKind::Update);
    (case.guest.order.settings.cores, case.node.running) = (Some(4), true);
    case.set_config(&format!("{VM}[PENDING]\ncores: 4\n"));
    assert_eq!(case.need(Step::Configure), "done");
}

#[test]
fn grow_resizes_then_measures_and_only_what_is_ours_alone() {
    let mut case = Case::built(OperationKind::Update);
    assert_eq!(case.need(Step::Grow), "done");
    case.guest.order.settings.disk_bytes = Some(8 << 30);
    assert_eq!(case.need(Step::Grow), "qm disk resize 100 scsi0 8G");
    assert_eq!(case.after("scsi0").need(Step::Grow), "qm set 100 --scsi0 s:vm-100-disk-0,size=4G");
    case.node.shared_volume = Some("s:vm-100-disk-0");
    assert_eq!(
        case.need(Step::Grow),
        "NotOurs: guest 200 uses s:vm-100-disk-0, which would be grown"
    );
    case.set_config(&VM.replace("disk-0", "disk-7"));
    assert_eq!(
        case.need(Step::Grow),
        "NotOurs: drover did not make the disk at scsi0, and so does not grow it to 8G"
    );
}

#[test]
fn record_writes_a_ledger_that_differs_and_never_fails_for_it() {
    let mut case = Case::built(OperationKind::Update);
    let notes = case.action(Step::Record).call.args.pop().unwrap();
    case.node.storage_down = true;
    assert_eq!(case.need(Step::Record), "done");
    case.node.storage_down = false;
    case.set_config(&format!("{VM}[PENDING]\nmemory: 64\n"));
    assert_eq!(case.need(Step::Record), "done", "it would apply another's change");
    case.presence = Presence::Ours(Config { description: notes, ..config(VM) });
    assert_eq!(case.need(Step::Record), "done");
    case.presence = Presence::Ours(Config { description: "x".repeat(8190), ..config(VM) });
    assert_eq!(case.need(Step::Record), "done");
    assert_eq!(case.guest.entry.report.warnings.len(), 1);
}

#[test]
fn the_first_ledger_reverts_a_forced_delete_that_release_0_2_left_pending() {
    let mut case = Case::built(OperationKind::Update);
    case.set_config(&format!("{VM}[PENDING]\ndelete: !scsi1\n"));
    assert_eq!(case.need(Step::Record), "qm set 100 --description … --revert scsi1");
}

#[test]
fn a_pool_and_ha_are_joined_once() {
    let mut case = Case::built(OperationKind::Update);
    case.guest.order.settings.pool = Some("p".into());
    assert_eq!(case.need(Step::Pool), "pvesh set /pools --poolid p --vms 100");
    (case.node.version, case.node.pools) = ("8.0.4", [("q".into(), vec![Vmid::MIN])].into());
    assert_eq!(case.need(Step::Pool), "pvesh set /pools/p --vms 100 --allow-move 1");
    assert_eq!(case.need(Step::Ha), "ha-manager add vm:100 --state stopped");
    (case.node.in_ha, case.node.pools) = (true, [("p".into(), vec![Vmid::MIN])].into());
    assert_eq!([case.need(Step::Pool), case.need(Step::Ha)], ["done", "done"]);
}
