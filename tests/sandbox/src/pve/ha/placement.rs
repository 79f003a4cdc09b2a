//! Where the rules in force let each resource run.

use std::collections::BTreeMap;

use super::rules::{self, Kind, Rule, Sids};
use super::{feasibility, manager};
use crate::node::Node;
use crate::pve::cfs;
use crate::pve::sections::Entry;

pub struct Placement {
    rules: Vec<Rule>,
    /// The node of each resource that is not `ignored`.
    pub nodes: BTreeMap<String, String>,
    /// The target of each that is migrating.
    pub targets: BTreeMap<String, String>,
}

impl Placement {
    pub fn read(node: &Node) -> Self {
        let (mut rules, count) = (rules::enabled(&rules::entries(node)), manager::node_count(node));
        let sound = |rule| feasibility::complaints(rule, &rules, count).is_empty();
        let mut sound = rules.iter().map(sound).collect::<Vec<_>>().into_iter();
        rules.retain(|_| sound.next() == Some(true));
        let managed =
            super::resources(node).into_iter().filter(|it| super::wanted_state(it) != "ignored");
        let located =
            |it: Entry| Some((super::sid(&it), cfs::locate(node, it.id.parse().ok()?)?.0));
        Self {
            rules,
            nodes: managed.filter_map(located).collect(),
            targets: manager::targets(node),
        }
    }

    fn tied(&self, sid: &str) -> Sids {
        rules::tied_to(&self.rules, [sid.to_owned()].into())
    }

    /// The resources that move with this one.
    pub fn partners(&self, sid: &str) -> Vec<String> {
        self.tied(sid).into_iter().filter(|it| it != sid && self.nodes.contains_key(it)).collect()
    }

    /// The resources on `node`, or on their way there, that this one has to keep away from.
    pub fn blockers(&self, sid: &str, node: &str) -> Vec<String> {
        let tied = self.tied(sid);
        let apart = self.rules.iter().filter(|it| it.kind == Kind::Apart && it.shares(&tied) > 0);
        let avoided = apart.flat_map(|rule| rule.resources.difference(&tied)).cloned().collect();
        let is_there = |other: &String| self.destination(other).is_some_and(|it| it == node);
        rules::tied_to(&self.rules, avoided).into_iter().filter(is_there).collect()
    }

    fn destination(&self, sid: &str) -> Option<&String> {
        self.targets.get(sid).or(self.nodes.get(sid))
    }

    /// The node that a started resource has to move to, if the rules do not suit its own.
    pub fn correction(&self, sid: &str, online: &[String], fails_back: bool) -> Option<String> {
        let (current, tied) = (self.nodes.get(sid)?, self.tied(sid));
        let rule = self.rules.iter().find(|it| it.kind == Kind::Nodes && it.shares(&tied) > 0);
        let priority = |node: &String| rule.and_then(|rule| rule.nodes.get(node));
        let is_allowed =
            |node: &String| priority(node).is_some() || rule.is_none_or(|it| !it.strict);
        let best = online.iter().map(priority).max()?;
        let stays = |node: &String| !fails_back && node == current;
        let mut fit: Vec<&String> = online.iter().filter(|node| is_allowed(node)).collect();
        fit.retain(|node| {
            (priority(node) == best || stays(node)) && self.blockers(sid, node).is_empty()
        });

        let partners = self.partners(sid);
        let company =
            |node| partners.iter().filter(|it| self.destination(it) == Some(node)).count();
        let load = |node| self.nodes.keys().filter(|it| self.destination(it) == Some(node)).count();
        let rank = |node| (std::cmp::Reverse(company(node)), node != current, load(node));
        fit.into_iter().min_by_key(|node| rank(*node)).filter(|node| *node != current).cloned()
    }
}
