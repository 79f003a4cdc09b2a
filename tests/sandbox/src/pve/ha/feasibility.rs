//! What VE 9 finds wrong with a rule. It refuses to write such a rule, and ignores one it finds.

use std::collections::BTreeSet;

use super::rules::{self, Kind, Rule, Sids};

struct Others<'a>(&'a [Rule]);

/// The complaints about `rule`, which is one of the enabled `rules`.
pub fn complaints(rule: &Rule, rules: &[Rule], node_count: usize) -> Vec<String> {
    let others = Others(rules);
    let own = match rule.kind {
        Kind::Nodes => return others.about_node_rule(rule),
        Kind::Together => {
            let tied = others.tied(rule);
            [
                (
                    others.of(Kind::Apart, &tied).any(|apart| apart.shares(&tied) > 1),
                    "rule shares two or more resources with a negative resource affinity rule",
                ),
                (others.is_split(rule), "resources are in multiple node affinity rules"),
            ]
            .to_vec()
        }
        Kind::Apart => [
            (rule.resources.len() > node_count, "rule defines more resources than available nodes"),
            (
                others.of(Kind::Together, &rule.resources).any(|it| rule.shares(&others.tied(it)) > 1),
                "rule shares two or more resources with a positive resource affinity rule",
            ),
            (
                others.lacks_nodes(rule),
                "two or more resources are restricted to less nodes than available to the resources",
            ),
        ]
        .to_vec(),
    };
    let too_few =
        (rule.resources.len() < 2, "rule is ineffective as there are less than two resources");
    let ranked =
        (others.is_ranked(rule), "resources are in node affinity rules with multiple priorities");
    raised([too_few].into_iter().chain(own).chain([ranked])).collect()
}

fn raised(checks: impl IntoIterator<Item = (bool, &'static str)>) -> impl Iterator<Item = String> {
    checks.into_iter().filter(|(failed, _)| *failed).map(|(_, text)| text.to_owned())
}

impl Others<'_> {
    /// The rules of a kind that name any of `sids`.
    fn of(&self, kind: Kind, sids: &Sids) -> impl Iterator<Item = &Rule> {
        self.0.iter().filter(move |rule| rule.kind == kind && rule.shares(sids) > 0)
    }

    fn tied(&self, together: &Rule) -> Sids {
        rules::tied_to(self.0, together.resources.clone())
    }

    /// Whether a node rule with unequal priorities covers one of the rule's resources.
    fn is_ranked(&self, rule: &Rule) -> bool {
        self.of(Kind::Nodes, &rule.resources)
            .any(|it| it.nodes.values().min() != it.nodes.values().max())
    }

    fn is_split(&self, together: &Rule) -> bool {
        self.of(Kind::Nodes, &self.tied(together)).count() > 1
    }

    /// Node rules count here whether or not they are strict.
    fn lacks_nodes(&self, apart: &Rule) -> bool {
        let placing = || self.of(Kind::Nodes, &apart.resources);
        let nodes: BTreeSet<_> = placing().flat_map(|rule| rule.nodes.keys()).collect();
        let placed: BTreeSet<_> =
            placing().flat_map(|rule| rule.resources.intersection(&apart.resources)).collect();
        nodes.len() < placed.len()
    }

    fn about_node_rule(&self, rule: &Rule) -> Vec<String> {
        let sids = &rule.resources;
        let taken =
            sids.iter().filter(|sid| self.of(Kind::Nodes, &[(*sid).clone()].into()).count() > 1);
        let taken = taken
            .map(|sid| format!("resource '{sid}' is already used in another node affinity rule"));
        let checks = [
            (
                self.of(Kind::Together, sids)
                    .chain(self.of(Kind::Apart, sids))
                    .any(|it| self.is_ranked(it)),
                "resources are in a resource affinity rule and cannot be in a node affinity rule with multiple priorities",
            ),
            (
                self.of(Kind::Together, sids).any(|it| self.is_split(it)),
                "at least one resource is in a positive resource affinity rule and there are other resources in at least one other node affinity rule already",
            ),
            (
                self.of(Kind::Apart, sids).any(|it| self.lacks_nodes(it)),
                "at least one resource is in a negative resource affinity rule and this rule would restrict these to less nodes than available to the resources",
            ),
        ];
        taken.chain(raised(checks)).collect()
    }
}
