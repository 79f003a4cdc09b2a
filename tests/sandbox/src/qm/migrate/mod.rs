//! `qm migrate`: local volumes are copied, a running guest follows, and then the config moves.

mod checks;
mod finish;
mod live;
mod offline;
mod replicas;
mod scan;
mod ssh;
mod storage_map;

use std::cell::Cell;
use std::collections::BTreeMap;
use std::time::Instant;

use anyhow::{Result, anyhow, bail};

use self::scan::Locals;
pub use self::storage_map::StorageMap;
use crate::faults::{self, Point};
use crate::node::{Node, Vmid};
use crate::pve::args::{self, Args};
use crate::pve::config::Config;
use crate::pve::mirror::Mirrors;
use crate::pve::props::Props;
use crate::pve::volume::Volume;
use crate::pve::{cfs, ha, lock, replication, task};
use crate::{guest, ha_manager};

const INTERRUPTED: &str = "interrupted by signal";

struct Migration<'a> {
    node: &'a Node,
    target: &'a Node,
    args: &'a Args,
    map: StorageMap,
    vmid: Vmid,
    running: bool,
    locals: Locals<'a>,
    /// The target's volume for each volume id of the source. An abort frees only these.
    copies: BTreeMap<String, Volume<'a>>,
    /// The mirrored drives, as the target names them.
    mirrored: BTreeMap<String, Props>,
    had_problems: Cell<bool>,
    was_signalled: Cell<bool>,
}

fn log(message: impl std::fmt::Display) {
    let now = time::OffsetDateTime::now_utc();
    say!("{} {:02}:{:02}:{:02} {message}", now.date(), now.hour(), now.minute(), now.second());
}

pub fn run(node: &Node, args: &Args) -> Result<()> {
    let (vmid, name) = (args.vmid()?, args.required("target")?);
    if name == node.spec.name {
        return Err(args::invalid("target", "target is local node."));
    }
    cfs::check_quorum(node)?;
    let target = node.member(name)?;
    let config = cfs::load(node, vmid)?;
    config.check_lock()?;
    match (guest::pid(node, vmid).is_some(), args.flag("online")) {
        (true, false) => bail!("can't migrate running VM without --online"),
        (false, true) => warn!("VM isn't running. Doing offline migration instead."),
        (true, true) => replicas::check_target(node, vmid, name, args.flag("force"))?,
        (false, false) => {}
    }
    let map = StorageMap::of(args)?;
    checks::storages(node, &target, &map, &config)?;
    if ha::intercepts(node, vmid) {
        return task::run(node, "hamigrate", vmid, || {
            say!("Requesting HA migration for VM {vmid} to node {name}");
            ha_manager::request_migration(node, vmid, name).map_err(|error| {
                warn!("{error:#}");
                anyhow!("command 'ha-manager migrate vm:{vmid} {name}' failed: exit code 255")
            })
        });
    }
    let mut migration = Migration {
        node,
        target: &target,
        args,
        map,
        vmid,
        running: false,
        locals: Locals::new(),
        copies: BTreeMap::new(),
        mirrored: BTreeMap::new(),
        had_problems: Cell::new(false),
        was_signalled: Cell::new(false),
    };
    task::run(node, "qmigrate", vmid, || {
        let start = Instant::now();
        let outcome = migration.work();
        let seconds = start.elapsed().as_secs();
        let duration = format!(
            "(duration {:02}:{:02}:{:02})",
            seconds / 3600,
            seconds / 60 % 60,
            seconds % 60
        );
        if let Err(error) = outcome {
            log(format!("ERROR: migration aborted {duration}: {error:#}"));
            bail!("migration aborted");
        }
        if migration.had_problems.get() {
            log(format!("ERROR: migration finished with problems {duration}"));
            bail!("migration problems");
        }
        log(format!("migration finished successfully {duration}"));
        Ok(())
    })
}

impl<'a> Migration<'a> {
    /// Fails only up to the end of phase 1. Later failures are problems, wherever the VM ends up.
    fn work(&mut self) -> Result<()> {
        let Self { node, target, vmid, .. } = *self;
        let is_replicated = !replication::jobs_of(node, vmid).is_empty();
        let _sync_lock =
            is_replicated.then(|| replication::lock_guest(node, vmid, 10)).transpose()?;
        let _lock = lock::vm(node, vmid)?;
        node.interrupt_message.set(INTERRUPTED);
        let mut config = cfs::load(node, vmid)?;
        self.running = guest::pid(node, vmid).is_some();
        if self.running && !self.args.flag("online") {
            bail!("can't migrate running VM without --online");
        }
        self.check(&config)?;

        log(format!("starting migration of VM {vmid} to node '{}' (127.0.0.1)", target.spec.name));
        if let Err(error) = self.lock_and_send(&mut config) {
            log(format!("ERROR: {error:#}"));
            log("aborting phase 1 - cleanup resources");
            self.unlock_source(&mut config);
            self.free_copies();
            return Err(error);
        }
        let mut mirrors = Mirrors::new(node, vmid);
        if self.running
            && let Err(error) = self.send_guest(&config, &mut mirrors)
        {
            self.tolerate(Err(anyhow!("online migrate failure - {error:#}")));
            self.undo_live(&mut config, &mut mirrors);
            return Ok(());
        }
        let finished = self.finish(config);
        self.tolerate(finished);
        Ok(())
    }

    fn lock_and_send(&mut self, config: &mut Config) -> Result<()> {
        config.set("lock", "migrate");
        cfs::store(self.node, self.vmid, config)?;
        faults::reach(self.node, Point::Stub)?;
        self.locals = self
            .scan(config)
            .map_err(|error| anyhow!("Problem found while scanning volumes - {error:#}"))?;
        scan::update_sizes(config, &self.locals)?;
        cfs::store(self.node, self.vmid, config)?;
        self.replicate()?;
        self.send_offline()
    }

    fn limit_kib(&self) -> Option<u64> {
        self.args.number("bwlimit").filter(|limit| *limit > 0)
    }

    fn note_copy(&mut self, volid: String, copy: Volume<'a>) {
        log(format!("volume '{volid}' is '{}' on the target", copy.id()));
        self.copies.insert(volid, copy);
    }

    fn tolerate(&self, step: Result<()>) {
        if let Err(error) = step {
            log(format!("ERROR: {error:#}"));
            self.had_problems.set(true);
        }
    }

    fn unlock_source(&self, config: &mut Config) {
        config.main.remove("lock");
        self.tolerate(cfs::store(self.node, self.vmid, config));
    }

    fn free_copies(&self) {
        let is_replica = |volid: &str| self.locals.get(volid).is_some_and(|local| local.replicated);
        for (_, copy) in self.copies.iter().filter(|(volid, _)| !is_replica(volid)) {
            self.tolerate(self.on_target(&format!("pvesm free {}", copy.id()), || copy.free()));
        }
    }
}
