//! The `ha-manager` stand-in.

mod groups;
mod resources;
mod rules;

use anyhow::{Result, bail};

pub use self::resources::request_migration;
use crate::node::Node;
use crate::pve::args::{self, Args, Verb};
use crate::pve::formats::{CONFIG_ID, NODE, is_config_id, is_label, is_vmid};
use crate::pve::props::split_list;
use crate::pve::schema::Kind::{Bool, Format, List, OneOf, Text};
use crate::pve::schema::{Field, at_least};
use crate::pve::sections::Entry;
use crate::units::is_digits;

const SERVICE: Field = (
    "sid",
    Format(|sid| is_vmid(sid.trim_start_matches("vm:")), "unable to parse service id '{}'"),
);
const COMMENT: Field = ("comment", Text(4096));
const DELETE: Field = ("delete", List(is_config_id, "invalid configuration ID '{}'"));
const DIGEST: Field = ("digest", Text(64));
const GROUP: Field = ("group", CONFIG_ID);
const RULE: Field = ("rule", CONFIG_ID);
const TYPE: Field = ("type", OneOf("node-affinity resource-affinity"));
const NODES: Field = ("nodes", List(is_ranked_node, "value does not look like a valid ha node"));
const RESOURCES: Field =
    ("resources", List(is_sid, "value does not look like a valid ha resource id"));

fn is_ranked_node(text: &str) -> bool {
    let (name, priority) = text.split_once(':').unwrap_or((text, "0"));
    is_label(name) && is_digits(priority)
}

fn is_sid(text: &str) -> bool {
    text.split_once(':').is_some_and(|(kind, id)| !kind.is_empty() && !id.is_empty())
}

// In each list the options that only a change takes come first, and those of VE 9 last.
#[rustfmt::skip]
const RESOURCE_OPTIONS: &[Field] = &[DELETE, COMMENT, GROUP, ("max_relocate", at_least(0)),
    ("max_restart", at_least(0)), ("state", OneOf("started stopped enabled disabled ignored")), ("failback", Bool)];
const RESOURCE_OPTIONS_8: &[Field] = RESOURCE_OPTIONS.split_at(RESOURCE_OPTIONS.len() - 1).0;
const GROUP_OPTIONS: &[Field] =
    &[DELETE, COMMENT, NODES, ("nofailback", Bool), ("restricted", Bool)];
#[rustfmt::skip]
const RULE_OPTIONS: &[Field] = &[DELETE, DIGEST, COMMENT, NODES, RESOURCES,
    ("affinity", OneOf("positive negative")), ("disable", Bool), ("strict", Bool)];
const LIST_OPTIONS: &[Field] = &[TYPE, ("resource", Text(64)), ("output-format", OneOf("json"))];

const MIGRATE: Verb = Verb::plain(
    &["migrate", "crm-command migrate"],
    &[SERVICE, ("node", NODE)],
    &[],
    resources::migrate,
);
const CONFIG: Verb = Verb::plain(&["config"], &[], &[], resources::list);
const GROUP_ADD: Verb =
    Verb::plain(&["groupadd"], &[GROUP], GROUP_OPTIONS.split_at(1).1, groups::add);
const GROUP_SET: Verb = Verb::plain(&["groupset"], &[GROUP], GROUP_OPTIONS, groups::set);
const GROUP_REMOVE: Verb = Verb::plain(&["groupremove"], &[GROUP], &[], groups::remove);

#[rustfmt::skip]
const VERBS_8: &[Verb] = &[
    Verb::plain(&["add"], &[SERVICE], RESOURCE_OPTIONS_8.split_at(1).1, resources::add),
    Verb::plain(&["set"], &[SERVICE], RESOURCE_OPTIONS_8, resources::set),
    Verb::plain(&["remove"], &[SERVICE], &[], resources::remove),
    CONFIG, MIGRATE, GROUP_ADD, GROUP_SET, GROUP_REMOVE,
];

#[rustfmt::skip]
pub const VERBS_9: &[Verb] = &[
    Verb::plain(&["add"], &[SERVICE], RESOURCE_OPTIONS.split_at(1).1, resources::add),
    Verb::plain(&["set"], &[SERVICE], RESOURCE_OPTIONS, resources::set),
    Verb::plain(&["remove"], &[SERVICE], &[("purge", Bool)], resources::remove),
    CONFIG, MIGRATE, GROUP_ADD, GROUP_SET, GROUP_REMOVE,
    Verb::plain(&["rules add"], &[TYPE, RULE], RULE_OPTIONS.split_at(2).1, rules::add),
    Verb::plain(&["rules set"], &[TYPE, RULE], RULE_OPTIONS, rules::set),
    Verb::plain(&["rules remove"], &[RULE], &[], rules::remove),
    Verb::plain(&["rules config"], &[], LIST_OPTIONS, rules::list),
];

pub fn main(node: &Node, words: &[String]) -> Result<()> {
    args::dispatch(node, "ha-manager", if node.is_pve9() { VERBS_9 } else { VERBS_8 }, words)
}

/// The section that the arguments describe. `id` names the argument that is its id.
fn section(kind: &str, id: &str, args: &Args) -> Result<Entry> {
    let mut values = args.0.clone();
    values.retain(|key, _| ![id, "type", "delete", "digest"].contains(&key.as_str()));
    Ok(Entry { kind: kind.to_owned(), id: args.required(id)?.to_owned(), values })
}

/// Applies `changes`, then `--delete`. `keys` are the section's required and optional ones.
fn update(entry: &mut Entry, changes: Entry, args: &Args, keys: [&str; 2]) -> Result<()> {
    entry.values.extend(changes.values);
    for key in split_list(args.get("delete").unwrap_or_default()) {
        match keys.map(|keys| split_list(keys).any(|known| known == key)) {
            [true, _] => bail!("unable to delete required option '{key}'"),
            [_, false] => bail!("no such option '{key}'"),
            _ => drop(entry.values.remove(key)),
        }
    }
    entry.values.retain(|key, value| key != "comment" || !value.is_empty());
    Ok(())
}
