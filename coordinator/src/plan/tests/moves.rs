//! `move`, `node drain`, `rebalance`, and the moves and warnings that a file gives.

use drover_proto::Allow;
use drover_proto::pb::action::Kind;
use drover_proto::pb::{self, report::State};

use super::testbed::*;
use crate::plan::moves::{self, MoveInput, MovePlan};
use crate::store::GuestRecord;

impl Testbed {
    pub fn move_input(&self) -> MoveInput<'_> {
        let Self { records, inventories, policy, .. } = self;
        MoveInput { records, inventories, policy, relax: false, allow: [].into(), nonce: [9; 16] }
    }

    fn drain(&self, node: &str) -> MovePlan {
        moves::drain(&self.move_input(), &id(node))
    }

    /// Of every VM.
    fn try_move(&self, node: Option<&str>, storage: Option<&str>) -> Result<MovePlan, pb::Failure> {
        let vms = Vec::from_iter(self.records.guests.values().filter(|it| it.vm().is_some()));
        moves::move_vms(&self.move_input(), &vms, node, storage)
    }

    fn move_to(&self, node: &str) -> MovePlan {
        self.try_move(Some(node), None).unwrap()
    }

    pub fn vm(&mut self, name: &str) -> &mut pb::Guest {
        let vmid = self.record(name).vmid.get();
        self.guest(vmid)
    }

    pub fn migrate_by_hand(&mut self, name: &str, node: &str) {
        let vmid = self.vm(name).vmid;
        let guest = self.remove(vmid);
        self.add(node, guest);
        let record = self.record(name);
        (record.driver, record.report.as_mut().unwrap().node) = (id(node).name, node.into());
    }

    fn store_moves(&mut self, plan: MovePlan) {
        self.records.guests.extend(plan.guests.into_iter().map(|it| (it.uid.clone(), it)));
    }
}

impl MovePlan {
    pub(in crate::plan) fn ways(&self) -> Vec<String> {
        self.actions
            .iter()
            .filter(|it| !it.group.is_empty())
            .map(|it| format!("{} {}", it.name, it.node))
            .collect()
    }

    #[track_caller]
    fn destination(&self) -> &pb::Destination {
        assert_eq!((self.guests.len(), &self.refusals[..]), (1, &[][..]));
        self.guests[0].queued_move().unwrap()
    }

    /// The only one, with its remedy.
    #[track_caller]
    pub(in crate::plan) fn refusal(&self) -> String {
        assert_eq!(self.refusals.len(), 1, "{:#?}", self.refusals);
        format!("{}; {}", self.refusals[0].message, self.refusals[0].hint)
    }
}

/// One full copy on `pve1` of two nodes.
fn one(keys: &str) -> Testbed {
    built(2, &format!("clone: full, {keys}"))
}

fn fleet(lines: &str) -> String {
    format!("defaults: {{{IMAGE}, storage: nfs, memory: 8G}}\n{}", groups(lines))
}

fn running(nodes: usize, lines: &str) -> Testbed {
    let mut bed = Testbed::new(nodes);
    bed.apply(&fleet(lines));
    bed
}

fn set_volume(guest: &mut pb::Guest, volume: &str) {
    (guest.disks[0].volume, guest.volumes[0]) = (volume.into(), volume.into());
}

#[test]
fn a_running_vm_moves_live_with_its_local_disks_and_needs_no_consent() {
    let plan = one("").move_to("pve2");
    assert!(!plan.destination().stop && plan.actions[0].needs.is_empty());
    assert_eq!(plan.actions[0].why, "node pve1 -> pve2; live; copies local disks (3G)");
    assert_eq!(one("").move_to("pve1").actions, []);
}

#[test]
fn what_cannot_move_is_named_with_what_would_work() {
    type Spoil = fn(&mut Testbed);
    let cases: [(Spoil, &str); 9] = [
        (
            |bed| set_volume(bed.vm("web"), "local-lvm:base-9-disk-0/vm-100-disk-0"),
            "is a linked clone on the local storage local-lvm; make it a full copy",
        ),
        (
            |bed| {
                bed.vm("web").mobility.as_mut().unwrap().pinned_by.push("hostpci0 is 01:00".into())
            },
            "hostpci0 is 01:00; take that out",
        ),
        (
            |bed| bed.vm("web").volumes.push("local:iso/x.iso".into()),
            "local CD local:iso/x.iso; eject it",
        ),
        (|bed| bed.vm("web").snapshots = 1, "it has snapshots, and Proxmox cannot send"),
        (|bed| bed.vm("web").lock = "suspended".into(), "it is hibernated; run `qm resume"),
        (|bed| bed.node("pve2").bridges.clear(), "pve2 has no bridge `vmbr0`"),
        (
            |bed| bed.node("pve2").storages.retain(|it| it.id != "local-lvm"),
            "--node pve2 --storage ID",
        ),
        (|bed| bed.memory("pve2", 0), "make room"),
        (|bed| bed.report("web", State::Working, None), "it is still being worked on"),
    ];
    for (spoil, words) in cases {
        let mut bed = one("");
        spoil(&mut bed);
        let plan = bed.move_to("pve2");
        says(&plan.refusal(), words);
        assert!(plan.guests.is_empty());
    }
}

