//! Finds few moves that mend the placement rules, and then even out memory. Nodes, groups and VMs are indexes.
//!
//! A descent makes the best move, or on a small cluster pair of moves, until none helps. A bounded
//! breadth-first search then looks for a shorter or better way. Only what the descent can improve is
//! moved at all, and every answer ends with a descent, so the next run finds nothing to do unless this
//! answer `is_partial`.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashSet};

use crate::plan::placement::{Need, SpreadRules};

/// A node is even within this share of its memory from the cluster's mean.
pub const TOLERANCE_PERCENT: i128 = 5;
/// Pairs of moves and the search are tried where there are no more single moves than this.
const SMALL: usize = 400;
const SEARCH_STATES: usize = 20_000;
/// How many of the fullest and the emptiest nodes are looked at first.
const WINDOW: usize = 8;

pub struct Host {
    /// The memory that may be reserved, and that is.
    pub limit: u64,
    pub used: u64,
    /// It takes VMs, and counts for the mean.
    pub is_open: bool,
}

pub struct Vm {
    pub node: usize,
    pub group: usize,
    pub memory: u64,
}

pub struct Problem<'a> {
    pub hosts: Vec<Host>,
    pub vms: Vec<Vm>,
    pub rules: &'a [SpreadRules],
    /// What is left of each resource.
    pub free: Vec<i128>,
    /// Whether a VM's `nodes` or `node` let it be on a node.
    pub allows: &'a dyn Fn(usize, usize) -> bool,
    /// What a VM takes on a node, its own included. `None` if it cannot get there.
    pub needs: &'a dyn Fn(usize, usize) -> Option<Vec<Need>>,
}

/// A VM and its next node.
pub type Move = (usize, usize);

/// How badly the rules are broken, and then the bytes by which nodes are uneven.
type Cost = (u64, i128);

#[derive(Clone)]
struct State<'a> {
    problem: &'a Problem<'a>,
    at: Vec<usize>,
    used: Vec<i128>,
    free: Vec<i128>,
    /// The number of VMs by node and group.
    peers: Vec<BTreeMap<usize, u64>>,
    broken: u64,
    /// Over the open nodes.
    all_used: i128,
    all_limits: i128,
}

impl<'a> State<'a> {
    fn new(problem: &'a Problem<'a>) -> Self {
        let open = || problem.hosts.iter().filter(|host| host.is_open);
        let mut state = Self {
            problem,
            at: problem.vms.iter().map(|vm| vm.node).collect(),
            used: problem.hosts.iter().map(|host| host.used.into()).collect(),
            free: problem.free.clone(),
            peers: vec![BTreeMap::new(); problem.hosts.len()],
            broken: 0,
            all_used: open().map(|host| i128::from(host.used)).sum(),
            all_limits: open().map(|host| i128::from(host.limit)).sum::<i128>().max(1),
        };
        for (index, vm) in problem.vms.iter().enumerate() {
            state.broken += state.conflicts(index, vm.node, 0);
            *state.peers[vm.node].entry(vm.group).or_default() += 1;
        }
        state
    }

    /// What a VM on `node` adds to the broken rules. `own` is 1 if it is counted among the peers there.
    fn conflicts(&self, vm: usize, node: usize, own: u64) -> u64 {
        let group = self.problem.vms[vm].group;
        let peers = |group: &usize| self.peers[node].get(group).copied().unwrap_or(0);
        let SpreadRules { one_per_node, apart } = &self.problem.rules[group];
        u64::from(!(self.problem.allows)(vm, node))
            + u64::from(*one_per_node && peers(&group) > own)
            + apart.iter().map(peers).sum::<u64>()
    }

    /// How far a node would be above the mean with `used` bytes.
    fn surplus(&self, node: usize, used: i128) -> i128 {
        used - i128::from(self.problem.hosts[node].limit) * self.all_used / self.all_limits
    }

    fn excess(&self, node: usize, used: i128) -> i128 {
        let host = &self.problem.hosts[node];
        let beyond =
            self.surplus(node, used).abs() - i128::from(host.limit) * TOLERANCE_PERCENT / 100;
        if host.is_open { beyond.max(0) } else { 0 }
    }

    fn cost(&self) -> Cost {
        (
            self.broken,
            self.used.iter().enumerate().map(|(node, used)| self.excess(node, *used)).sum(),
        )
    }

