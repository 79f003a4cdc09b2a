//! Chooses a node for each VM. It knows only numbers: nodes, groups and resources are indexes.
//!
//! VMs are spread evenly, the hardest to place first. If some are left over, it tries other orders,
//! then tight packing, then a bounded exhaustive search, and evens out whatever succeeded.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};

use super::capacity::{Ledger, Need};
use super::ranking::Rankings;

/// How often the VMs that were left over get to go first.
const REORDERINGS: usize = 3;
/// The exhaustive search gives up after looking at this many nodes, and skips larger plans.
const SEARCH_STEPS: u32 = 500_000;
const SEARCH_VMS: usize = 200;
/// A batch that finds no place among so many of the common ranking ranks the nodes for itself.
const LEADERS_SEEN: usize = 64;

/// What a VM would take on one node.
pub struct Offer {
    pub node: usize,
    /// Memory first.
    pub needs: Vec<Need>,
    /// A base or replica that has to be made first: an index into `Board::setups`.
    pub setup: Option<usize>,
    /// The source is on this node, or as good as.
    pub near: bool,
}

/// VMs that are alike in all that matters here.
pub struct Batch<'a> {
    pub group: usize,
    pub count: usize,
    pub offers: &'a [Offer],
    /// The offer of the node they were on before.
    pub previous: Option<usize>,
}

#[derive(Default)]
pub struct Rules {
    pub one_per_node: bool,
    /// Holds both ways.
    pub apart: Vec<usize>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Why {
    Only,
    Previous,
    FewestPeers,
    LeastLoaded,
    HasSource,
    First,
    Packed,
}

impl Why {
    fn of(winner: Rank, second: Option<Rank>, mode: Mode) -> Self {
        match second {
            None => Self::Only,
            Some(_) if mode == Mode::Pack => Self::Packed,
            Some(second) if winner.peers < second.peers => Self::FewestPeers,
            Some(second) if winner.band == second.band && !winner.far && second.far => {
                Self::HasSource
            }
            Some(second) if winner.load < second.load => Self::LeastLoaded,
            Some(_) => Self::First,
        }
    }
}

#[derive(Clone, Copy)]
pub struct Choice {
    pub offer: usize,
    pub why: Why,
    /// As they were before this VM.
    pub peers: u32,
    pub memory_room: i128,
}

pub enum Blocker {
    Spread,
    Apart(usize),
    /// With all that would be needed of it.
    Short(Need),
}

/// The cluster as VMs are put on it.
#[derive(Clone)]
pub struct Board<'a> {
    ledger: &'a Ledger<'a>,
    rules: &'a [Rules],
    setups: &'a [Vec<Need>],
    pub room: Vec<i128>,
    /// By node, then group.
    peers: Vec<BTreeMap<usize, u32>>,
    setup_users: Vec<u32>,
}

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    Spread,
    Pack,
}

/// Lowest wins.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank {
    peers: u32,
    /// Loads within a tenth of a node count as equal, so a small difference causes no copy.
    band: i128,
    far: bool,
    load: i128,
    pub offer: usize,
}

type Heap = BinaryHeap<Reverse<Rank>>;

impl<'a> Board<'a> {
    pub fn new(ledger: &'a Ledger<'a>, rules: &'a [Rules], setups: &'a [Vec<Need>]) -> Self {
        Self {
            ledger,
            rules,
            setups,
            room: ledger.resources.iter().map(|resource| resource.room).collect(),
            peers: vec![BTreeMap::new(); ledger.loads.len()],
            setup_users: vec![0; setups.len()],
        }
    }

    /// Counts a VM whose resources the ledger already has.
    pub fn seat(&mut self, group: usize, node: usize) {
        *self.peers[node].entry(group).or_default() += 1;
    }

    fn peers(&self, group: usize, node: usize) -> u32 {
        self.peers[node].get(&group).copied().unwrap_or(0)
    }

