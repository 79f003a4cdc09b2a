//! HA rules. A group acts as a node affinity rule over the resources that name it.

use std::collections::{BTreeMap, BTreeSet};

use super::{GROUPS, RULES};
use crate::node::Node;
use crate::pve::props::split_list;
use crate::pve::sections::Entry;

/// Resource ids, such as `vm:100`.
pub type Sids = BTreeSet<String>;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Nodes,
    Together,
    Apart,
}

pub struct Rule {
    pub id: String,
    pub kind: Kind,
    pub resources: Sids,
    /// Each node's priority.
    pub nodes: BTreeMap<String, u64>,
    pub strict: bool,
}

pub fn join(items: impl IntoIterator<Item = impl ToString>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(",")
}

impl Rule {
    pub fn of(entry: &Entry) -> Self {
        let list = |key| split_list(entry.get(key).unwrap_or_default());
        let ranked = |item: &str| {
            let (name, priority) = item.split_once(':').unwrap_or((item, "0"));
            (name.to_owned(), priority.parse().unwrap_or(0))
        };
        Self {
            id: entry.id.clone(),
            kind: match entry.get("affinity") {
                Some("positive") => Kind::Together,
                Some(_) => Kind::Apart,
                None => Kind::Nodes,
            },
            resources: list("resources").map(str::to_owned).collect(),
            nodes: list("nodes").map(ranked).collect(),
            strict: entry.flag("strict"),
        }
    }

    pub fn shares(&self, sids: &Sids) -> usize {
        self.resources.intersection(sids).count()
    }
}

/// The rules of `rules.cfg`, then one for each group in use.
pub fn entries(node: &Node) -> Vec<Entry> {
    let own = if node.is_pve9() { super::read(node, RULES) } else { Vec::new() };
    own.into_iter().chain(of_groups(node)).collect()
}

pub fn of_groups(node: &Node) -> Vec<Entry> {
    let resources = super::resources(node);
    let as_rule = |mut group: Entry| {
        let members = resources.iter().filter(|it| it.get("group") == Some(&group.id));
        let members: Sids = members.map(super::sid).collect();
        let strict = group.values.remove("restricted");
        group.values.remove("nofailback");
        group.values.extend(strict.map(|strict| ("strict".to_owned(), strict)));
        group.values.insert("resources".to_owned(), join(&members));
        (group.kind, group.id) = ("node-affinity".to_owned(), format!("ha-group-{}", group.id));
        (!members.is_empty()).then_some(group)
    };
    super::read(node, GROUPS).into_iter().filter_map(as_rule).collect()
}

pub fn enabled(entries: &[Entry]) -> Vec<Rule> {
    entries.iter().filter(|entry| entry.get("disable").is_none()).map(Rule::of).collect()
}

/// `sids`, and every resource that a chain of positive rules ties to them.
pub fn tied_to(rules: &[Rule], mut sids: Sids) -> Sids {
    let together = || rules.iter().filter(|rule| rule.kind == Kind::Together);
    while let Some(rule) =
        together().find(|rule| (1..rule.resources.len()).contains(&rule.shares(&sids)))
    {
        sids.extend(rule.resources.iter().cloned());
    }
    sids
}
