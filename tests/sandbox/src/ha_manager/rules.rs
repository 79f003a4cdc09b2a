//! `ha-manager rules`, which VE 9 has.

use anyhow::{Context, Result, bail};
use serde_json::{Value, json};
use sha1::{Digest, Sha1};

use crate::files;
use crate::node::Node;
use crate::pve::args::{self, Args};
use crate::pve::config::{decode_text, encode_text};
use crate::pve::ha::rules::{self, Rule};
use crate::pve::ha::{RULES, feasibility, manager};
use crate::pve::props::split_list;
use crate::pve::sections::Entry;
use crate::pve::{cfs, ha};

/// The required and the optional keys of a type of rule.
fn keys(kind: &str) -> [&'static str; 2] {
    match kind {
        "node-affinity" => ["nodes resources", "comment disable strict"],
        _ => ["affinity resources", "comment disable"],
    }
}

/// The rule as it is written: lists sorted, and `--disable 0` left out.
fn rule(node: &Node, args: &Args, action: &str) -> Result<Entry> {
    if ha::has_groups(node) {
        bail!("cannot {action} ha rule: ha groups have not been migrated yet");
    }
    let mut entry = super::section(args.required("type")?, "rule", args)?;
    let (rule, known) = (Rule::of(&entry), keys(&entry.kind).join(" "));
    let ranked = |(name, priority): (&String, &u64)| match priority {
        0 => name.clone(),
        _ => format!("{name}:{priority}"),
    };
    for (key, value) in &mut entry.values {
        match key.as_str() {
            _ if !split_list(&known).any(|it| it == key) => bail!("unexpected property '{key}'"),
            "resources" => *value = rules::join(&rule.resources),
            "nodes" => *value = rules::join(rule.nodes.iter().map(ranked)),
            // The comment is decoded as UTF-8 bytes once more than it should be.
            "comment" => {
                let bytes: Option<Vec<u8>> = value.chars().map(|c| u8::try_from(c).ok()).collect();
                let bytes = bytes
                    .context("Wide character at /usr/share/perl5/PVE/ParseUtils.pm line 67.")?;
                *value = encode_text(&decode_text(&String::from_utf8_lossy(&bytes)));
            }
            _ => {}
        }
    }
    entry.values.retain(|key, value| key != "disable" || value != "0");
    Ok(entry)
}

fn check_names(node: &Node, entry: &Entry) -> Result<()> {
    let (rule, managed) = (Rule::of(entry), ha::resources(node).iter().map(ha::sid).collect());
    let unmanaged: Vec<String> = rule.resources.difference(&managed).cloned().collect();
    let unknown: Vec<String> =
        rule.nodes.into_keys().filter(|it| node.member(it).is_err()).collect();
    for (key, strangers, what) in [
        ("resources", unmanaged, "unmanaged resource(s)"),
        ("nodes", unknown, "non-existent node(s)"),
    ] {
        if entry.get(key) == Some("") {
            bail!("no {key} were specified");
        }
        if !strangers.is_empty() {
            bail!("cannot use {what} {}.", strangers.join(", "));
        }
    }
    Ok(())
}

fn complaints(node: &Node, enabled: &[Rule], id: &str) -> Vec<String> {
    let rule = enabled.iter().find(|rule| rule.id == id);
    rule.map(|rule| feasibility::complaints(rule, enabled, manager::node_count(node)))
        .unwrap_or_default()
}

fn check_feasible(node: &Node, entries: &[Entry], id: &str) -> Result<()> {
    let complaints = complaints(node, &rules::enabled(entries), id);
    if !complaints.is_empty() {
        bail!("400 Rule '{id}' is invalid.\nresources: {}", complaints.join(", "));
    }
    Ok(())
}

fn digest(node: &Node) -> String {
    hex::encode(Sha1::digest(files::text(&cfs::path(node, RULES))))
}

pub fn add(node: &Node, args: &Args) -> Result<()> {
    let [required, _] = keys(args.required("type")?);
    split_list(required).try_for_each(|key| args.required(key).map(drop))?;
    cfs::check_quorum(node)?;
    let entry = rule(node, args, "create")?;
    let add = |entries: &mut Vec<Entry>| {
        if entries.iter().any(|other| other.id == entry.id) {
            bail!("HA rule '{}' already defined", entry.id);
        }
        check_names(node, &entry)?;
        entries.push(entry.clone());
        check_feasible(node, entries, &entry.id)
    };
    ha::edit(node, RULES, add).context("create ha rule failed")
}

pub fn set(node: &Node, args: &Args) -> Result<()> {
    let (changes, id) = (rule(node, args, "update")?, args.required("rule")?);
    let update = |entries: &mut Vec<Entry>| {
        if args.get("digest").is_some_and(|given| given != digest(node)) {
            bail!("detected modified configuration - file changed by other user? Try again.");
        }
        let entry = entries.iter_mut().find(|entry| entry.id == id);
        let entry = entry.with_context(|| format!("HA rule '{id}' does not exist"))?;
        if entry.kind != changes.kind {
            bail!("unexpected property 'type'");
        }
        check_names(node, &changes)?;
        let mut deleted = split_list(args.get("delete").unwrap_or_default());
        if let Some(key) = deleted.find(|key| changes.get(key).is_some()) {
            bail!("cannot set and delete property '{key}' at the same time!");
        }
        super::update(entry, changes, args, keys(&entry.kind))?;
        check_feasible(node, entries, id)
    };
    ha::edit(node, RULES, update).context("update HA rules failed")
}

pub fn remove(node: &Node, args: &Args) -> Result<()> {
    let id = args.required("rule")?;
    let remove = |entries: &mut Vec<Entry>| {
        entries.retain(|entry| entry.id != id);
        Ok(())
    };
    ha::edit(node, RULES, remove).context("delete ha rule failed")
}

pub fn list(node: &Node, args: &Args) -> Result<()> {
    if args.get("output-format").is_none() {
        return Err(args::invalid("output-format", "the sandbox prints only json"));
    }
    let entries = rules::entries(node);
    let (enabled, digest) = (rules::enabled(&entries), digest(node));
    let is_wanted = |(entry, _): &(&Entry, u32)| {
        args.get("type").is_none_or(|kind| kind == entry.kind)
            && args.get("resource").is_none_or(|sid| Rule::of(entry).resources.contains(sid))
    };
    let describe = |(entry, order): (&Entry, u32)| {
        let errors = complaints(node, &enabled, &entry.id);
        let mut rule = json!({
            "rule": entry.id, "type": entry.kind, "digest": digest, "order": order,
            "enabled": u8::from(entry.get("disable").is_none()),
            "state": if errors.is_empty() { "in use" } else { "ignored (conflicts)" },
        });
        for (key, value) in &entry.values {
            rule[key] = match key.as_str() {
                "strict" | "disable" => u8::from(entry.flag(key)).into(),
                _ => decode_text(value).into(),
            };
        }
        if !errors.is_empty() {
            rule["errors"] = json!({ "resources": errors });
        }
        rule
    };
    say!("{}", Value::from_iter(entries.iter().zip(1..).filter(is_wanted).map(describe)));
    Ok(())
}
