//! The `pvesh`, `ha-manager` and `pveversion` stand-ins.

use anyhow::{Context, Result, bail};

use crate::node::{Node, Vmid};
use crate::pve::args::{self, Args, Verb};
use crate::pve::config::encode_text;
use crate::pve::formats::{CONFIG_ID, POOL, STORAGE, VMID, is_vmid};
use crate::pve::props::split_list;
use crate::pve::schema::Kind::{Bool, Format, List, OneOf};
use crate::pve::schema::{Field, TEXT, at_least};
use crate::pve::sections::Entry;
use crate::pve::storage::Storage;
use crate::pve::volume::Volume;
use crate::pve::{cfs, ha, pools};

const POOL_ID: Field = ("poolid", POOL);
const NODE: Field = ("node", TEXT);
const SERVICE: Field = (
    "sid",
    Format(|sid| is_vmid(sid.trim_start_matches("vm:")), "unable to parse service id '{}'"),
);

#[rustfmt::skip]
const HA_OPTIONS: &[Field] = &[
    ("comment", TEXT), ("group", CONFIG_ID), ("max_relocate", at_least(0)), ("max_restart", at_least(0)),
    ("state", OneOf("started stopped enabled disabled ignored")),
];

#[rustfmt::skip]
pub const PVESH_VERBS: &[Verb] = &[
    Verb::plain(&["create /pools"], &[], &[POOL_ID, ("comment", TEXT)], create_pool),
    Verb::plain(&["set /pools"], &[], &[POOL_ID, ("allow-move", Bool), ("delete", Bool),
        ("vms", List(is_vmid, "value does not look like a valid VM ID"))], update_pool),
    Verb::plain(&["delete /pools"], &[], &[POOL_ID], delete_pool),
    Verb::plain(&["get content"], &[NODE, ("storage", STORAGE)],
        &[("vmid", VMID), ("output-format", OneOf("json"))], list_content),
    Verb::plain(&["delete volume"], &[NODE, ("volume", TEXT)], &[], delete_volume),
];

pub const HA_VERBS: &[Verb] = &[
    Verb::plain(&["add"], &[SERVICE], HA_OPTIONS, add_resource),
    Verb::plain(&["set"], &[SERVICE], HA_OPTIONS, update_resource),
    Verb::plain(&["remove"], &[SERVICE], &[], remove_resource),
];

/// The parameters inside a path are handed on as arguments.
pub fn pvesh(node: &Node, words: &[String]) -> Result<()> {
    let mut words = words.to_vec();
    if let Some(path) = words.get(1).cloned() {
        let spelled = match path.splitn(7, '/').collect::<Vec<_>>()[..] {
            ["", "pools", pool] => vec!["/pools", "--poolid", pool],
            ["", "nodes", node, "storage", storage, "content"] => vec!["content", node, storage],
            ["", "nodes", node, "storage", _, "content", volume] => vec!["volume", node, volume],
            _ => vec![path.as_str()],
        };
        words.splice(1..2, spelled.into_iter().map(str::to_owned));
    }
    args::dispatch(node, "pvesh", PVESH_VERBS, &words)
}

fn list_content(node: &Node, args: &Args) -> Result<()> {
    let there = node.member(args.required("node")?)?;
    let storage = Storage::find(&there, args.required("storage")?)?;
    storage.activate()?;
    let entry = |volume: Volume| serde_json::json!({"volid": volume.id(), "content": volume.content, "vmid": volume.owner});
    say!(
        "{}",
        serde_json::Value::from_iter(storage.images(args.number("vmid")).into_iter().map(entry))
    );
    Ok(())
}

fn delete_volume(node: &Node, args: &Args) -> Result<()> {
    let there = node.member(args.required("node")?)?;
    Volume::parse(&there, args.required("volume")?)?.free()
}

pub fn ha_manager(node: &Node, words: &[String]) -> Result<()> {
    args::dispatch(node, "ha-manager", HA_VERBS, words)
}

