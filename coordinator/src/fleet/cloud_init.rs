//! The one place that encodes cloud-init documents.
//!
//! Proxmox generates user data with the hostname, user, password and keys, and a custom user data
//! file replaces all of it. So `mode: merge` sends ours as vendor data, which cloud-init lays
//! *under* the user data: a key that is in both is lost, and `clashes` reports it.

mod clashes;
mod emit;
mod template;

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::net::IpAddr;
use std::rc::Rc;

use drover_proto::{GroupName, Vmid, pb};

use self::template::{Template, Variable};
use super::text::quoted;
use super::tree::{self, Entry, Fault, Kind, Node};
use super::values::{Bad, Checked, bad};
use super::{CloudInit, Fleet, Group, Place, Secret, Vm, limits};

const HEADER: &str = "#cloud-config";
const GUEST_AGENT: &str = "qemu-guest-agent";
/// Debian starts the agent when its port appears, which at first boot is before it is installed.
const START_GUEST_AGENT: &str = "systemctl enable --now qemu-guest-agent || \
                                 { rc-update add qemu-guest-agent; service qemu-guest-agent start; }";
/// cloud-init runs what is in this folder once, after installing packages.
const SCRIPT_PATH: &str = "/var/lib/cloud/scripts/per-instance/drover-user-data";

/// The VM that documents are made for.
pub struct Context<'a> {
    pub fleet: &'a Fleet,
    pub vm: &'a Vm,
    pub group: &'a Group,
    pub vmid: Vmid,
    /// Its static addresses, in the order of its NICs.
    pub ips: &'a [IpAddr],
    /// The first static address of each VM of each group.
    pub group_ips: &'a BTreeMap<GroupName, Vec<Option<IpAddr>>>,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Documents {
    pub vendor: Option<Secret>,
    pub user: Option<Secret>,
}

impl CloudInit {
    pub fn needs_snippet(&self) -> bool {
        self.user_data.is_some() || !self.raw && !self.packages.is_empty()
    }

    /// Its documents are right for one VMID only.
    pub fn uses_vmid(&self) -> bool {
        let rendered = self.user_data.as_ref().filter(|_| self.render);
        rendered.is_some_and(|data| Template::uses_vmid(data.expose()))
    }

    pub fn installs_guest_agent(&self) -> bool {
        !self.raw
            && self.packages.iter().any(|it| it.split(['=', '/', ':']).next() == Some(GUEST_AGENT))
    }
}

pub fn documents(init: &CloudInit, context: &Context<'_>) -> Result<Documents, pb::Problem> {
    if !init.needs_snippet() {
        return Ok(Documents::default());
    }
    let text = encode(init, &|variable| variable.value(context)).map_err(|bad| {
        let spec = &context.vm.spec;
        let whole = spec.place_of(spec.cloud_init.as_ref());
        problem(init.user_data.as_ref().map_or(whole, |data| &data.place), bad)
    })?;
    let text = Some(Secret::new(text));
    Ok(if init.raw {
        Documents { user: text, vendor: None }
    } else {
        Documents { vendor: text, user: None }
    })
}

/// What variables may name, as far as the file alone tells.
pub(super) struct Scope {
    pub vars: BTreeSet<String>,
    /// Each group's count, unless an error hides it.
    pub groups: BTreeMap<String, Option<u32>>,
}

#[derive(Default)]
pub(super) struct Findings {
    pub errors: Vec<pb::Problem>,
    pub warnings: Vec<pb::Problem>,
}

/// Tries `user_data` with made-up values. No finding quotes it, since it may hold secrets.
pub(super) fn check(init: &CloudInit, scope: &Scope) -> Findings {
    let Some(data) = &init.user_data else { return Findings::default() };
    let (mut errors, mut warnings) = (Vec::new(), Vec::new());
    if init.render {
        errors = Template::faults(data.expose(), scope);
    } else if let Some(variable) = Template::first_variable(data.expose(), scope) {
        let why = format!("has {}, which is passed on as it is", quoted(variable));
        warnings.push(bad(why, "to fill it in, add `render: true` beside `user_data`"));
    }
    if errors.is_empty() {
        match encode(init, &|_| Ok("0".into())) {
            Err(bad) => errors.push(bad),
            Ok(text) if !init.raw && text.starts_with(HEADER) => {
                if let Ok(config) = cloud_config(&text) {
                    clashes::find(init, &config, &mut errors, &mut warnings);
                }
            }
            Ok(_) => {}
        }
    }
    let placed = |list: Vec<Bad>| list.into_iter().map(|bad| problem(&data.place, bad)).collect();
    Findings { errors: placed(errors), warnings: placed(warnings) }
}