#[test]
fn a_node_or_storage_that_cannot_be_meant_is_refused() {
    let refusal = |bed: &Testbed, node, storage| bed.try_move(node, storage).err().unwrap().message;
    let mut bed = one("");
    says(&refusal(&bed, Some("pve3"), None), "no node `pve3` in cluster main; it has pve1, pve2");
    says(&refusal(&bed, None, Some("local")), "no storage `local` for disks");
    bed.cordon("pve2");
    says(&refusal(&bed, Some("pve2"), None), "pve2 is cordoned");
    bed.node("pve2").agent_version = "0.2.0".into();
    says(&refusal(&bed, Some("pve2"), None), "the agent on pve2 is too old");
}

#[test]
fn a_vm_s_own_cloud_init_volume_is_never_in_the_way() {
    let (mut bed, id) = (one(""), "local-lvm:vm-100-cloudinit");
    let mut drive = disk("ide2", "local-lvm", "vm-100-cloudinit", 0);
    drive.set_kind(pb::disk::Kind::CloudInit);
    bed.vm("web").disks.push(drive);
    bed.vm("web").volumes.insert(0, id.into());
    let volume = pb::Volume { id: id.into(), vmid: 100, ..Default::default() };
    bed.storage("pve1", "local-lvm").volumes.push(volume.clone());
    bed.storage("pve2", "local-lvm").volumes.push(volume);
    let free = format!("run `pvesh delete /nodes/pve2/storage/local-lvm/content/{id}`");
    says(&bed.move_to("pve2").refusal(), &free);
    bed.node("pve2").storages.retain(|it| it.id != "local-lvm");
    says(&bed.move_to("pve2").refusal(), "pve2 has no storage `local-lvm`");
}

#[test]
fn a_host_cpu_moves_live_to_its_like_and_else_stopped_with_consent() {
    let mut bed = built(3, "clone: full");
    bed.vm("web").mobility.as_mut().unwrap().host_cpu = true;
    bed.node("pve2").cpu_model = "another".into();
    let plan = bed.move_to("pve2");
    assert!(plan.destination().stop);
    assert_eq!(plan.actions[0].needs, ["restart"]);
    says(&plan.actions[0].why, "it has `cpu: host` and pve2 another kind of CPU");
    assert_eq!(bed.drain("pve1").ways(), ["web-1 pve3"]);

    bed.vm("web").protection = Some(pb::Protection::new(true, [], 9));
    says(&bed.move_to("pve2").refusal(), "it has `protect: true`");
    bed.vm("web").running = false;
    assert!(!bed.move_to("pve2").destination().stop);
}

#[test]
fn each_disk_is_copied_once_where_proxmox_allows_it() {
    let way = |from: &str, node, storage| {
        let mut bed = Testbed::new(2);
        bed.apply(&web(&format!("{IMAGE}, clone: full, storage: {from}")));
        let to = bed.try_move(node, Some(storage)).unwrap().destination().clone();
        (to.disks_before.len(), to.migrates_to_storage, to.disks_after.len())
    };
    assert_eq!(way("local-lvm", None, "nfs"), (1, false, 0));
    assert_eq!(way("local-lvm", Some("pve2"), "nfs"), (1, false, 0));
    assert_eq!(way("local-lvm", Some("pve2"), "local-zfs"), (0, true, 0));
    assert_eq!(way("nfs", Some("pve2"), "local-zfs"), (0, true, 1));
    assert_eq!(one("").try_move(None, Some("local-lvm")).unwrap().actions, []);
}

#[test]
fn a_drain_keeps_the_rules_remembers_the_node_and_names_other_guests() {
    let mut bed = running(4, "db: {count: 3, spread: node}").with("pve1", foreign_vm(500, 1));
    let plan = bed.drain("pve1");
    assert_eq!(plan.ways(), ["db-1 pve4"]);
    assert_eq!(plan.guests[0].home.as_deref(), Some("pve1"));
    says(&plan.notes[0], "is not drover's, and stays; it is running");

    bed.store_moves(plan);
    let again = bed.drain("pve1");
    assert_eq!(
        (again.actions.len(), again.vms.len()),
        (0, 1),
        "it is followed, and not planned twice"
    );
    bed.cordon("pve1");
    says(&bed.drain("pve2").refusal(), "`spread: node` would not hold");

    bed.record("db-1").queued = None;
    bed.migrate_by_hand("db-1", "pve4");
    assert_eq!(moves::bring_back(&bed.move_input(), &id("pve1")).unwrap().ways(), ["db-1 pve1"]);
}

