//! Generated small clusters, against a search of every layout that shares no code with the balancer.

use std::collections::{HashMap, VecDeque};

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::strategy::ValueTree;
use proptest::test_runner::TestRunner;

use super::*;

const GIB: u64 = 1 << 30;
const CASES: usize = 1000;

/// Group 0 has `spread: node`, group 1 is apart from group 2, and group 3 may not be on node 0.
#[derive(Clone, Debug)]
struct Case {
    limits: Vec<u64>,
    /// Group and memory.
    vms: Vec<(usize, u64)>,
    at: Vec<usize>,
}

fn cases() -> impl Iterator<Item = Case> {
    let limits = vec(prop::sample::select(vec![32 * GIB, 48 * GIB, 64 * GIB]), 2..=4);
    let memory = prop::sample::select(vec![2 * GIB, 4 * GIB, 8 * GIB, 16 * GIB]);
    let strategy =
        (limits, vec((0..7_usize, memory, 0..12_usize), 3..=7)).prop_map(|(limits, vms)| Case {
            at: vms.iter().map(|(.., node)| node % limits.len()).collect(),
            vms: vms.iter().map(|(group, memory, _)| (*group, *memory)).collect(),
            limits,
        });
    let mut runner = TestRunner::deterministic();
    std::iter::repeat_with(move || strategy.new_tree(&mut runner).unwrap().current()).take(CASES)
}

impl Case {
    fn used(&self, at: &[usize], node: usize) -> u64 {
        self.vms.iter().zip(at).filter(|(_, on)| **on == node).map(|(vm, _)| vm.1).sum()
    }

    fn groups_on(&self, at: &[usize], node: usize) -> [u64; 7] {
        let mut counts = [0; 7];
        self.vms
            .iter()
            .zip(at)
            .filter(|(_, on)| **on == node)
            .for_each(|(vm, _)| counts[vm.0] += 1);
        counts
    }

    fn cost(&self, at: &[usize]) -> Cost {
        let all_used = i128::from(self.vms.iter().map(|vm| vm.1).sum::<u64>());
        let all_limits = i128::from(self.limits.iter().sum::<u64>());
        let (mut broken, mut uneven) = (self.groups_on(at, 0)[3], 0);
        for (node, limit) in self.limits.iter().map(|it| i128::from(*it)).enumerate() {
            let groups = self.groups_on(at, node);
            broken += groups[0].saturating_sub(1) + groups[1] * groups[2];
            let off = i128::from(self.used(at, node)) - limit * all_used / all_limits;
            uneven += (off.abs() - limit / 20).max(0);
        }
        (broken, uneven)
    }

    fn is_legal(&self, at: &[usize], (vm, to): Move) -> bool {
        let ((group, memory), there) = (self.vms[vm], self.groups_on(at, to));
        let breaks_a_rule =
            [there[0] > 0, there[2] > 0, there[1] > 0, to == 0].get(group) == Some(&true);
        at[vm] != to && !breaks_a_rule && self.used(at, to) + memory <= self.limits[to]
    }

    /// The best cost of any layout that legal moves reach, and the fewest that reach it.
    fn brute_force(&self) -> (Cost, usize) {
        let mut distances = HashMap::from([(self.at.clone(), 0)]);
        let mut queue = VecDeque::from([self.at.clone()]);
        let mut best = (self.cost(&self.at), 0);
        while let Some(at) = queue.pop_front().filter(|_| best.0 > (0, 0)) {
            let moves = (0..at.len()).flat_map(|vm| (0..self.limits.len()).map(move |to| (vm, to)));
            for (vm, to) in moves.filter(|it| self.is_legal(&at, *it)) {
                let (mut next, distance) = (at.clone(), distances[&at] + 1);
                next[vm] = to;
                distances.entry(next.clone()).or_insert_with(|| {
                    best = best.min((self.cost(&next), distance));
                    queue.push_back(next);
                    distance
                });
            }
        }
        best
    }

    /// Makes the balancer's moves, each of which has to be legal, and counts them. Also gives `is_partial`.
    fn rebalance(&mut self, limit: usize) -> (usize, bool) {
        let mut rules = vec![SpreadRules::default(); 7];
        (rules[0].one_per_node, rules[1].apart, rules[2].apart) = (true, vec![2], vec![1]);
        let limits = self.limits.iter().enumerate();
        let hosts = Vec::from_iter(limits.map(|(node, limit)| Host {
            limit: *limit,
            used: self.used(&self.at, node),
            is_open: true,
        }));
        let vms = self.vms.iter().zip(&self.at);
        let problem = Problem {
            free: hosts.iter().map(|it| i128::from(it.limit) - i128::from(it.used)).collect(),
            hosts,
            vms: vms.map(|(&(group, memory), &node)| Vm { node, group, memory }).collect(),
            rules: &rules,
            allows: &|vm, node| self.vms[vm].0 != 3 || node != 0,
            needs: &|vm, node| Some(vec![Need { resource: node, amount: self.vms[vm].1 }]),
        };
        let Solution { moves, is_partial } = balance(&problem, limit);
        for &(vm, to) in &moves {
            assert!(self.is_legal(&self.at, (vm, to)), "{moves:?} in {self:?}");
            self.at[vm] = to;
        }
        assert_eq!(HashSet::<_>::from_iter(moves.iter().map(|it| it.0)).len(), moves.len());
        (moves.len(), is_partial)
    }
}

/// With `--nocapture`, it prints the figures of docs/nodes.md.
#[test]
fn it_comes_within_one_move_of_brute_force_and_a_second_run_moves_nothing_unless_it_says_so() {
    let (mut uneven, mut exact, mut within_one, mut second_runs) = (0, 0, 0, 0);
    for mut case in cases() {
        let ((best, fewest), before) = (case.brute_force(), case.clone());
        let (moves, is_partial) = case.rebalance(usize::MAX);
        let cost = case.cost(&case.at);
        assert!(moves == 0 || cost < before.cost(&before.at), "{before:?}");
        uneven += usize::from(fewest > 0);
        exact += usize::from(fewest > 0 && (cost, moves) == (best, fewest));
        within_one += usize::from(fewest > 0 && cost == best && moves <= fewest + 1);
        assert_eq!(case.rebalance(usize::MAX).0 > 0, is_partial, "{before:?}");
        second_runs += usize::from(is_partial);
    }
    eprintln!(
        "of {uneven} clusters to improve: {exact} as brute force, {within_one} within one move, {second_runs} with a second run"
    );
    assert!(uneven > CASES / 2 && within_one * 100 >= uneven * 99 && second_runs * 200 <= uneven);
}

#[test]
fn it_makes_no_more_moves_than_the_limit_and_none_in_vain() {
    for (limit, mut case) in (0..3).cycle().zip(cases()) {
        let before = case.cost(&case.at);
        let (moves, _) = case.rebalance(limit);
        assert!(moves <= limit && (moves == 0 || case.cost(&case.at) < before), "{case:?}");
    }
}
