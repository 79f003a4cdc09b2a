//! The nodes from best to worst, kept up to date for all batches that have the same offers.
//! Without it, each of a thousand small groups would rank every node again.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::occupancy::{Batch, Occupancy, Offer, Rank, offer_of};

/// A batch that finds no node among this many of the shared ranking ranks the nodes for itself.
const LEADERS_SEEN: usize = 64;

/// Valid only while VMs are added and none is removed, so that a full node stays full.
pub struct Rankings {
    /// By the address of the offers, which batches borrow from one `Candidates`.
    shared: HashMap<*const [Offer], Ranking>,
    /// The node of each VM placed so far, with the base or replica that it was the first to need.
    pub placed: Vec<(usize, Option<usize>)>,
}

#[derive(Default)]
struct Ranking {
    order: BTreeSet<Rank>,
    /// By offer: its entry in `order`. Empty until the first use.
    ranks: Vec<Option<Rank>>,
    /// The offers that need each base or replica.
    users: BTreeMap<usize, Vec<usize>>,
    /// How many entries of `Rankings::placed` it reflects.
    placed_seen: usize,
}

impl Rankings {
    pub fn of(batches: &[Batch]) -> Self {
        let mut uses: HashMap<*const [Offer], usize> = HashMap::new();
        for batch in batches.iter().filter(|batch| batch.offers.len() > 1) {
            *uses.entry(std::ptr::from_ref(batch.offers)).or_default() += 1;
        }
        let shared = uses.into_iter().filter(|(_, batches)| *batches > 1);
        let shared = shared.map(|(offers, _)| (offers, Ranking::default())).collect();
        Self { shared, placed: Vec::new() }
    }

    /// The two best nodes for a batch, if the head of a shared ranking has two without its group.
    pub fn best_two(&mut self, occupancy: &Occupancy, batch: &Batch) -> Option<(Rank, Rank)> {
        let ranking = self.shared.get_mut(&std::ptr::from_ref(batch.offers))?;
        let order = ranking.catch_up(occupancy, batch.offers, &self.placed);
        let mut open = order.iter().copied().take(LEADERS_SEEN).filter(|rank| {
            let offer = &batch.offers[rank.offer];
            occupancy.peers(batch.group, offer.node) == 0
                && occupancy.blocker(batch.group, offer).is_none()
        });
        Some((open.next()?, open.next()?))
    }
}

impl Ranking {
    fn catch_up(
        &mut self,
        occupancy: &Occupancy,
        offers: &[Offer],
        placed: &[(usize, Option<usize>)],
    ) -> &BTreeSet<Rank> {
        if self.ranks.is_empty() {
            for (index, offer) in offers.iter().enumerate() {
                if let Some(copy) = offer.copy {
                    self.users.entry(copy).or_default().push(index);
                }
            }
        }
        let missed = &placed[std::mem::replace(&mut self.placed_seen, placed.len())..];
        // Sorting again is several times cheaper per node than moving one.
        if self.ranks.is_empty() || missed.len() > offers.len().div_ceil(4) {
            self.ranks =
                (0..offers.len()).map(|offer| occupancy.common_rank(offers, offer)).collect();
            self.order = self.ranks.iter().flatten().copied().collect();
            return &self.order;
        }
        for (node, new_copy) in missed {
            // A base on shared storage brings the source near to every node at once.
            let nearer = new_copy.and_then(|copy| self.users.get(&copy)).into_iter().flatten();
            for offer in offer_of(offers, *node).into_iter().chain(nearer.copied()) {
                let fresh = occupancy.common_rank(offers, offer);
                if let Some(stale) = std::mem::replace(&mut self.ranks[offer], fresh) {
                    self.order.remove(&stale);
                }
                self.order.extend(fresh);
            }
        }
        &self.order
    }
}
