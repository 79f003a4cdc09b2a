//! The nodes from best to worst, kept up to date for all batches that have the same offers.
//! Without it, each of a thousand small groups would rank every node again.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::placement::{Batch, Board, Offer, Rank};
use super::terrain::offer_of;

/// Good only while VMs are put on the board and none is lifted, so that a full node stays full.
pub struct Rankings {
    /// By the address of the offers, which batches of one terrain borrow from it.
    shared: HashMap<*const [Offer], Ranking>,
    /// The node of each VM so far, with the setup that it was the first to need.
    moves: Vec<(usize, Option<usize>)>,
}

#[derive(Default)]
struct Ranking {
    order: BTreeSet<Rank>,
    /// By offer: its entry in `order`. Empty until the first use.
    ranks: Vec<Option<Rank>>,
    /// The offers that need each setup.
    users: BTreeMap<usize, Vec<usize>>,
    /// How many of the moves it has taken in.
    moves_seen: usize,
}

impl Rankings {
    pub fn of(batches: &[Batch]) -> Self {
        let mut uses: HashMap<*const [Offer], usize> = HashMap::new();
        for batch in batches.iter().filter(|batch| batch.offers.len() > 1) {
            *uses.entry(std::ptr::from_ref(batch.offers)).or_default() += 1;
        }
        let shared = uses.into_iter().filter(|(_, batches)| *batches > 1);
        let shared = shared.map(|(offers, _)| (offers, Ranking::default())).collect();
        Self { shared, moves: Vec::new() }
    }

    pub fn note(&mut self, node: usize, paid: Option<usize>) {
        self.moves.push((node, paid));
    }

    /// The best first, and none unless several batches have these offers.
    pub fn best<'r>(
        &'r mut self,
        board: &Board,
        offers: &[Offer],
    ) -> impl Iterator<Item = Rank> + use<'r> {
        let ranking = self.shared.get_mut(&std::ptr::from_ref(offers));
        let order = ranking.map(|ranking| ranking.catch_up(board, offers, &self.moves));
        order.into_iter().flatten().copied()
    }
}

impl Ranking {
    fn catch_up(
        &mut self,
        board: &Board,
        offers: &[Offer],
        moves: &[(usize, Option<usize>)],
    ) -> &BTreeSet<Rank> {
        if self.ranks.is_empty() {
            for (index, offer) in offers.iter().enumerate() {
                if let Some(setup) = offer.setup {
                    self.users.entry(setup).or_default().push(index);
                }
            }
        }
        let missed = &moves[std::mem::replace(&mut self.moves_seen, moves.len())..];
        // Sorting anew is several times cheaper per node than moving one.
        if self.ranks.is_empty() || missed.len() > offers.len().div_ceil(4) {
            self.ranks = (0..offers.len()).map(|offer| board.common_rank(offers, offer)).collect();
            self.order = self.ranks.iter().flatten().copied().collect();
            return &self.order;
        }
        for (node, paid) in missed {
            // A base on shared storage brings the source near to every node at once.
            let nearer = paid.and_then(|setup| self.users.get(&setup)).into_iter().flatten();
            for offer in offer_of(offers, *node).into_iter().chain(nearer.copied()) {
                let fresh = board.common_rank(offers, offer);
                if let Some(stale) = std::mem::replace(&mut self.ranks[offer], fresh) {
                    self.order.remove(&stale);
                }
                self.order.extend(fresh);
            }
        }
        &self.order
    }
}
