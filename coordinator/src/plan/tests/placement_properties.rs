//! Generated fleets on tight clusters, checked against rules written out again without the planner's code.

use std::collections::BTreeSet;

use drover_proto::pb;
use drover_proto::pb::action::Kind;
use proptest::collection::vec;
use proptest::option::weighted;
use proptest::prelude::*;
use proptest::strategy::ValueTree;
use proptest::test_runner::{RngSeed, TestRunner};

use super::testbed::*;
use crate::plan::{Plan, Ratio};
use crate::store::GuestRecord;

const BASE_GIB: u64 = 3;

#[derive(Clone, Debug)]
struct Host {
    memory: u64,
    /// Of which a foreign VM holds this much.
    held: u64,
    cores: u64,
    disk: u64,
    gpus: u32,
    cordoned: bool,
}

#[derive(Clone, Debug)]
struct Flock {
    count: usize,
    memory: u64,
    cores: u64,
    disk: u64,
    gpu: bool,
    one_per_node: bool,
    /// These three wrap around the numbers of nodes and groups.
    avoids: Option<usize>,
    pin: Option<usize>,
    apart_from: Option<usize>,
}

#[derive(Clone, Debug)]
struct Case {
    hosts: Vec<Host>,
    flocks: Vec<Flock>,
}

fn cases(nodes: usize, groups: usize, count: usize) -> impl Strategy<Value = Case> {
    let host =
        (10..=24_u64, 0..=4_u64, 4..=8_u64, 50..=120_u64, 0..=2_u32, prop::bool::weighted(0.05))
            .prop_map(|(memory, held, cores, disk, gpus, cordoned)| Host {
                memory,
                held,
                cores,
                disk,
                gpus,
                cordoned,
            });
    let index = |chance| weighted(chance, 0..60_usize);
    let size = (1..=count, 2..=9_u64, 1..=4_u64, 5..=30_u64);
    let rules =
        (prop::bool::weighted(0.1), prop::bool::weighted(0.2), index(0.2), index(0.1), index(0.2));
    let flock = (size, rules).prop_map(
        |((count, memory, cores, disk), (gpu, one_per_node, avoids, pin, apart_from))| Flock {
            count,
            memory,
            cores,
            disk,
            gpu,
            one_per_node,
            avoids,
            pin,
            apart_from,
        },
    );
    (vec(host, nodes / 2..=nodes), vec(flock, 2..=groups))
        .prop_map(|(hosts, flocks)| Case { hosts, flocks })
}

/// A VM as (group, index in the group, node).
type Seat = (usize, usize, usize);

impl Case {
    fn bed(&self) -> Testbed {
        let mut bed = Testbed::new(self.hosts.len());
        bed.policy.cpu_overcommit = Ratio::percent(200);
        for (host, n) in self.hosts.iter().zip(1..) {
            let node = format!("pve{n}");
            bed.memory(&node, host.memory);
            bed.node(&node).cores = host.cores.try_into().unwrap();
            bed.node(&node).pci.push(pb::PciMapping {
                id: "gpu".into(),
                devices: host.gpus,
                mdev: false,
            });
            bed.storage(&node, "thick").total_bytes = host.disk * GIB;
            let addresses = vec![format!("10.0.0.{}", 2 * n)];
            bed.add(&node, pb::Guest { addresses, ..foreign_vm(100 + 2 * n, host.held) });
            if host.cordoned {
                bed.cordon(&node);
            }
        }
        bed
    }