    /// The offer's needs, and those of its setup unless another VM has paid for that.
    fn bill<'o>(&self, offer: &'o Offer) -> impl Iterator<Item = &'o Need> + Clone + use<'o>
    where
        'a: 'o,
    {
        let unpaid = offer.setup.filter(|setup| self.setup_users[*setup] == 0);
        let setup: &'o [Need] = unpaid.map_or(&[], |setup| &self.setups[setup]);
        offer.needs.iter().chain(setup)
    }

    pub fn blocker(&self, group: usize, offer: &Offer) -> Option<Blocker> {
        let rules = &self.rules[group];
        if rules.one_per_node && self.peers(group, offer.node) > 0 {
            return Some(Blocker::Spread);
        }
        if let Some(other) = rules.apart.iter().find(|other| self.peers(**other, offer.node) > 0) {
            return Some(Blocker::Apart(*other));
        }
        self.shortage(offer).map(Blocker::Short)
    }

    fn shortage(&self, offer: &Offer) -> Option<Need> {
        let bill = self.bill(offer);
        bill.clone().find_map(|(resource, _)| {
            let same = bill.clone().filter(|(other, _)| other == resource);
            let total = same.fold(0, |sum: u64, (_, amount)| sum.saturating_add(*amount));
            let short = total > 0 && i128::from(total) > self.room[*resource];
            short.then_some((*resource, total))
        })
    }

    fn put(&mut self, batch: &Batch, offer: usize, why: Why) -> Choice {
        let taken = &batch.offers[offer];
        let memory_room = self.room[Ledger::memory(taken.node)];
        let choice = Choice { offer, why, peers: self.peers(batch.group, taken.node), memory_room };
        for (resource, amount) in self.bill(taken) {
            self.room[*resource] -= i128::from(*amount);
        }
        if let Some(setup) = taken.setup {
            self.setup_users[setup] += 1;
        }
        self.seat(batch.group, taken.node);
        choice
    }

    fn lift(&mut self, batch: &Batch, choice: &Choice) {
        let taken = &batch.offers[choice.offer];
        self.peers[taken.node].entry(batch.group).and_modify(|peers| *peers -= 1);
        if let Some(setup) = taken.setup {
            self.setup_users[setup] -= 1;
        }
        for (resource, amount) in self.bill(taken) {
            self.room[*resource] += i128::from(*amount);
        }
    }

    fn rank(&self, batch: &Batch, offer: usize, mode: Mode) -> Rank {
        let peers = self.peers(batch.group, batch.offers[offer].node);
        if mode == Mode::Pack {
            // A group that others must keep away from should claim as few nodes as it can.
            let claims = peers == 0 && !self.rules[batch.group].apart.is_empty();
            let band = self.memory_left(&batch.offers[offer]);
            return Rank { peers: claims.into(), band, far: false, load: 0, offer };
        }
        Rank { peers, ..self.rank_by_load(batch.offers, offer) }
    }

    fn memory_left(&self, offer: &Offer) -> i128 {
        let needed = offer.needs.first().map_or(0, |(_, bytes)| i128::from(*bytes));
        self.room[Ledger::memory(offer.node)] - needed
    }

    fn rank_by_load(&self, offers: &[Offer], offer: usize) -> Rank {
        let Offer { node, setup, near, .. } = &offers[offer];
        let limit = i128::from(self.ledger.resources[Ledger::memory(*node)].limit.max(1));
        let load = (limit - self.memory_left(&offers[offer])) * 1_000_000 / limit;
        let copied = setup.is_some_and(|setup| self.setup_users[setup] > 0);
        Rank { peers: 0, band: load / 100_000, far: !near && !copied, load, offer }
    }

    /// Its rank for any group that has no VM on its node. Unset when the node lacks room.
    pub fn common_rank(&self, offers: &[Offer], offer: usize) -> Option<Rank> {
        self.shortage(&offers[offer]).is_none().then(|| self.rank_by_load(offers, offer))
    }

    /// The two best nodes for a batch, if the head of the common ranking has two without its group.
    fn leaders(&self, batch: &Batch, rankings: &mut Rankings) -> Option<(Rank, Rank)> {
        let mut open = rankings.best(self, batch.offers).take(LEADERS_SEEN).filter(|rank| {
            let offer = &batch.offers[rank.offer];
            self.peers(batch.group, offer.node) == 0 && self.blocker(batch.group, offer).is_none()
        });
        Some((open.next()?, open.next()?))
    }

    /// Puts one VM of a batch on its best node. `heap` carries over to the batch's next VM.
    fn place(
        &mut self,
        batch: &Batch,
        heap: &mut Option<Heap>,
        rankings: Option<&mut Rankings>,
        mode: Mode,
    ) -> Option<Choice> {
        let fits =
            |board: &Self, offer: usize| board.blocker(batch.group, &batch.offers[offer]).is_none();
        if let Some(previous) =
            batch.previous.filter(|offer| mode == Mode::Spread && fits(self, *offer))
        {
            return Some(self.put(batch, previous, Why::Previous));
        }
        if let Some((winner, second)) =
            rankings.filter(|_| heap.is_none()).and_then(|rankings| self.leaders(batch, rankings))
        {
            return Some(self.put(batch, winner.offer, Why::of(winner, Some(second), mode)));
        }
        let heap = heap.get_or_insert_with(|| {
            (0..batch.offers.len()).map(|offer| Reverse(self.rank(batch, offer, mode))).collect()
        });
        // Ranks go stale as VMs are placed, and a node that is full stays full.
        let mut best = || loop {
            let Reverse(stored) = heap.pop()?;
            if fits(self, stored.offer) {
                match self.rank(batch, stored.offer, mode) {
                    fresh if fresh <= stored => return Some(fresh),
                    fresh => heap.push(Reverse(fresh)),
                }
            }
        };
        let (winner, second) = (best()?, best());
        let choice = self.put(batch, winner.offer, Why::of(winner, second, mode));
        heap.extend(second.into_iter().chain([self.rank(batch, winner.offer, mode)]).map(Reverse));
        Some(choice)
    }
}

pub struct Outcome<'a> {
    pub board: Board<'a>,
    /// By batch; fewer than its count when the rest found no node.
    pub choices: Vec<Vec<Choice>>,
}