fn problem(place: &Place, bad: Bad) -> pb::Problem {
    place.problem(format!("{} {}", place.path, bad.why)).hint(bad.hint)
}

type Lookup<'a> = dyn Fn(&Variable<'_>) -> Checked<String> + 'a;

fn encode(init: &CloudInit, lookup: &Lookup<'_>) -> Checked<String> {
    let written = init.user_data.as_ref().map_or(HEADER, |data| data.expose());
    let start = written.trim_start();
    let is_cloud_config = start.lines().next().is_some_and(|line| line.trim_end() == HEADER);
    if !(init.raw || is_cloud_config || start.starts_with("#!")) {
        return Err(bad(
            "begins with neither `#cloud-config` nor `#!`",
            "add one as its first line; for any other format, set `mode: raw`",
        ));
    }
    let written = if init.raw { written } else { start };
    let text =
        if init.render { Template::parse(written)?.render(lookup)? } else { written.to_owned() };
    let text = match (init.raw, is_cloud_config) {
        (true, _) => text,
        (false, true) => {
            let config = cloud_config(&text)?;
            if init.packages.is_empty() {
                text
            } else {
                with_packages(init, config.entries().to_vec())?
            }
        }
        (false, false) if init.packages.is_empty() => text,
        (false, false) => with_packages(init, vec![script_file(&text)])?,
    };
    if text.len() > limits::REFERENCED_FILE_BYTES { Err(too_large()) } else { Ok(text) }
}

fn too_large() -> Bad {
    let limit = limits::mib(limits::REFERENCED_FILE_BYTES);
    bad(
        format!("comes to more than the {limit} that Proxmox reads"),
        "have the guest download large files",
    )
}

fn yaml(text: &str) -> Checked<Vec<Rc<Node>>> {
    tree::parse(text).map_err(|error| match error.fault {
        Fault::Limit(what) => bad(what, "simplify it"),
        Fault::Syntax(detail) => bad(
            format!("is not valid YAML on its line {}: {detail}", error.mark.line),
            "check the indentation and quotes there; `{{variables}}` need `render: true`",
        ),
    })
}

fn cloud_config(text: &str) -> Checked<Rc<Node>> {
    let root = match yaml(text)?.as_slice() {
        [] => Node::new(Kind::Map(Vec::new())),
        [root] if matches!(root.kind, Kind::Map(_)) => root.clone(),
        _ => {
            return Err(bad(
                "is not one YAML map",
                "a cloud-config is `key: value` lines, in one document",
            ));
        }
    };
    let mut repeated = None;
    root.walk(&mut |node| {
        let mut seen = HashSet::new();
        let again = node.entries().iter().find(|(key, _)| !seen.insert(key.text()));
        repeated = repeated.or(again.and_then(|(key, _)| key.text()));
    });
    match repeated {
        Some(key) => Err(bad(
            format!("has the key {} twice", quoted(key)),
            "cloud-init would drop the first; join them",
        )),
        None => Ok(root),
    }
}

fn word(text: &str) -> Rc<Node> {
    Node::new(Kind::Scalar { text: text.to_owned(), plain: true })
}

fn string(text: &str) -> Rc<Node> {
    Node::new(Kind::Scalar { text: text.to_owned(), plain: false })
}

fn script_file(script: &str) -> Entry {
    let file = [("path", SCRIPT_PATH), ("permissions", "0700"), ("content", script)];
    let file = Node::new(Kind::Map(file.map(|(key, value)| (word(key), string(value))).into()));
    (word("write_files"), Node::new(Kind::List(vec![file])))
}

fn with_packages(init: &CloudInit, mut config: Vec<Entry>) -> Checked<String> {
    prepend(&mut config, "packages", init.packages.iter().map(|it| string(it)).collect())?;
    if init.installs_guest_agent() {
        // First, since a user's command may take long, exit or reboot.
        prepend(&mut config, "runcmd", vec![string(START_GUEST_AGENT)])?;
    }
    Ok(format!("{HEADER}\n{}", emit::document(&Node::new(Kind::Map(config)), &emit::unchanged)?))
}

fn prepend(config: &mut Vec<Entry>, key: &str, mut items: Vec<Rc<Node>>) -> Checked<()> {
    let Some((_, value)) = config.iter_mut().find(|(name, _)| name.text() == Some(key)) else {
        config.push((word(key), Node::new(Kind::List(items))));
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
            return Err(bad(
                format!("has a `{key}` that is not a list"),
                "write each item after a `-`",
            ));
        }
    }
    *value = Node::new(Kind::List(items));
    Ok(())
}
