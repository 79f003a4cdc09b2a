//! Finds a node for every VM of a list of batches.
//!
//! VMs are spread evenly, the hardest to place first. If some are left over, it tries other orders,
//! then tight packing, then a bounded exhaustive search, and evens out whatever succeeded.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::occupancy::{Batch, Choice, Mode, Occupancy, Rank, Why};
use super::ranking::Rankings;

/// How often the VMs that were left over get to go first.
const REORDERINGS: usize = 3;
/// The exhaustive search gives up after looking at this many nodes, and skips larger plans.
const SEARCH_STEPS: u32 = 500_000;
const SEARCH_VMS: usize = 200;

type Heap = BinaryHeap<Reverse<Rank>>;

/// Puts one VM of a batch on its best node. `heap` carries over to the batch's next VM.
fn place_one(
    occupancy: &mut Occupancy,
    batch: &Batch,
    heap: &mut Option<Heap>,
    rankings: Option<&mut Rankings>,
    mode: Mode,
) -> Option<Choice> {
    let fits = |offer: usize| occupancy.blocker(batch.group, &batch.offers[offer]).is_none();
    if let Some(previous) = batch.previous.filter(|offer| mode == Mode::Spread && fits(*offer)) {
        return Some(occupancy.put(batch, previous, Why::Previous));
    }
    let shared = rankings.filter(|_| heap.is_none());
    if let Some((winner, second)) = shared.and_then(|it| it.best_two(occupancy, batch)) {
        return Some(occupancy.put(batch, winner.offer, Why::of(winner, Some(second), mode)));
    }
    let heap = heap.get_or_insert_with(|| {
        (0..batch.offers.len()).map(|offer| Reverse(occupancy.rank(batch, offer, mode))).collect()
    });
    // Ranks go stale as VMs are placed, and a node that is full stays full.
    let mut best = || loop {
        let Reverse(stored) = heap.pop()?;
        if fits(stored.offer) {
            match occupancy.rank(batch, stored.offer, mode) {
                fresh if fresh <= stored => return Some(fresh),
                fresh => heap.push(Reverse(fresh)),
            }
        }
    };
    let (winner, second) = (best()?, best());
    let choice = occupancy.put(batch, winner.offer, Why::of(winner, second, mode));
    heap.extend(second.into_iter().chain([occupancy.rank(batch, winner.offer, mode)]).map(Reverse));
    Some(choice)
}

pub struct Outcome<'a> {
    pub occupancy: Occupancy<'a>,
    /// By batch; fewer than its count when the rest found no node.
    pub choices: Vec<Vec<Choice>>,
}

impl<'a> Outcome<'a> {
    fn empty(occupancy: &Occupancy<'a>, batches: &[Batch]) -> Self {
        Self { occupancy: occupancy.clone(), choices: vec![Vec::new(); batches.len()] }
    }

    fn placed(&self) -> usize {
        self.choices.iter().map(Vec::len).sum()
    }

    /// Places one VM after another, with the batches in this `order`, and never backtracks.
    fn greedy(occupancy: &Occupancy<'a>, batches: &[Batch], order: &[usize], mode: Mode) -> Self {
        let mut outcome = Self::empty(occupancy, batches);
        let mut heaps = vec![None; batches.len()];
        let mut rankings = (mode == Mode::Spread).then(|| Rankings::of(batches));
        for index in sequence(occupancy, batches, order) {
            let (batch, heap) = (&batches[index], &mut heaps[index]);
            let choice = place_one(&mut outcome.occupancy, batch, heap, rankings.as_mut(), mode);
            if let (Some(rankings), Some(choice)) = (&mut rankings, &choice) {
                let taken = &batch.offers[choice.offer];
                let new_copy = taken.copy.filter(|copy| outcome.occupancy.copy_users[*copy] == 1);
                rankings.placed.push((taken.node, new_copy));
            }
            outcome.choices[index].extend(choice);
            if outcome.choices[index].len() == batch.count {
                heaps[index] = None;
            }
        }
        outcome
    }

