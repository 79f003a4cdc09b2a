//! Reads a cloud-config, and adds drover's keys to one.

use std::collections::HashSet;
use std::rc::Rc;

use super::yaml;
use crate::fleet::CloudInit;
use crate::fleet::read::values::{Checked, ValueError, invalid};
use crate::fleet::text::quoted;
use crate::fleet::yaml::tree::{Entry, Kind, Node};

pub const HEADER: &str = "#cloud-config";
/// Debian starts the agent when its port appears, which at first boot is before it is installed.
const START_GUEST_AGENT: &str = "systemctl enable --now qemu-guest-agent || \
                                 { rc-update add qemu-guest-agent; service qemu-guest-agent start; }";
/// cloud-init runs what is in the `per-…` folders here, after installing packages.
const SCRIPTS: &str = "/var/lib/cloud/scripts";

pub fn parse(text: &str) -> Checked<Rc<Node>> {
    let root = match yaml::parse(text)?.as_slice() {
        [] => Node::new(Kind::Map(Vec::new())),
        [root] if matches!(root.kind, Kind::Map(_)) => root.clone(),
        _ => {
            let hint = "a cloud-config is `key: value` lines, in one document";
            return Err(invalid("is not one YAML map", hint));
        }
    };
    let mut repeated = None;
    root.walk(&mut |node| {
        let mut seen = HashSet::new();
        let again = node.entries().iter().find(|(key, _)| !seen.insert(key.text()));
        repeated = repeated.or(again.and_then(|(key, _)| key.text()));
    });
    let Some(key) = repeated.map(quoted) else { return Ok(root) };
    Err(invalid(format!("has the key {key} twice"), "cloud-init would drop the first; join them"))
}

fn unquoted(text: &str) -> Rc<Node> {
    Node::new(Kind::Scalar { text: text.to_owned(), plain: true })
}

fn string(text: &str) -> Rc<Node> {
    Node::new(Kind::Scalar { text: text.to_owned(), plain: false })
}

/// A `write_files` for scripts, by their paths under `SCRIPTS`. Nothing if there are none.
pub fn script_files<'a>(scripts: impl IntoIterator<Item = (String, &'a str)>) -> Vec<Entry> {
    let file = |(name, script): (String, &str)| {
        let path = format!("{SCRIPTS}/{name}");
        let file = [("path", path.as_str()), ("permissions", "0700"), ("content", script)];
        Node::new(Kind::Map(file.map(|(key, value)| (unquoted(key), string(value))).into()))
    };
    let files: Vec<_> = scripts.into_iter().map(file).collect();
    let entry =
        (!files.is_empty()).then(|| (unquoted("write_files"), Node::new(Kind::List(files))));
    entry.into_iter().collect()
}

/// Has cloud-init join the lists of `config` with others of the same key, and drop none.
///
/// It merges twice: the parts of the vendor data with each other, then the result under the user
/// data. Each time it takes out and obeys `merge_how` or, failing that, `merge_type`.
pub fn joining_lists(mut config: Vec<Entry>) -> Vec<Entry> {
    for (key, side) in [("merge_how", "prepend"), ("merge_type", "append")] {
        config.retain(|(name, _)| name.text() != Some(key));
        let how = format!("list({side})+dict(no_replace,recurse_list)+str()");
        config.push((unquoted(key), string(&how)));
    }
    config
}

pub fn with_packages(init: &CloudInit, mut config: Vec<Entry>) -> Checked<String> {
    if !init.packages.is_empty() {
        prepend(&mut config, "packages", init.packages.iter().map(|it| string(it)).collect())?;
    }
    if init.installs_guest_agent() {
        // First, since a user's command may take long, exit or reboot.
        prepend(&mut config, "runcmd", vec![string(START_GUEST_AGENT)])?;
    }
    Ok(format!("{HEADER}\n{}", yaml::write(&Node::new(Kind::Map(config)), &yaml::unchanged)?))
}

fn prepend(config: &mut Vec<Entry>, key: &str, mut items: Vec<Rc<Node>>) -> Checked<()> {
    let Some((_, value)) = config.iter_mut().find(|(name, _)| name.text() == Some(key)) else {
        config.push((unquoted(key), Node::new(Kind::List(items))));
        return Ok(());
    };
    match &value.kind {
        Kind::List(theirs) => {
            let is_ours = |it: &Node| {
                it.text().is_some() && items.iter().any(|ours| ours.text() == it.text())
            };
            let others: Vec<_> = theirs.iter().filter(|it| !is_ours(it)).cloned().collect();
            items.extend(others);
        }
        _ if value.is_blank() || value.is_null() => {}
        _ => return Err(not_a_list(key)),
    }
    *value = Node::new(Kind::List(items));
    Ok(())
}

pub fn not_a_list(key: &str) -> ValueError {
    let hint = "write each item after a `-`, or remove the key";
    invalid(format!("has a `{key}` that is not a list"), hint)
}