#[test]
fn a_group_whose_rules_cannot_hold_stays_whole_unless_they_are_relaxed() {
    let bed =
        running(2, "db: {count: 2, spread: node}\nweb: {count: 2, nodes: [pve1]}\napp: {count: 2}");
    let plan = bed.drain("pve1");
    assert!(plan.ways().iter().all(|way| way.starts_with("app")), "{:?}", plan.ways());
    let refusals = Vec::from_iter(plan.refusals.iter().map(|it| it.message.as_str()));
    assert_eq!(
        refusals,
        [
            "lab/db-2 cannot leave pve1: `spread: node` would not hold, so nothing of group db moves",
            "lab/web-1 cannot leave pve1: `nodes` would not hold, so nothing of group web moves",
        ]
    );

    let relaxed = moves::drain(&MoveInput { relax: true, ..bed.move_input() }, &id("pve1"));
    assert_eq!((relaxed.actions.len(), relaxed.refusals.len()), (plan.actions.len() + 3, 0));
    says(
        &relaxed.actions.iter().find(|it| it.name == "db-2").unwrap().why,
        "breaks `spread: node`",
    );
}

#[test]
fn rules_that_ha_holds_cannot_be_relaxed() {
    let bed = running(2, "db: {count: 2, spread: node, ha: {rules: true}}");
    let plan = moves::drain(&MoveInput { relax: true, ..bed.move_input() }, &id("pve1"));
    says(&plan.refusal(), "Proxmox's HA holds it to these rules too");
}

#[test]
fn a_rule_broken_by_hand_is_a_warning_that_rebalance_mends() {
    let lines = "db: {count: 2, spread: node}";
    let mut bed = running(3, lines);
    bed.migrate_by_hand("db-2", "pve1");
    let plan = bed.plan(&fleet(lines));
    assert_eq!(plan.actions, []);
    says(&plan.warnings[0].message, "on pve1 with db-2, against `spread: node`");

    let plan = moves::rebalance(&bed.move_input(), None);
    assert_eq!(plan.actions.len(), 1);
    says(&plan.actions[0].why, "no longer on pve1 with db-");
}

#[test]
fn rebalance_fills_a_new_node_says_what_each_move_gains_and_then_rests() {
    let mut bed = running(2, "web: {count: 12, memory: 32G}");
    bed.join("pve3");
    assert_eq!(moves::rebalance(&bed.move_input(), Some(1)).actions.len(), 1);
    let plan = moves::rebalance(&bed.move_input(), None);
    assert_eq!(Vec::from_iter(plan.actions.iter().map(|it| it.node.as_str())), ["pve3"; 4]);
    says(&plan.actions[0].why, "of its memory, and pve3 from 0% to 13%");
    plan.actions.iter().for_each(|it| bed.migrate_by_hand(&it.name, &it.node));
    assert_eq!(moves::rebalance(&bed.move_input(), None).actions, []);
}

#[test]
fn rebalance_stops_a_vm_only_when_allowed_to() {
    let mut bed = running(2, "db: {count: 2, spread: node}");
    bed.migrate_by_hand("db-2", "pve1");
    for name in ["db-1", "db-2"] {
        bed.vm(name)
            .mobility
            .as_mut()
            .unwrap()
            .live_obstacles
            .push("usb0 is passed through".into());
    }
    let plan = moves::rebalance(&bed.move_input(), None);
    assert_eq!(plan.actions, []);
    says(&plan.notes[0], "it can move only while stopped; add `--allow restart`");
    let input = MoveInput { allow: [Allow::Restart].into(), ..bed.move_input() };
    assert_eq!(moves::rebalance(&input, None).actions[0].needs, ["restart"]);
}

#[test]
fn a_changed_node_moves_the_vm_unless_that_breaks_a_rule() {
    let lines = |node| {
        format!(
            "a: {{overrides: {{a-1: {{node: {node}}}}}}}\nb: {{nodes: [pve2], apart_from: [a]}}"
        )
    };
    let bed = running(3, &lines("pve1"));
    let plan = bed.plan(&fleet(&lines("pve3")));
    assert_eq!(plan.kinds(), [Kind::Move]);
    assert_eq!(plan.vms().find_map(GuestRecord::queued_move).unwrap().node, "pve3");
    let error = bed.error(&fleet(&lines("pve2")));
    says(&error.message, "a-1 would be on pve2 with b-1, against `apart_from`");
}

#[test]
fn a_changed_storage_moves_the_disks_if_the_file_says_so() {
    let file = |storage, more| web(&format!("{IMAGE}, clone: full, storage: {storage}, {more}"));
    let mut bed = Testbed::new(1);
    bed.apply(&file("local-lvm", ""));
    let plan = bed.plan(&file("nfs", "on_storage_change: move"));
    assert_eq!((plan.kinds(), plan.action().erases.len()), (vec![Kind::Move], 0));
    assert_eq!(plan.queued().errand.moving().unwrap().disks_before, ["scsi0"]);
    assert_eq!(bed.plan(&file("nfs", "")).action().kind(), Kind::Replace);
}

#[test]
fn a_disk_that_a_move_has_left_off_its_storage_is_a_warning() {
    let mut bed = one("on_storage_change: move");
    bed.vm("web").disks[0].storage = "nfs".into();
    let plan = bed.plan(&cloud("clone: full, on_storage_change: move"));
    assert_eq!(plan.warning().message, "web-1 stays on nfs, although `storage` says local-lvm");
}