impl<'a> Outcome<'a> {
    fn empty(board: &Board<'a>, batches: &[Batch]) -> Self {
        Self { board: board.clone(), choices: vec![Vec::new(); batches.len()] }
    }

    fn placed(&self) -> usize {
        self.choices.iter().map(Vec::len).sum()
    }

    /// Places one VM of the batch at each turn.
    fn greedy(
        board: &Board<'a>,
        batches: &[Batch],
        turns: impl Iterator<Item = usize>,
        mode: Mode,
    ) -> Self {
        let mut outcome = Self::empty(board, batches);
        let mut heaps = vec![None; batches.len()];
        let mut rankings = (mode == Mode::Spread).then(|| Rankings::of(batches));
        for index in turns {
            let batch = &batches[index];
            let choice = outcome.board.place(batch, &mut heaps[index], rankings.as_mut(), mode);
            if let (Some(rankings), Some(choice)) = (&mut rankings, &choice) {
                let taken = &batch.offers[choice.offer];
                let paid = taken.setup.filter(|setup| outcome.board.setup_users[*setup] == 1);
                rankings.note(taken.node, paid);
            }
            outcome.choices[index].extend(choice);
            if outcome.choices[index].len() == batch.count {
                heaps[index] = None;
            }
        }
        outcome
    }

    /// Depth first. VMs of a batch are alike, so each starts at the offer of the one before it.
    fn search(&mut self, batches: &[Batch], turns: &[usize], steps: &mut u32) -> bool {
        let Some((&index, rest)) = turns.split_first() else { return true };
        let batch = &batches[index];
        let first = self.choices[index].last().map_or(0, |choice| choice.offer);
        for offer in first..batch.offers.len() {
            let Some(left) = steps.checked_sub(1) else { return false };
            *steps = left;
            if self.board.blocker(batch.group, &batch.offers[offer]).is_none() {
                let choice = self.board.put(batch, offer, Why::Packed);
                self.choices[index].push(choice);
                if self.search(batches, rest, steps) {
                    return true;
                }
                self.choices[index].pop();
                self.board.lift(batch, &choice);
            }
        }
        false
    }

    /// Spreads each batch again over the room that the others leave it.
    fn even_out(mut self, batches: &[Batch]) -> Self {
        for (batch, choices) in batches.iter().zip(&mut self.choices) {
            choices.iter().for_each(|choice| self.board.lift(batch, choice));
            let mut heap = None;
            let again = (0..batch.count)
                .map_while(|_| self.board.place(batch, &mut heap, None, Mode::Spread));
            let again: Vec<_> = again.collect();
            if again.len() == batch.count {
                *choices = again;
            } else {
                again.iter().for_each(|choice| self.board.lift(batch, choice));
                for choice in choices {
                    *choice = self.board.put(batch, choice.offer, Why::Packed);
                }
            }
        }
        self
    }
}

/// A place for every VM, or else the attempt that placed most.
pub fn solve<'a>(board: &Board<'a>, batches: &[Batch]) -> Outcome<'a> {
    let total: usize = batches.iter().map(|batch| batch.count).sum();
    let mut hardest_first: Vec<_> = (0..batches.len()).collect();
    hardest_first.sort_by_key(|index| {
        let batch = &batches[*index];
        let memory = batch.offers.first().and_then(|offer| offer.needs.first()).map(|need| need.1);
        let free_to_move = batch.offers.len() > 1;
        let may_stack = !board.rules[batch.group].one_per_node;
        (free_to_move, batch.previous.is_none(), batch.offers.len(), may_stack, Reverse(memory))
    });

    let mut best = Outcome::empty(board, batches);
    for mode in [Mode::Spread, Mode::Pack] {
        let mut order = hardest_first.clone();
        for _ in 0..=REORDERINGS {
            let outcome =
                Outcome::greedy(board, batches, turns(board, batches, &order).into_iter(), mode);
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
        let mut outcome = Outcome::empty(board, batches);
        if outcome.search(batches, &turns(board, batches, &hardest_first), &mut { SEARCH_STEPS }) {
            return outcome.even_out(batches);
        }
    }
    best
}

/// One turn per VM, batch after batch. Groups that must keep apart take turns in step instead,
/// or the first would spread over every node and leave the others none.
fn turns(board: &Board, batches: &[Batch], order: &[usize]) -> Vec<usize> {
    let in_step =
        |batch: &Batch| batch.offers.len() > 1 && !board.rules[batch.group].apart.is_empty();
    let first_in_step = order.iter().position(|index| in_step(&batches[*index]));
    let mut turns = Vec::new();
    for (position, &index) in order.iter().enumerate() {
        let batch = &batches[index];
        let position = first_in_step.filter(|_| in_step(batch)).unwrap_or(position);
        turns.extend((0..batch.count).map(|nth| (position, nth * 1_000_000 / batch.count, index)));
    }
    turns.sort_by_key(|(position, progress, _)| (*position, *progress));
    turns.into_iter().map(|(.., index)| index).collect()
}