    fn file(&self, order: impl Iterator<Item = usize>) -> String {
        let nodes = self.hosts.len();
        let line = |group: usize| {
            let Flock { count, memory, cores, disk, gpu, one_per_node, avoids, pin, .. } =
                self.flocks[group];
            let mut keys =
                vec![format!("count: {count}, memory: {memory}G, cores: {cores}, disk: {disk}G")];
            keys.extend(gpu.then(|| "pci: [{ mapping: gpu }]".to_owned()));
            keys.extend(one_per_node.then(|| "spread: node".to_owned()));
            keys.extend(avoids.map(|avoided| {
                let allowed =
                    (0..nodes).filter(|n| *n != avoided % nodes).map(|n| format!("pve{}", n + 1));
                format!("nodes: [{}]", allowed.collect::<Vec<_>>().join(", "))
            }));
            keys.extend(
                pin.map(|n| {
                    format!("overrides: {{ g{group}-1: {{ node: pve{} }} }}", n % nodes + 1)
                }),
            );
            keys.extend(self.apart_from(group).map(|other| format!("apart_from: [g{other}]")));
            format!("g{group}: {{ {} }}\n", keys.join(", "))
        };
        let network = "networks:\n  lan: { bridge: vmbr0, subnet: 10.0.0.0/24, gateway: 10.0.0.1, range: 10.0.0.1-10.0.0.99 }";
        let lines: String = order.map(line).collect();
        format!(
            "{network}\ndefaults: {{ {IMAGE}, storage: thick, networks: [lan] }}\n{}",
            groups(&lines)
        )
    }

    fn text(&self) -> String {
        self.file(0..self.flocks.len())
    }

    /// Unset when it is refused, by the parser too: a pin may contradict `nodes`.
    fn plan(&self, bed: &Testbed) -> Option<Plan> {
        let parsed = parse(&self.text());
        bed.plan_fleet(&parsed.fleet.filter(|_| parsed.errors.is_empty())?).ok()
    }

    fn apart_from(&self, group: usize) -> Option<usize> {
        self.flocks[group]
            .apart_from
            .map(|other| other % self.flocks.len())
            .filter(|other| *other != group)
    }

    fn allows(&self, seats: &[Seat], node: usize) -> bool {
        let (host, nodes) = (&self.hosts[node], self.hosts.len());
        let here: Vec<_> = seats.iter().filter(|seat| seat.2 == node).collect();
        let sum =
            |of: fn(&Flock) -> u64| here.iter().map(|seat| of(&self.flocks[seat.0])).sum::<u64>();
        let peers = |group: usize| here.iter().filter(|seat| seat.0 == group).count();
        let obeys = |&&(group, index, _): &&Seat| {
            let flock = &self.flocks[group];
            !host.cordoned
                && flock.avoids.is_none_or(|avoided| avoided % nodes != node)
                && flock.pin.is_none_or(|pin| index > 0 || pin % nodes == node)
                && (!flock.one_per_node || peers(group) == 1)
                && self.apart_from(group).is_none_or(|other| peers(other) == 0)
        };
        here.iter().all(obeys)
            && sum(|flock| flock.memory) + host.held <= host.memory
            && sum(|flock| flock.cores) < host.cores * 2
            && sum(|flock| flock.disk) + BASE_GIB <= host.disk
            && sum(|flock| flock.gpu.into()) <= host.gpus.into()
    }

    /// Tries every node for every VM.
    fn can_be_completed(&self, seats: &mut Vec<Seat>) -> bool {
        let mut vms = self
            .flocks
            .iter()
            .enumerate()
            .flat_map(|(g, flock)| (0..flock.count).map(move |i| (g, i)));
        let Some((group, index)) = vms.nth(seats.len()) else { return true };
        // VMs of a group are interchangeable, but for the first, which may be pinned.
        let first = seats.last().filter(|_| index > 1).map_or(0, |seat| seat.2);
        (first..self.hosts.len()).any(|node| {
            seats.push((group, index, node));
            let found = self.allows(seats, node) && self.can_be_completed(seats);
            seats.pop();
            found
        })
    }

    /// Checks all that is on record.
    fn check(&self, bed: &Testbed) {
        let seat = |record: &GuestRecord| {
            let vm = record.vm()?;
            let node: usize = record.node()["pve".len()..].parse().unwrap();
            Some((vm.group[1..].parse().unwrap(), vm.index as usize, node - 1))
        };
        let records = || bed.records.guests.values();
        let seats: Vec<Seat> = records().filter_map(seat).collect();
        assert_eq!(seats.len(), self.flocks.iter().map(|flock| flock.count).sum::<usize>());
        assert!((0..self.hosts.len()).all(|node| self.allows(&seats, node)), "{seats:?}");

        let strangers =
            || bed.inventories.values().flat_map(|i| &i.guests).filter(|g| g.mark.is_none());
        let mut vmids: BTreeSet<_> = strangers().map(|guest| guest.vmid).collect();
        assert!(records().all(|record| vmids.insert(record.vmid.get())));
        let mut ips: BTreeSet<_> =
            strangers().map(|g| g.addresses[0].as_str()).chain(["10.0.0.1"]).collect();
        assert!(
            records()
                .filter(|r| r.vm().is_some())
                .all(|r| ips.insert(r.recipe.addresses().next().unwrap()))
        );
    }
}

