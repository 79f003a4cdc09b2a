//! The `pvesh` and `pveversion` stand-ins.

use anyhow::{Context, Result, bail};

use crate::node::{Node, Vmid};
use crate::pve::args::{self, Args, Verb};
use crate::pve::config::encode_text;
use crate::pve::formats::{POOL, STORAGE, VMID, is_vmid};
use crate::pve::pools;
use crate::pve::props::split_list;
use crate::pve::schema::Kind::{Bool, List, OneOf};
use crate::pve::schema::{Field, TEXT};
use crate::pve::storage::Storage;
use crate::pve::volume::Volume;

const POOL_ID: Field = ("poolid", POOL);
const NODE: Field = ("node", TEXT);

#[rustfmt::skip]
pub const PVESH_VERBS: &[Verb] = &[
    Verb::plain(&["create /pools"], &[], &[POOL_ID, ("comment", TEXT)], create_pool),
    Verb::plain(&["set /pools"], &[], &[POOL_ID, ("allow-move", Bool), ("delete", Bool),
        ("vms", List(is_vmid, "value does not look like a valid VM ID"))], update_pool),
    Verb::plain(&["delete /pools"], &[], &[POOL_ID], delete_pool),
    Verb::plain(&["get content"], &[NODE, ("storage", STORAGE)],
        &[("vmid", VMID), ("output-format", OneOf("json"))], list_content),
    Verb::plain(&["delete volume"], &[NODE, ("volume", TEXT)], &[], delete_volume),
    Verb::plain(&["create stop"], &[NODE, ("vmid", VMID)], &[("skiplock", Bool), ("migratedfrom", TEXT)], stop_stray),
];

/// The parameters inside a path are handed on as arguments.
pub fn pvesh(node: &Node, words: &[String]) -> Result<()> {
    let mut words = words.to_vec();
    if let Some(path) = words.get(1).cloned() {
        let spelled = match path.splitn(7, '/').collect::<Vec<_>>()[..] {
            ["", "pools", pool] => vec!["/pools", "--poolid", pool],
            ["", "nodes", node, "storage", storage, "content"] => vec!["content", node, storage],
            ["", "nodes", node, "storage", _, "content", volume] => vec!["volume", node, volume],
            ["", "nodes", node, "qemu", vmid, "status", "stop"] => vec!["stop", node, vmid],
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

fn stop_stray(node: &Node, args: &Args) -> Result<()> {
    let there = node.member(args.required("node")?)?;
    crate::qm::incoming::stop(&there, args.vmid()?, args.required("migratedfrom")?)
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