    /// Depth first. VMs of a batch are alike, so each starts at the offer of the one before it.
    fn search(&mut self, batches: &[Batch], sequence: &[usize], steps: &mut u32) -> bool {
        let Some((&index, rest)) = sequence.split_first() else { return true };
        let batch = &batches[index];
        let first = self.choices[index].last().map_or(0, |choice| choice.offer);
        for offer in first..batch.offers.len() {
            let Some(left) = steps.checked_sub(1) else { return false };
            *steps = left;
            if self.occupancy.blocker(batch.group, &batch.offers[offer]).is_none() {
                let choice = self.occupancy.put(batch, offer, Why::Packed);
                self.choices[index].push(choice);
                if self.search(batches, rest, steps) {
                    return true;
                }
                self.choices[index].pop();
                self.occupancy.remove(batch, &choice);
            }
        }
        false
    }

    /// Spreads each batch again over the room that the others leave it.
    fn even_out(mut self, batches: &[Batch]) -> Self {
        for (batch, choices) in batches.iter().zip(&mut self.choices) {
            choices.iter().for_each(|choice| self.occupancy.remove(batch, choice));
            let mut heap = None;
            let again = (0..batch.count).map_while(|_| {
                place_one(&mut self.occupancy, batch, &mut heap, None, Mode::Spread)
            });
            let again: Vec<_> = again.collect();
            if again.len() == batch.count {
                *choices = again;
            } else {
                again.iter().for_each(|choice| self.occupancy.remove(batch, choice));
                for choice in choices {
                    *choice = self.occupancy.put(batch, choice.offer, Why::Packed);
                }
            }
        }
        self
    }
}

/// A node for every VM, or else the attempt that placed the most.
pub fn solve<'a>(occupancy: &Occupancy<'a>, batches: &[Batch]) -> Outcome<'a> {
    let total: usize = batches.iter().map(|batch| batch.count).sum();
    let mut hardest_first: Vec<_> = (0..batches.len()).collect();
    hardest_first.sort_by_key(|index| {
        let batch = &batches[*index];
        let memory = batch.offers.first().and_then(|it| it.needs.first()).map(|need| need.amount);
        let free_to_move = batch.offers.len() > 1;
        let may_stack = !occupancy.rules[batch.group].one_per_node;
        (free_to_move, batch.previous.is_none(), batch.offers.len(), may_stack, Reverse(memory))
    });

    let mut best = Outcome::empty(occupancy, batches);
    for mode in [Mode::Spread, Mode::Pack] {
        let mut order = hardest_first.clone();
        for _ in 0..=REORDERINGS {
            let outcome = Outcome::greedy(occupancy, batches, &order, mode);
            if outcome.placed() == total {
                return if mode == Mode::Pack { outcome.even_out(batches) } else { outcome };
            }
            let before = order.clone();
            order.sort_by_key(|index| outcome.choices[*index].len() == batches[*index].count);
            if outcome.placed() > best.placed() {
                best = outcome;
            }
            if order == before {
                break;
            }
        }
    }
    // With one batch, greedy is exact.
    if total <= SEARCH_VMS && batches.len() > 1 {
        let mut outcome = Outcome::empty(occupancy, batches);
        let sequence = sequence(occupancy, batches, &hardest_first);
        if outcome.search(batches, &sequence, &mut { SEARCH_STEPS }) {
            return outcome.even_out(batches);
        }
    }
    best
}

/// The batch index of each VM, batch after batch. Groups that must keep apart are interleaved
/// instead, or the first would spread over every node and leave the others none.
fn sequence(occupancy: &Occupancy, batches: &[Batch], order: &[usize]) -> Vec<usize> {
    let interleaves =
        |batch: &Batch| batch.offers.len() > 1 && !occupancy.rules[batch.group].apart.is_empty();
    let first_interleaved = order.iter().position(|index| interleaves(&batches[*index]));
    let mut vms = Vec::new();
    for (position, &index) in order.iter().enumerate() {
        let batch = &batches[index];
        let position = first_interleaved.filter(|_| interleaves(batch)).unwrap_or(position);
        vms.extend((0..batch.count).map(|nth| (position, nth * 1_000_000 / batch.count, index)));
    }
    vms.sort_by_key(|(position, progress, _)| (*position, *progress));
    vms.into_iter().map(|(.., index)| index).collect()
}
