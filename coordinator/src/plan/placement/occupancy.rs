//! The solver's state: which VMs are on which node, and what is left there. Nodes, groups and
//! resources are plain indexes.

use std::collections::BTreeMap;

use super::capacity::{Capacity, Need};

/// What a VM would take on one node.
#[derive(Clone)]
pub struct Offer {
    pub node: usize,
    /// Memory first.
    pub needs: Vec<Need>,
    /// A base or replica that has to be made first: an index into `Occupancy::copy_needs`.
    pub copy: Option<usize>,
    /// The source is on this node, or on storage that it shares.
    pub has_source: bool,
}

pub fn offer_of(offers: &[Offer], node: usize) -> Option<usize> {
    offers.binary_search_by_key(&node, |offer| offer.node).ok()
}

/// VMs that are interchangeable for placement.
pub struct Batch<'a> {
    pub group: usize,
    pub count: usize,
    pub offers: &'a [Offer],
    /// The offer of the node that they were on before they went missing.
    pub previous: Option<usize>,
}

#[derive(Clone, Default)]
pub struct SpreadRules {
    pub one_per_node: bool,
    /// The groups that it shares no node with. The relation is symmetric.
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
    pub fn of(winner: Rank, second: Option<Rank>, mode: Mode) -> Self {
        match second {
            None => Self::Only,
            Some(_) if mode == Mode::Pack => Self::Packed,
            Some(second) if winner.peers < second.peers => Self::FewestPeers,
            Some(second) if winner.band == second.band && !winner.remote && second.remote => {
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
    /// This and `free_memory` are as they were before the VM was placed.
    pub peers: u32,
    pub free_memory: i128,
}

pub enum Blocker {
    Spread,
    Apart(usize),
    /// The resource that is short, with the total needed of it.
    Short(Need),
}

#[derive(Clone)]
pub struct Occupancy<'a> {
    capacity: &'a Capacity<'a>,
    pub rules: &'a [SpreadRules],
    copy_needs: &'a [Vec<Need>],
    pub free: Vec<i128>,
    /// The number of VMs by node, then group.
    peers: Vec<BTreeMap<usize, u32>>,
    /// How many placed VMs use each of `copy_needs`.
    pub copy_users: Vec<u32>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    Spread,
    Pack,
}

/// Lowest wins.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank {
    peers: u32,
    /// Loads within a tenth of a node count as equal, so a small difference causes no copy.
    band: i128,
    /// The source would have to be copied to the node.
    remote: bool,
    load: i128,
    pub offer: usize,
}

impl<'a> Occupancy<'a> {
    pub fn new(
        capacity: &'a Capacity<'a>,
        rules: &'a [SpreadRules],
        copy_needs: &'a [Vec<Need>],
    ) -> Self {
        Self {
            capacity,
            rules,
            copy_needs,
            free: capacity.resources.iter().map(|resource| resource.free).collect(),
            peers: vec![BTreeMap::new(); capacity.loads.len()],
            copy_users: vec![0; copy_needs.len()],
        }
    }

    /// Counts a VM whose resources are already reserved.
    pub fn add_peer(&mut self, group: usize, node: usize) {
        *self.peers[node].entry(group).or_default() += 1;
    }

    pub fn peers(&self, group: usize, node: usize) -> u32 {
        self.peers[node].get(&group).copied().unwrap_or(0)
    }

    /// The offer's needs, and those of its base or replica unless another VM already brought that.
    fn total_needs<'o>(&self, offer: &'o Offer) -> impl Iterator<Item = &'o Need> + Clone + use<'o>
    where
        'a: 'o,
    {
        let unmade = offer.copy.filter(|copy| self.copy_users[*copy] == 0);
        let copy: &'o [Need] = unmade.map_or(&[], |copy| &self.copy_needs[copy]);
        offer.needs.iter().chain(copy)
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

    pub fn shortage(&self, offer: &Offer) -> Option<Need> {
        let needs = self.total_needs(offer);
        needs.clone().find_map(|&Need { resource, .. }| {
            let same = needs.clone().filter(|other| other.resource == resource);
            let amount = same.fold(0, |sum: u64, need| sum.saturating_add(need.amount));
            let short = amount > 0 && i128::from(amount) > self.free[resource];
            short.then_some(Need { resource, amount })
        })
    }

    pub fn put(&mut self, batch: &Batch, offer: usize, why: Why) -> Choice {
        let taken = &batch.offers[offer];
        let free_memory = self.free[Capacity::memory(taken.node)];
        let choice = Choice { offer, why, peers: self.peers(batch.group, taken.node), free_memory };
        for need in self.total_needs(taken) {
            self.free[need.resource] -= i128::from(need.amount);
        }
        if let Some(copy) = taken.copy {
            self.copy_users[copy] += 1;
        }
        self.add_peer(batch.group, taken.node);
        choice
    }

    pub fn remove(&mut self, batch: &Batch, choice: &Choice) {
        let taken = &batch.offers[choice.offer];
        self.peers[taken.node].entry(batch.group).and_modify(|peers| *peers -= 1);
        if let Some(copy) = taken.copy {
            self.copy_users[copy] -= 1;
        }
        for need in self.total_needs(taken) {
            self.free[need.resource] += i128::from(need.amount);
        }
    }

    pub fn rank(&self, batch: &Batch, offer: usize, mode: Mode) -> Rank {
        let peers = self.peers(batch.group, batch.offers[offer].node);
        if mode == Mode::Pack {
            // A group that others must keep away from should claim as few nodes as it can.
            let claims = peers == 0 && !self.rules[batch.group].apart.is_empty();
            let band = self.memory_left(&batch.offers[offer]);
            return Rank { peers: claims.into(), band, remote: false, load: 0, offer };
        }
        Rank { peers, ..self.rank_by_load(batch.offers, offer) }
    }

    fn memory_left(&self, offer: &Offer) -> i128 {
        let needed = offer.needs.first().map_or(0, |need| i128::from(need.amount));
        self.free[Capacity::memory(offer.node)] - needed
    }

    fn rank_by_load(&self, offers: &[Offer], offer: usize) -> Rank {
        let Offer { node, copy, has_source, .. } = &offers[offer];
        let limit = i128::from(self.capacity.resources[Capacity::memory(*node)].limit.max(1));
        let load = (limit - self.memory_left(&offers[offer])) * 1_000_000 / limit;
        let copied = copy.is_some_and(|copy| self.copy_users[copy] > 0);
        Rank { peers: 0, band: load / 100_000, remote: !has_source && !copied, load, offer }
    }

    /// The offer's rank for any group that has no VM on its node. Unset when the node lacks room.
    pub fn common_rank(&self, offers: &[Offer], offer: usize) -> Option<Rank> {
        self.shortage(&offers[offer]).is_none().then(|| self.rank_by_load(offers, offer))
    }
}
