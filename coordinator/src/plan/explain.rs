//! Placement in words: why this node, or why none.

use std::collections::BTreeMap;

use drover_proto::{Size, pb};

use super::capacity::{Kind, Ledger, Need};
use super::diff::Diff;
use super::placement::{Blocker, Board, Choice, Offer, Why};
use super::schedule::Shape;
use super::site::{self, Site};
use super::view::Cluster;
use super::words::{count, list};
use crate::fleet::{Place, Spread, Vm};

fn amount(room: i128) -> u64 {
    room.max(0).try_into().unwrap_or(u64::MAX)
}

pub fn choice(
    cluster: &Cluster,
    ledger: &Ledger,
    shape: &Shape,
    site: &Site,
    pinned: bool,
    choice: &Choice,
) -> String {
    let (node, group) = (site.node.name(), &shape.group.name.value);
    let among = format!("Of {} that suit it", count(shape.terrain.offers.len(), "node"));
    let peers = choice.peers;
    let why = match choice.why {
        _ if pinned => format!("The file pins it to {node}"),
        Why::Previous => format!("It was on {node} before, and still fits there"),
        Why::Only if cluster.has_one_node() => format!("{node} is the cluster's only node"),
        Why::Only if shape.terrain.offers.len() == 1 => {
            format!("{node} was the only node that suits it")
        }
        Why::Only if *shape.group.spread == Spread::Node => {
            format!("{among}, only {node} had room and no other VM of group {group}")
        }
        Why::Only => format!("{among}, only {node} could still take it"),
        Why::FewestPeers => {
            format!("{among}, {node} had the fewest VMs of group {group} ({peers})")
        }
        Why::LeastLoaded => format!(
            "{among}, {node} was the least loaded of those with the fewest VMs of group {group} ({peers})"
        ),
        Why::HasSource => format!("{among}, {node} was as good as any and had its source"),
        Why::First => format!("{among}, {node} was as good as any and first by name"),
        Why::Packed => format!("The fleet fits only when packed tightly, which put it on {node}"),
    };
    let limit = Size(ledger.resources[Ledger::memory(site.node.index)].limit);
    format!(
        "{why}. It takes {} of the {} of memory that was unpromised there, out of {limit}.",
        site.memory,
        Size(amount(choice.memory_room))
    )
}

/// A VM that found no node, on the board as the best attempt left it.
pub struct Refusal<'a> {
    pub cluster: &'a Cluster<'a>,
    pub ledger: &'a Ledger<'a>,
    pub board: &'a Board<'a>,
    pub diff: &'a Diff<'a>,
    /// A VM of each group on each node.
    pub tenants: &'a BTreeMap<(usize, usize), &'a str>,
    pub shape: &'a Shape<'a>,
    pub group: usize,
    pub vm: &'a Vm,
}

/// Nodes by why they were ruled out, and what would help.
#[derive(Default)]
struct Tally<'a> {
    causes: BTreeMap<String, Vec<String>>,
    /// The first remedy of each cause.
    remedies: BTreeMap<&'static str, String>,
    most_memory: u64,
    blame: Option<&'a Place>,
}

impl Tally<'_> {
    fn add(&mut self, cause: &str, detail: String) {
        self.causes.entry(cause.to_owned()).or_default().push(detail);
    }

    fn advise(&mut self, cause: &'static str, remedy: impl Into<String>) {
        self.remedies.entry(cause).or_insert_with(|| remedy.into());
    }
}

impl<'a> Refusal<'a> {
    pub fn problem(&self, left_over: usize) -> pb::Problem {
        let Shape { group, spec, .. } = self.shape;
        let mut tally = self.tally();
        if tally.causes.contains_key("memory") {
            let lower = Size::from_mib(tally.most_memory / Size::MIB.0);
            let lower =
                if lower >= Size::GIB { Size::from_gib(lower.0 / Size::GIB.0) } else { lower };
            let key = spec.memory.as_ref().map_or("`memory`", |memory| &memory.place.path);
            let remedy = if left_over == 1 && lower >= Size::from_mib(512) {
                format!("lower {key} to {}", lower.exact())
            } else {
                format!("lower {key}, or raise `memory_overcommit` in the coordinator's settings")
            };
            tally.advise("memory", remedy);
        }
        let fit = group.vms.len().saturating_sub(left_over);
        let mut remedies: Vec<_> = tally.remedies.into_values().collect();
        if fit > 0 && self.vm.node.is_none() {
            remedies.push(format!("lower `count` to {fit}"));
        }

        let memory = self
            .shape
            .terrain
            .offers
            .iter()
            .chain(&self.shape.terrain.cordoned)
            .find_map(|offer| offer.needs.first());
        let memory =
            memory.map(|(_, bytes)| format!(" ({} memory)", Size(*bytes))).unwrap_or_default();
        let message = format!(
            "no node can take {}{memory}; {fit} of {} in groups.{} fit",
            self.vm.name.value,
            group.vms.len(),
            group.name.value
        );
        let place =
            self.vm.node.as_ref().map(|pin| &pin.place).or(tally.blame.filter(|_| fit == 0));
        let mut problem = place.unwrap_or(&group.count.place).problem(message);

        let mut causes: Vec<_> = tally.causes.into_iter().collect();
        causes.sort_by_key(|(_, nodes)| std::cmp::Reverse(nodes.len()));
        let total: usize = causes.iter().map(|(_, nodes)| nodes.len()).sum();
        let digits = total.to_string().len();
        let width = causes.iter().map(|(cause, _)| cause.len()).max().unwrap_or(0);
        problem.notes.push(format!("{} ruled out:", count(total, "node")));
        for (cause, nodes) in causes {
            problem.notes.push(format!(
                "{:>digits$}  {cause:width$}  {}",
                nodes.len(),
                list(&nodes)
            ));
        }
        if self.diff.deleted.iter().any(|record| record.cluster == *self.cluster.name) {
            problem.notes.push(
                "VMs that this plan deletes count until they are gone; delete them first"
                    .to_owned(),
            );
        }
        problem.because(pb::Reason::Unschedulable).hint(remedies.join(", or "))
    }