pub fn pveversion(node: &Node, words: &[String]) -> Result<()> {
    if let Some(word) = words.first() {
        bail!("Unknown option: {}", word.trim_start_matches('-'));
    }
    let (manager, kernel) =
        if node.is_pve9() { ("9.1.1", "6.17.2-1") } else { ("8.4.1", "6.8.12-9") };
    say!("pve-manager/{manager}/0000000000000000 (running kernel: {kernel}-pve)");
    Ok(())
}

fn create_pool(node: &Node, args: &Args) -> Result<()> {
    let name = args.required("poolid")?;
    pools::edit(node, "create pool failed", |pools| {
        if pools.contains_key(name) {
            bail!("pool '{name}' already exists");
        }
        if let Some((parent, _)) =
            name.rsplit_once('/').filter(|(parent, _)| !pools.contains_key(*parent))
        {
            bail!("parent '{parent}' of pool '{name}' does not exist");
        }
        pools.entry(name.to_owned()).or_default().comment =
            encode_text(args.get("comment").unwrap_or_default());
        Ok(())
    })
}

fn update_pool(node: &Node, args: &Args) -> Result<()> {
    let name = args.required("poolid")?;
    pools::edit(node, "update pools failed", |pools| {
        let mut pool =
            pools.remove(name).with_context(|| format!("pool '{name}' does not exist"))?;
        for vmid in split_list(args.get("vms").unwrap_or_default()) {
            let vmid: Vmid = vmid.parse()?;
            if args.flag("delete") {
                anyhow::ensure!(pool.vmids.remove(&vmid), "VM {vmid} is not a pool member");
                continue;
            }
            anyhow::ensure!(pool.vmids.insert(vmid), "VM {vmid} is already a pool member");
            for (other, pool) in pools.iter_mut() {
                if pool.vmids.remove(&vmid) && !args.flag("allow-move") {
                    bail!(
                        "VM {vmid} belongs already to pool '{other}' and 'allow-move' is not set"
                    );
                }
            }
        }
        pools.insert(name.to_owned(), pool);
        Ok(())
    })
}

fn delete_pool(node: &Node, args: &Args) -> Result<()> {
    let name = args.required("poolid")?;
    pools::edit(node, "delete pool failed", |pools| {
        let pool = pools.remove(name).with_context(|| format!("pool '{name}' does not exist"))?;
        match pool.vmids.first() {
            Some(vmid) => bail!("pool '{name}' is not empty (contains VM {vmid})"),
            None => Ok(()),
        }
    })
}

/// The VMID of the resource named, and its options.
fn resource(args: &Args) -> Result<(Vmid, Entry)> {
    let id = args.required("sid")?.trim_start_matches("vm:");
    let mut values = args.0.clone();
    values.remove("sid");
    Ok((id.parse()?, Entry { kind: "vm".to_owned(), id: id.to_owned(), values }))
}

fn add_resource(node: &Node, args: &Args) -> Result<()> {
    let (vmid, entry) = resource(args)?;
    cfs::check_quorum(node)?;
    cfs::locate(node, vmid)
        .with_context(|| format!("resource 'vm:{vmid}' does not exist in cluster"))?;
    if node.is_pve9() && entry.get("group").is_some() {
        bail!("invalid parameter 'group': ha groups have been migrated to rules");
    }
    let add = |entries: &mut Vec<Entry>| {
        if entries.iter().any(|other| other.id == entry.id) {
            bail!("resource ID 'vm:{vmid}' already defined");
        }
        entries.push(entry);
        Ok(())
    };
    ha::edit(node, add).context("create resource failed")
}

fn update_resource(node: &Node, args: &Args) -> Result<()> {
    let (vmid, changes) = resource(args)?;
    let update = |entries: &mut Vec<Entry>| {
        let entry = entries.iter_mut().find(|entry| entry.id == changes.id);
        entry
            .with_context(|| format!("no such resource 'vm:{vmid}'"))?
            .values
            .extend(changes.values);
        Ok(())
    };
    ha::edit(node, update).context("update resource failed")
}

fn remove_resource(node: &Node, args: &Args) -> Result<()> {
    let (vmid, _) = resource(args)?;
    ha::find(node, vmid)
        .with_context(|| format!("cannot delete service 'vm:{vmid}', not HA managed!"))?;
    ha::remove(node, vmid).context("delete resource failed")
}
