//! Changes that keep a VM's system disks, and drift.

use drover_proto::pb;
use drover_proto::pb::action::Kind;
use drover_proto::pb::errand::{Kind as OpKind, Power};
use drover_proto::pb::report::State;

use super::testbed::*;

const NETWORKS: &str = "networks:
  lan: { bridge: vmbr0, subnet: 10.0.0.0/24, range: 10.0.0.5-10.0.0.9 }
  tagged: { bridge: vmbr1, vlan: 7, firewall: true, subnet: 10.0.0.0/24, range: 10.0.0.50-10.0.0.59 }
  resolving: { bridge: vmbr0, subnet: 10.0.0.0/24, range: 10.0.0.5-10.0.0.9, dns: [10.0.0.1] }
  far: { bridge: vmbr0, subnet: 10.1.0.0/24, range: 10.1.0.5-10.1.0.9 }
  dhcp: { bridge: vmbr1 }
defaults: { networks: [lan] }
";

fn file(keys: &str) -> String {
    format!("{NETWORKS}{}", cloud(keys))
}

fn bed(keys: &str) -> Testbed {
    let mut bed = Testbed::new(1);
    bed.node("pve1").pci.push(pb::PciMapping { id: "gpu".into(), devices: 1, mdev: true });
    bed.apply(&file(keys));
    bed
}

#[test]
fn each_key_has_its_class_and_a_stopped_vm_takes_any_at_once() {
    for (before, after, kind) in [
        ("", "tags: [a]", Kind::Change),
        ("", "description: x, onboot: true, pool: prod", Kind::Change),
        ("disk: 9G", "disk: 10G", Kind::Change),
        ("", "data_disks: [{ name: d, size: 1G }]", Kind::Change),
        (
            "data_disks: [{ name: d, size: 1G }]",
            "data_disks: [{ name: d, size: 2G }]",
            Kind::Change,
        ),
        ("", "networks: [tagged]", Kind::Change),
        ("", "networks: [lan, dhcp]", Kind::Change),
        ("networks: [lan, far]", "", Kind::Change),
        ("", "options: { startup: order=1 }", Kind::Change),
        ("", "cores: 2, memory: 2G", Kind::Change),
        ("", "cores: 4", Kind::Restart),
        ("", "sockets: 2", Kind::Restart),
        ("", "memory: 4G, tags: [a]", Kind::Restart),
        ("", "cpu: host", Kind::Restart),
        ("", "bios: ovmf", Kind::Restart),
        ("", "machine: q35", Kind::Restart),
        ("", "pci: [{ mapping: gpu }]", Kind::Restart),
        ("pci: [{ mapping: gpu }]", "", Kind::Restart),
        ("", "disk_options: { ssd: true }", Kind::Restart),
        ("", "options: { vga: std }", Kind::Restart),
        ("", "vga: std", Kind::Restart),
        ("options: { vga: std }", "vga: std", Kind::Change),
        ("options: { vga: std }", "vga: qxl", Kind::Restart),
        ("", "networks: [far]", Kind::Restart),
        ("", "networks: [lan, far]", Kind::Restart),
        ("", "networks: [resolving]", Kind::Restart),
        ("", "overrides: { web-1: { ip: 10.0.0.77 } }", Kind::Restart),
        ("", "overrides: { web-1: { mac: 'BC:24:11:00:00:01' } }", Kind::Restart),
        ("", "ready: agent", Kind::Restart),
        ("", "overrides: { web-1: { ip: 10.0.0.5, node: pve1 } }", Kind::Amend),
        ("cores: 4, cpu: host, disk: 9G, pool: prod, options: { vga: std }", "", Kind::Amend),
        ("", "networks: null", Kind::Amend),
        ("cloud_init: { user: ops }, clone: full", "", Kind::Amend),
    ] {
        for running in [true, false] {
            let mut bed = bed(before);
            bed.guest(100).running = running;
            bed.record("web-1").held_running = Some(running);
            let kind = if kind == Kind::Restart && !running { Kind::Change } else { kind };
            let plan = bed.store(&file(after));
            let (action, vm) = (plan.action(), plan.vm("web-1"));
            assert_eq!(action.kind(), kind, "{before} -> {after}");
            assert_eq!(action.needs == ["restart"], kind == Kind::Restart, "{after}");
            assert_eq!(vm.queued.is_some(), kind == Kind::Restart, "{after}");
            assert_eq!(vm.revision == 2, kind == Kind::Change, "{after}");
            assert_eq!(bed.plan(&file(after)).actions, [], "{after}");
            bed.settle();
            assert_eq!(bed.plan(&file(after)).actions, [], "{after}");
            assert_eq!(bed.guest(100).running, running, "{after}");
        }
    }
}

#[test]
fn a_setting_that_an_agent_would_skip_is_refused() {
    let mut bed = bed("");
    bed.node("pve1").agent_version = "0.2.0".into();
    for keys in ["vga: std", "vga: std, name: 'new-{n}'"] {
        let error = bed.error(&file(keys));
        says(&error.message, "`vga` needs drover-agent 0.3.0 or later");
        assert_eq!(error.path, "groups.web.vga");
    }
    assert_eq!(bed.plan(&file("options: { vga: std }")).action().kind(), Kind::Restart);
}

