//! Resource pools: the `pool:NAME:COMMENT:VMIDS:STORAGES:` lines of `user.cfg`.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, bail};

use super::{cfs, lock};
use crate::files;
use crate::node::{Node, Vmid};

#[derive(Clone, Default, PartialEq)]
pub struct Pool {
    pub comment: String,
    pub vmids: BTreeSet<Vmid>,
    storages: String,
}

pub type Pools = BTreeMap<String, Pool>;

fn parse(text: &str) -> Pools {
    let pool = |line: &str| {
        let mut fields = line.strip_prefix("pool:")?.split(':').map(str::to_owned);
        let name = fields.next()?;
        let comment = fields.next().unwrap_or_default();
        let members = fields.next().unwrap_or_default();
        let vmids = members.split(',').filter_map(|vmid| vmid.parse().ok()).collect();
        Some((name, Pool { comment, vmids, storages: fields.next().unwrap_or_default() }))
    };
    text.lines().filter_map(pool).collect()
}

pub fn check_exists(node: &Node, name: &str) -> Result<()> {
    if !parse(&files::text(&cfs::path(node, "user.cfg"))).contains_key(name) {
        bail!("403 Permission check failed (pool '{name}' does not exist)");
    }
    Ok(())
}

/// Changes the pools under the cluster-wide lock. `failure` prefixes any error.
pub fn edit(
    node: &Node,
    failure: &str,
    change: impl FnOnce(&mut Pools) -> Result<()>,
) -> Result<()> {
    let attempt = || {
        let _lock = lock::cluster(node, "file-user_cfg")?;
        let text = files::text(&cfs::path(node, "user.cfg"));
        let mut pools = parse(&text);
        change(&mut pools)?;
        if pools == parse(&text) {
            return Ok(());
        }
        let others = text.lines().filter(|line| !line.starts_with("pool:"));
        let mut new: String = others.map(|line| format!("{line}\n")).collect();
        for (name, Pool { comment, vmids, storages }) in &pools {
            let vmids: Vec<String> = vmids.iter().map(Vmid::to_string).collect();
            new += &format!("pool:{name}:{comment}:{}:{storages}:\n", vmids.join(","));
        }
        cfs::write(node, "user.cfg", &new)
    };
    anyhow::Context::context(attempt(), failure.to_owned())
}

pub fn add_vm(node: &Node, name: &str, vmid: Vmid) -> Result<()> {
    edit(node, "add VM to pool failed", |pools| {
        if let Some(pool) = pools.get_mut(name) {
            pool.vmids.insert(vmid);
        }
        Ok(())
    })
}

pub fn remove_vm(node: &Node, vmid: Vmid) -> Result<()> {
    edit(node, &format!("access permissions cleanup for VM {vmid} failed"), |pools| {
        for pool in pools.values_mut() {
            pool.vmids.remove(&vmid);
        }
        Ok(())
    })
}