    /// No move may break a rule, even for a while. A closed node gives up only VMs that break one.
    fn can(&self, (vm, to): Move) -> bool {
        let (from, hosts) = (self.at[vm], &self.problem.hosts);
        let has_room = |needs: Vec<Need>| {
            let total = |resource| {
                needs
                    .iter()
                    .filter(|it| it.resource == resource)
                    .map(|it| i128::from(it.amount))
                    .sum::<i128>()
            };
            needs
                .iter()
                .all(|need| need.amount == 0 || total(need.resource) <= self.free[need.resource])
        };
        from != to
            && hosts[to].is_open
            && (hosts[from].is_open || self.conflicts(vm, from, 1) > 0)
            && self.conflicts(vm, to, 0) == 0
            && (self.problem.needs)(vm, to).is_some_and(has_room)
    }

    /// Returns the move that undoes it.
    fn apply(&mut self, (vm, to): Move) -> Move {
        let (from, Vm { group, memory, .. }) = (self.at[vm], &self.problem.vms[vm]);
        self.broken = self.broken + self.conflicts(vm, to, 0) - self.conflicts(vm, from, 1);
        for (node, sign) in [(from, -1_i8), (to, 1)] {
            let peers = self.peers[node].entry(*group).or_default();
            *peers = peers.saturating_add_signed(sign.into());
            let sign = i128::from(sign);
            self.used[node] += sign * i128::from(*memory);
            self.all_used +=
                sign * i128::from(*memory) * i128::from(self.problem.hosts[node].is_open);
            for need in (self.problem.needs)(vm, node).unwrap_or_default() {
                self.free[need.resource] -= sign * i128::from(need.amount);
            }
        }
        self.at[vm] = to;
        (vm, from)
    }

    /// Lowest is best: the most excess removed, then the fewest peers met, then the two nodes closest.
    fn rank(&self, (vm, to): Move) -> (i128, u64, i128, Move) {
        let (from, Vm { group, memory, .. }) = (self.at[vm], &self.problem.vms[vm]);
        let after = [
            (from, self.used[from] - i128::from(*memory)),
            (to, self.used[to] + i128::from(*memory)),
        ];
        let change = after
            .iter()
            .map(|(node, used)| self.excess(*node, *used) - self.excess(*node, self.used[*node]));
        let distance = after.iter().map(|(node, used)| self.surplus(*node, *used).abs());
        (
            change.sum(),
            self.peers[to].get(group).copied().unwrap_or(0),
            distance.max().unwrap_or(0),
            (vm, to),
        )
    }

    fn best_of(&self, moves: impl Iterator<Item = Move>, must_even_out: bool) -> Option<Move> {
        let ranked = moves.filter(|(vm, to)| self.at[*vm] != *to).map(|it| self.rank(it));
        let mut ranked =
            Vec::from_iter(ranked.filter(|(change, ..)| !must_even_out || *change < 0));
        ranked.sort_unstable();
        ranked.into_iter().map(|(.., it)| it).find(|it| self.can(*it))
    }

    fn best_move(&self, may_move: &dyn Fn(usize) -> bool) -> Option<Move> {
        let hosts = &self.problem.hosts;
        let movable = || (0..self.at.len()).filter(|vm| may_move(*vm));
        let mut open = Vec::from_iter((0..hosts.len()).filter(|node| hosts[*node].is_open));
        open.sort_by_key(|node| self.surplus(*node, self.used[*node]));

        let offences = movable()
            .filter(|_| self.broken > 0)
            .map(|vm| (Reverse(self.conflicts(vm, self.at[vm], 1)), vm));
        let mut offenders =
            Vec::from_iter(offences.filter(|(Reverse(conflicts), _)| *conflicts > 0));
        offenders.sort_unstable();
        let mut alike =
            offenders.chunk_by(|a, b| a.0 == b.0).flat_map(|alike| alike.chunks(2 * WINDOW));
        let mend = alike.find_map(|vms| {
            self.best_of(vms.iter().flat_map(|(_, vm)| open.iter().map(|to| (*vm, *to))), false)
        });
        if mend.is_some() || self.cost().1 == 0 {
            return mend;
        }
        let mut widths =
            std::iter::successors(Some(WINDOW), |width| (*width < open.len()).then_some(width * 4));
        widths.find_map(|width| {
            let fullest = HashSet::<_>::from_iter(open.iter().rev().take(width));
            let vms = movable().filter(|vm| fullest.contains(&self.at[*vm]));
            self.best_of(vms.flat_map(|vm| open.iter().take(width).map(move |to| (vm, *to))), true)
        })
    }

    fn is_small(&self) -> bool {
        self.at.len() * self.used.len() <= SMALL
    }

    fn all_moves(&self, may_move: &dyn Fn(usize) -> bool) -> Vec<Move> {
        let vms = (0..self.at.len()).filter(|vm| may_move(*vm));
        vms.flat_map(|vm| (0..self.used.len()).map(move |to| (vm, to)))
            .filter(|it| self.can(*it))
            .collect()
    }