#[test]
fn hotplug_and_the_bus_decide_what_is_live() {
    let kind = |keys: &str, edit: fn(&mut pb::Guest)| {
        let mut bed = bed("");
        edit(bed.guest(100));
        bed.plan(&file(keys)).action().kind()
    };
    let disk = "data_disks: [{ name: d, size: 1G }]";
    assert_eq!(kind("memory: 4G", |guest| guest.hotplug.push("memory".into())), Kind::Change);
    assert_eq!(kind(disk, |guest| guest.hotplug.clear()), Kind::Restart);
    assert_eq!(kind(disk, |guest| guest.boot_disk = "sata0".into()), Kind::Restart);
    assert_eq!(kind("networks: [lan, dhcp]", |guest| guest.hotplug.clear()), Kind::Restart);
    assert_eq!(kind("networks: [tagged]", |guest| guest.hotplug.clear()), Kind::Change);
}

#[test]
fn a_restart_waits_in_the_queue_and_the_file_can_take_it_back() {
    let mut bed = bed("memory: 4G");
    let before = bed.record("web-1").clone();
    let plan = bed.store(&file("memory: 8G, rollout: { max_unavailable: 3 }"));
    let (queued, change) = (plan.queued(), &plan.action().changes[0]);
    assert_eq!([&change.field, &change.old, &change.new], ["memory", "4G", "8G"]);
    assert_eq!((queued.canary, queued.max_unavailable, queued.errand.may_restart), (1, 3, true));
    assert_eq!((&plan.vm("web-1").recipe, plan.loads[0].memory_after), (&before.recipe, 8 * GIB));

    assert_eq!(bed.store(&file("memory: 4G")).kinds(), [Kind::Amend]);
    assert_eq!(*bed.record("web-1"), before);
}

#[test]
fn growth_must_fit_and_counts_while_it_waits() {
    let mut bed = bed("memory: 4G");
    bed.memory("pve1", 10);
    let error = bed.error(&file("memory: 11G"));
    assert_eq!(error.path, "groups.web.memory");
    says(&error.message, "needs 7G more memory, but 6G is left");
    says(&bed.error(&file("memory: 4G, cores: 33")).message, "33 vCPUs cannot start");
    says(&bed.error(&file("memory: 4G, disk: 9T")).message, "of storage local-lvm");
    assert_eq!(bed.error(&file("memory: 6G, count: 2")).reason(), pb::Reason::Unschedulable);

    bed.store(&file("memory: 9G"));
    let other = format!("fleet: other\n{}", cloud("memory: 2G"));
    assert_eq!(bed.error(&other).reason(), pb::Reason::Unschedulable);
}

#[test]
fn an_address_stays_unless_its_subnet_or_pin_changes() {
    let mut bed = bed("count: 2");
    assert_eq!(bed.plan(&file("count: 2, networks: [tagged]")).ips(), ["10.0.0.5", "10.0.0.6"]);
    let taken = file("count: 2, overrides: { web-1: { ip: 10.0.0.6 } }");
    says(&bed.error(&taken).message, "already the address of lab/web-2");

    let plan = bed.store(&file("count: 2, networks: [far]"));
    assert_eq!(plan.actions[1].ips, ["10.1.0.6"]);
    let other = format!("fleet: other\n{}", file("networks: [far]"));
    assert_eq!(bed.plan(&other).ips(), ["10.1.0.7"]);
}

#[test]
fn what_the_file_drops_is_removed_only_where_leaving_it_would_be_wrong() {
    let disks = "data_disks: [{ name: tmp, size: 1G }, { name: pg, size: 5G, keep: true }]";
    let mut bed = bed(&format!("tags: [a, B], {disks}"));
    let plan = bed.plan(&file("tags: [b], data_disks: [{ name: pg, size: 5G, keep: true }]"));
    let remove = plan.vm("web-1").errand.remove.clone().unwrap();
    assert_eq!((remove.tags, remove.disks), (vec!["a".into()], vec!["tmp".into()]));
    assert_eq!(plan.action().needs, ["delete"]);
    says(&plan.action().why, "erases local-lvm:vm-100-disk-1 (1G), data disk tmp");

    let plan = bed.plan(&file(&format!("tags: [a, b], {}", disks.replace(", keep: true", ""))));
    assert_eq!(
        (plan.kinds(), &plan.action().needs[..]),
        (vec![Kind::Amend], &["delete-data".into()][..])
    );

    assert_eq!(bed.store(&file("tags: [a, b]")).action().needs, ["delete", "delete-data"]);
    bed.report("web-1", State::Failed, Some(pb::Reason::Locked));
    let plan = bed.plan(&file("data_disks: [{ name: pg, size: 5G, keep: true }]"));
    assert_eq!(plan.vm("web-1").errand.remove.clone().unwrap().disks, ["tmp"]);
}

