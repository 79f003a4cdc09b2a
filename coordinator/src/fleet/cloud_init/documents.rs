//! The one place that encodes cloud-init documents.
//!
//! Proxmox generates user data with the hostname, user, password and keys, and a custom user data
//! file replaces all of it. So `mode: merge` sends ours as vendor data, which cloud-init lays
//! *under* the user data: a key that is in both is lost, and `conflicts` reports it.

use std::collections::HashSet;
use std::rc::Rc;

use drover_proto::pb;

use super::conflicts;
use super::template::Template;
use super::variables::{Context, Lookup, Scope};
use super::yaml::{self, too_large};
use crate::fleet::read::Reader;
use crate::fleet::read::values::{Checked, ValueError, invalid};
use crate::fleet::text::quoted;
use crate::fleet::yaml::tree::{Entry, Kind, Node};
use crate::fleet::{CloudInit, Secret, Span, limits};

const HEADER: &str = "#cloud-config";
/// Debian starts the agent when its port appears, which at first boot is before it is installed.
const START_GUEST_AGENT: &str = "systemctl enable --now qemu-guest-agent || \
                                 { rc-update add qemu-guest-agent; service qemu-guest-agent start; }";
/// cloud-init runs what is in this folder once, after installing packages.
const SCRIPT_PATH: &str = "/var/lib/cloud/scripts/per-instance/drover-user-data";

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Documents {
    pub vendor: Option<Secret>,
    pub user: Option<Secret>,
}

pub fn documents(init: &CloudInit, context: &Context<'_>) -> Result<Documents, pb::Problem> {
    if !init.needs_snippet() {
        return Ok(Documents::default());
    }
    let text = encode(init, &|variable| variable.value(context)).map_err(|error| {
        let spec = &context.vm.spec;
        let whole = spec.place_of(spec.cloud_init.as_ref());
        problem(init.user_data.as_ref().map_or(whole, |data| &data.place), error)
    })?;
    let text = Secret::new(text);
    Ok(Documents { user: init.raw.then(|| text.clone()), vendor: (!init.raw).then_some(text) })
}

/// Tries `user_data` with made-up values, and says whether it is usable. No message quotes it,
/// since it may hold secrets.
pub fn check(r: &mut Reader, init: &CloudInit, scope: &Scope) -> bool {
    let Some(data) = &init.user_data else { return true };
    if r.charge(&data.place, data.expose().len()).is_none() {
        return false;
    }
    let (mut errors, mut warnings) = (Vec::new(), Vec::new());
    if init.render {
        errors = Template::errors(data.expose(), scope);
    } else if let Some(variable) = Template::first_variable(data.expose(), scope) {
        let why = format!("has {}, which is passed on as it is", quoted(variable));
        warnings.push(invalid(why, "to fill it in, add `render: true` beside `user_data`"));
    }
    if errors.is_empty() {
        match encode(init, &|_| Ok("0".into())) {
            Err(error) => errors.push(error),
            Ok(text) if !init.raw && text.starts_with(HEADER) => {
                if let Ok(config) = cloud_config(&text) {
                    conflicts::find(init, &config, &mut errors, &mut warnings);
                }
            }
            Ok(_) => {}
        }
    }
    let usable = errors.is_empty();
    errors.into_iter().for_each(|error| r.errors.add(problem(&data.place, error)));
    warnings.into_iter().for_each(|warning| r.warnings.add(problem(&data.place, warning)));
    usable
}

fn problem(place: &Span, error: ValueError) -> pb::Problem {
    place.problem(format!("{} {}", place.path, error.why)).hint(error.hint)
}

fn encode(init: &CloudInit, lookup: &Lookup<'_>) -> Checked<String> {
    let written = init.user_data.as_ref().map_or(HEADER, |data| data.expose());
    let start = written.trim_start();
    let is_cloud_config = start.lines().next().is_some_and(|line| line.trim_end() == HEADER);
    if !(init.raw || is_cloud_config || start.starts_with("#!")) {
        let hint = "add one as its first line; for any other format, set `mode: raw`";
        return Err(invalid("begins with neither `#cloud-config` nor `#!`", hint));
    }
    let written = if init.raw { written } else { start };
    let text =
        if init.render { Template::parse(written)?.render(lookup)? } else { written.to_owned() };
    let config = (is_cloud_config && !init.raw).then(|| cloud_config(&text)).transpose()?;
    let text = match config {
        _ if init.raw || init.packages.is_empty() => text,
        Some(config) => with_packages(init, config.entries().to_vec())?,
        None => with_packages(init, vec![script_file(&text)])?,
    };
    if text.len() > limits::REFERENCED_FILE_BYTES { Err(too_large()) } else { Ok(text) }
}

fn cloud_config(text: &str) -> Checked<Rc<Node>> {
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

fn script_file(script: &str) -> Entry {
    let file = [("path", SCRIPT_PATH), ("permissions", "0700"), ("content", script)];
    let file = Node::new(Kind::Map(file.map(|(key, value)| (unquoted(key), string(value))).into()));
    (unquoted("write_files"), Node::new(Kind::List(vec![file])))
}

fn with_packages(init: &CloudInit, mut config: Vec<Entry>) -> Checked<String> {
    prepend(&mut config, "packages", init.packages.iter().map(|it| string(it)).collect())?;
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
        _ => {
            let hint = "write each item after a `-`";
            return Err(invalid(format!("has a `{key}` that is not a list"), hint));
        }
    }
    *value = Node::new(Kind::List(items));
    Ok(())
}