    fn tally(&self) -> Tally<'a> {
        let Self { cluster, shape, .. } = self;
        let considered = |node: &str| self.vm.node.as_ref().is_none_or(|pin| pin.as_str() == node);
        let name = |offer: &Offer| cluster.nodes[offer.node].name();
        let mut tally = Tally::default();
        for node in cluster.node_names().filter(|node| considered(node)) {
            if !site::allows(shape.spec, node) {
                tally.add("not in `nodes`", node.to_owned());
                tally.advise("nodes", "allow more `nodes`");
            } else if let Some(why) = cluster.unreachable.get(node) {
                tally.add(why, node.to_owned());
                tally.advise("agent", format!("get drover-agent running on {node}"));
            }
        }
        let ruled_out = shape.ruled_out(cluster, |_| true);
        for (node, obstacles) in ruled_out.iter().filter(|(node, _)| considered(node.name())) {
            if let Some(obstacle) = obstacles.first() {
                tally.add(obstacle.cause, format!("{} on {}", obstacle.what, node.name()));
            }
        }
        for offer in shape.terrain.cordoned.iter().filter(|offer| considered(name(offer))) {
            let node = name(offer);
            if self.board.blocker(self.group, offer).is_none() {
                tally.add("cordoned", format!("{node} (which would fit)"));
                tally.advise("cordoned", format!("`drover node uncordon {node}`"));
            } else {
                tally.add("cordoned", node.to_owned());
            }
        }
        for offer in shape.terrain.offers.iter().filter(|offer| considered(name(offer))) {
            let node = name(offer);
            let holds = |group| {
                format!(
                    "{node} would hold {}",
                    self.tenants.get(&(group, offer.node)).unwrap_or(&"one")
                )
            };
            match self.board.blocker(self.group, offer) {
                Some(Blocker::Spread) => {
                    tally.add("spread: node", holds(self.group));
                    tally.advise("spread", "use `spread: even`");
                }
                Some(Blocker::Apart(other)) => {
                    tally.add("apart_from", holds(other));
                    tally.advise("apart", "drop `apart_from`");
                }
                Some(Blocker::Short(need)) => self.shortage(node, need, &mut tally),
                None => {}
            }
        }
        if tally.remedies.is_empty() && !tally.causes.contains_key("memory") {
            let hint = ruled_out
                .iter()
                .flat_map(|(_, obstacles)| obstacles)
                .map(|o| o.hint.as_str())
                .next();
            tally.advise("other", hint.unwrap_or("see `drover nodes`"));
        }
        tally
    }

    fn shortage(&self, node: &str, (resource, needed): Need, tally: &mut Tally<'a>) {
        let spec = self.shape.spec;
        let (room, limit) =
            (amount(self.board.room[resource]), self.ledger.resources[resource].limit);
        let blame = match self.ledger.resources[resource].kind {
            Kind::Memory => {
                tally.add(
                    "memory",
                    format!("{node} has {} unpromised of {}", Size(room), Size(limit)),
                );
                tally.most_memory = tally.most_memory.max(room);
                spec.place_of(spec.memory.as_ref())
            }
            Kind::Cpu => {
                tally.add("cpu", format!("{node} has {room} of {limit} vCPUs unpromised"));
                tally.advise(
                    "cpu",
                    "lower `cores`, or raise `cpu_overcommit` in the coordinator's settings",
                );
                spec.place_of(spec.cores.as_ref())
            }
            Kind::Storage(storage) => {
                let id = &storage.id;
                tally.add(
                    "space",
                    format!("{node} needs {} on {id} and has {}", Size(needed), Size(room)),
                );
                let thin = if storage.thin {
                    ", or raise `thin_overcommit` in the coordinator's settings"
                } else {
                    ""
                };
                tally.advise("space", format!("use smaller disks or another `storage`{thin}"));
                spec.place_of(spec.disk.as_ref())
            }
            Kind::Pci(mapping) => {
                tally.add("PCI devices", format!("{node} has {room} of {limit} `{mapping}` free"));
                tally.advise("pci", format!("add devices to the mapping `{mapping}`"));
                spec.place_of(spec.pci.first())
            }
        };
        tally.blame.get_or_insert(blame);
    }
}