#[test]
fn what_cannot_be_done_in_place_is_refused_with_the_way_out() {
    let keys = "disk: 9G, data_disks: [{ name: d, size: 2G }], options: { scsi9: 'nfs:1' }, \
                pci: [{ mapping: gpu, mdev: a-1 }]";
    let mut bed = bed(keys);
    bed.join("pve2");
    for (from, to, words) in [
        ("disk: 9G", "disk: 8G", "use 9G or more"),
        ("size: 2G", "size: 1G", "use 2G or more"),
        ("size: 2G", "size: 2G, storage: nfs", "on_storage_change: move"),
        ("nfs:1", "nfs:2", "take the option out"),
        ("a-1", "a-2", "without the device"),
        ("disk: 9G", "disk: 9G, vmid: 300", "`drover destroy lab/web-1`"),
        ("disk: 9G", "disk: 9G, overrides: { web-1: { node: pve2 } }", "or choose another node"),
        (
            "disk: 9G",
            "networks: null, overrides: { web-1: { mac: 'BC:24:11:00:00:01' } }",
            "set `networks` too",
        ),
        ("disk: 9G", "disk: 9G, pool: nope", "pveum pool add"),
        ("disk: 9G", "disk: 9G, ha: true", "shared storage"),
    ] {
        says(&bed.error(&file(&keys.replace(from, to))).hint, words);
    }
}

#[test]
fn protect_on_record_or_in_the_file_beats_consent() {
    let disk = "data_disks: [{ name: d, size: 1G, keep: true }]";
    for (before, after) in [("true", "true"), ("true", "false"), ("false", "true")] {
        let bed = bed(&format!("protect: {before}, {disk}"));
        for keys in ["cores: 4", "start: false", "clone: full"] {
            let error = bed.error(&file(&format!("protect: {after}, {disk}, {keys}")));
            says(&error.hint, "`protect: false` on its own");
        }
        for keys in ["", "data_disks: [{ name: d, size: 1G }]"] {
            let error = bed.error(&file(&format!("protect: {after}, {keys}")));
            assert_eq!(error.reason(), pb::Reason::Protected);
        }
        let live = bed.plan(&file(&format!("protect: {after}, {disk}, tags: [a]")));
        assert_eq!(live.kinds(), [Kind::Change]);
    }
}

#[test]
fn drift_is_repaired_unless_the_file_has_come_to_agree() {
    let mut bed = bed("cores: 2, onboot: true");
    let difference = |key: &str, needs_restart| pb::Difference {
        key: key.into(),
        held: "4".into(),
        needs_restart,
        ..Default::default()
    };
    bed.guest(100).drift = vec![difference("onboot", false)];
    let plan = bed.plan(&file("cores: 2, onboot: true"));
    assert_eq!((plan.kinds(), plan.action().changes[0].drift), (vec![Kind::Change], true));

    bed.guest(100).cores = 4;
    bed.guest(100).drift = vec![difference("cores", true)];
    assert_eq!(bed.plan(&file("cores: 2, onboot: true")).action().needs, ["restart"]);
    assert_eq!(bed.plan(&file("cores: 4, onboot: true")).kinds(), [Kind::Change]);
    assert_eq!(bed.plan(&file("onboot: true")).kinds(), [Kind::Amend]);

    bed.guest(100).drift = vec![pb::Difference { pending: true, ..difference("cores", false) }];
    says(
        &bed.plan(&file("cores: 2, onboot: true")).action().why,
        "cores is pending until a restart",
    );
}

#[test]
fn a_stop_or_start_by_command_outranks_the_file() {
    let mut bed = bed("");
    let plan = bed.plan(&file("start: false"));
    assert_eq!((plan.kinds(), plan.queued().errand.power()), (vec![Kind::Stop], Power::Off));
    assert_eq!(plan.action().needs, ["restart"]);

    bed.guest(100).running = false;
    for (keys, kind, task) in
        [("", Kind::Start, OpKind::Power), ("cores: 4", Kind::Change, OpKind::Update)]
    {
        let plan = bed.plan(&file(keys));
        let errand = &plan.vm("web-1").errand;
        assert_eq!((plan.kinds(), errand.kind(), errand.power()), (vec![kind], task, Power::On));
    }
    bed.record("web-1").held_running = Some(false);
    assert_eq!(bed.plan(&file("")).kinds(), []);
    assert_eq!(bed.plan(&file("clone: full")).queued().errand.power(), Power::Keep);

    let mut idle = self::bed("start: false");
    idle.guest(100).running = true;
    assert_eq!(idle.plan(&file("start: false")).kinds(), []);
}

#[test]
fn a_change_waits_while_the_node_is_disconnected() {
    let mut bed = built(2, "count: 1");
    bed.disconnect("pve1");
    for keys in ["tags: [a]", "cores: 4", "clone: full", "data_disks: [{ name: d, size: 1G }]"] {
        let plan = bed.plan(&cloud(keys));
        says(&plan.warning().message, "pve1 is disconnected");
        assert_eq!(plan.guests, []);
    }
    assert_eq!(bed.plan(&cloud("protect: true")).kinds(), [Kind::Amend]);
}