    /// Two moves that help together, as when the first makes room for the second.
    fn best_pair(&mut self, may_move: &dyn Fn(usize) -> bool) -> Option<[Move; 2]> {
        let (mut least, mut best) = (self.cost(), None);
        if least == (0, 0) || !self.is_small() {
            return None;
        }
        for first in self.all_moves(may_move) {
            let undo = self.apply(first);
            for second in self.all_moves(&|vm| vm != first.0 && may_move(vm)) {
                let undo = self.apply(second);
                if self.cost() < least {
                    (least, best) = (self.cost(), Some([first, second]));
                }
                self.apply(undo);
            }
            self.apply(undo);
        }
        best
    }

    /// Goes on from `moves`, which it has made, to at most `limit`. With `again`, a VM may move twice.
    fn descend(&mut self, mut moves: Vec<Move>, limit: usize, again: bool) -> Vec<Move> {
        let mut moved = HashSet::<_>::from_iter(moves.iter().map(|(vm, _)| *vm));
        while moves.len() < limit {
            let may_move = |vm| again || !moved.contains(&vm);
            let single = self.best_move(&may_move).map(|it| vec![it]);
            let next = single.or_else(|| {
                self.best_pair(&may_move).filter(|_| moves.len() + 2 <= limit).map(Vec::from)
            });
            let Some(next) = next else { break };
            for step in next {
                self.apply(step);
                moved.insert(step.0);
                moves.push(step);
            }
        }
        moves
    }

    /// The shortest way to the best state among the nearest few thousand.
    fn search(&self, limit: usize) -> Vec<Move> {
        let (mut ways, mut seen) = (vec![Vec::new()], HashSet::from([self.at.clone()]));
        let (mut state, mut best, mut next) = (self.clone(), (self.cost(), 0), 0);
        while next < ways.len()
            && ways.len() < SEARCH_STATES
            && best.0 > (0, 0)
            && ways[next].len() < limit
        {
            let way: Vec<Move> = ways[next].clone();
            let undos = Vec::from_iter(way.iter().map(|step| state.apply(*step)));
            for step in state.all_moves(&|vm| way.iter().all(|(moved, _)| *moved != vm)) {
                let undo = state.apply(step);
                if seen.insert(state.at.clone()) {
                    best = best.min((state.cost(), ways.len()));
                    ways.push([&way[..], &[step]].concat());
                }
                state.apply(undo);
            }
            undos.into_iter().rev().for_each(|undo| _ = state.apply(undo));
            next += 1;
        }
        ways.swap_remove(best.1)
    }

    /// One move for each VM that is elsewhere in `end`, in an order in which each can be made.
    fn way_to(&self, end: &Self, order: &[Move]) -> Option<Vec<Move>> {
        let (mut state, mut way) = (self.clone(), Vec::new());
        while state.at != end.at {
            let before = way.len();
            for step in order.iter().map(|(vm, _)| (*vm, end.at[*vm])) {
                if state.can(step) {
                    state.apply(step);
                    way.push(step);
                }
            }
            if way.len() == before {
                return None;
            }
        }
        Some(way)
    }

    /// `first`, and then a descent. VMs that would have to wait for each other in a ring move in a later run.
    fn after(&self, first: &[Move], limit: usize) -> (Cost, Vec<Move>) {
        let mut start = self.clone();
        first.iter().for_each(|step| _ = start.apply(*step));
        let mut end = start.clone();
        let moves = end.descend(first.to_vec(), limit, true);
        if let Some(way) = self.way_to(&end, &moves) {
            return (end.cost(), way);
        }
        let moves = start.descend(first.to_vec(), limit, false);
        (start.cost(), moves)
    }
}

pub struct Solution {
    /// Each of another VM, in an order in which every one has room and breaks no rule.
    pub moves: Vec<Move>,
    /// Another run would do more: the limit is reached, or a VM has to move twice to let another past.
    pub is_partial: bool,
}

pub fn balance(problem: &Problem, limit: usize) -> Solution {
    let mut state = State::new(problem);
    let mut best = state.after(&[], limit);
    if !best.1.is_empty() && state.is_small() {
        let searched = state.after(&state.search(limit), limit);
        best = std::cmp::min_by_key(best, searched, |(cost, moves)| (*cost, moves.len()));
    }
    best.1.iter().for_each(|step| _ = state.apply(*step));
    Solution { is_partial: !state.descend(Vec::new(), 2, true).is_empty(), moves: best.1 }
}

#[cfg(test)]
mod tests;