fn config(cases: u32) -> ProptestConfig {
    ProptestConfig {
        cases,
        rng_seed: RngSeed::Fixed(5),
        failure_persistence: None,
        ..ProptestConfig::default()
    }
}

/// Cases that the planner accepts.
fn plannable() -> impl Strategy<Value = Case> {
    cases(8, 4, 4).prop_filter("refused", |case| case.plan(&case.bed()).is_some())
}

proptest! {
    #![proptest_config(config(100))]

    #[test]
    fn a_plan_keeps_every_rule_and_a_second_is_empty(case in plannable()) {
        let mut bed = case.bed();
        bed.store(&case.text());
        case.check(&bed);
        prop_assert_eq!(bed.plan(&case.text()).guests, []);
        bed.settle();
        prop_assert_eq!(bed.plan(&case.text()).guests, []);
    }

    #[test]
    fn neither_the_order_of_groups_nor_the_nonce_decides_anything(case in plannable(), turn in 0..4_usize) {
        let mut bed = case.bed();
        let plan = bed.plan(&case.text());
        let groups = case.flocks.len();
        let reordered = bed.plan(&case.file((0..groups).rev().map(|group| (group + turn) % groups)));
        prop_assert_eq!(&reordered.guests, &plan.guests);
        bed.nonce += 1;
        let other = bed.plan(&case.text());
        prop_assert_eq!(other.actions, plan.actions);
        prop_assert!(other.guests.iter().zip(&plan.guests).all(|(a, b)| a.uid != b.uid));
    }

    #[test]
    fn growing_moves_nothing(grown in plannable(), settled: bool) {
        let mut small = grown.clone();
        small.flocks.iter_mut().for_each(|flock| flock.count = flock.count.div_ceil(2));
        let mut bed = small.bed();
        bed.store(&small.text());
        if settled {
            bed.settle();
        }
        // Where the first VMs went may leave no room for the rest.
        prop_assume!(grown.plan(&bed).is_some());
        let before = bed.records.guests.clone();
        let plan = bed.store(&grown.text());
        prop_assert!(plan.kinds().iter().all(|kind| matches!(kind, Kind::Create | Kind::Import)));
        prop_assert!(before.iter().all(|(uid, record)| bed.records.guests[uid] == *record));
        grown.check(&bed);
    }
}

#[test]
fn the_planner_finds_a_placement_when_brute_force_does() {
    let mut runner = TestRunner::new(config(1));
    // Tight: the VMs want at least 70% of the memory there is.
    let tight = cases(4, 4, 3).prop_filter("loose", |case| {
        let wanted: u64 = case.flocks.iter().map(|flock| flock.memory * flock.count as u64).sum();
        let free: u64 = case.hosts.iter().map(|host| host.memory - host.held).sum();
        (free * 7 / 10..=free).contains(&wanted)
    });
    let (mut feasible, mut found) = (0, 0);
    for _ in 0..2000 {
        let case = tight.new_tree(&mut runner).unwrap().current();
        let (possible, mut bed) = (case.can_be_completed(&mut Vec::new()), case.bed());
        feasible += u32::from(possible);
        if let Some(plan) = case.plan(&bed) {
            bed.records.guests.extend(plan.guests.into_iter().map(|r| (r.uid.clone(), r)));
            case.check(&bed);
            assert!(possible, "{case:?}");
            found += 1;
        }
    }
    println!("placed {found} of {feasible} feasible cases");
    assert!(feasible >= 500, "only {feasible} cases were feasible");
    assert!(found * 100 >= feasible * 99, "placed {found} of {feasible}");
}
