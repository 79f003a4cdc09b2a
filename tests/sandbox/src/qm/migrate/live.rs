//! Phase 2: a guest waits on the target, and gets the running one's disks and memory.

use anyhow::{Context, Result, bail};

use super::{Migration, log};
use crate::faults::{self, Point};
use crate::guest;
use crate::guest::state::{self, State};
use crate::pve::config::{self, Config};
use crate::pve::mirror::Mirrors;
use crate::pve::props::Props;
use crate::pve::volume::Volume;
use crate::units::{GIB, KIB, MIB, render_bytes};

impl Migration<'_> {
    pub(super) fn send_guest(&mut self, config: &Config, mirrors: &mut Mirrors) -> Result<()> {
        self.start_target(config)?;
        log("start remote tunnel");
        log("ssh tunnel ver 1");
        faults::reach(self.node, Point::Started)?;
        if !self.mirrored.is_empty() {
            self.mirror_disks(config, mirrors)?;
        }
        self.send_memory(config)?;
        if !mirrors.is_empty() {
            say!("all 'mirror' jobs are ready");
            mirrors.complete();
        }
        faults::reach(self.node, Point::Switched)?;
        self.node.check_interrupt()
    }

    /// A start that fails has named none of the volumes it made, so nothing frees them.
    fn start_target(&mut self, config: &Config) -> Result<()> {
        let (vmid, from, to) = (self.vmid, &self.node.spec.name, &self.target.spec.name);
        log(format!("starting VM {vmid} on remote node '{to}'"));
        let mut line = format!("start {vmid} --skiplock --migratedfrom {from} --stateuri unix");
        if self.locals.values().any(|local| local.mirrored) {
            let map = self.args.get("targetstorage").unwrap_or("1").replace(' ', ",");
            line += &format!(" --targetstorage {map}");
        }
        let sent = config::drives(&config.main).into_iter().filter_map(|(key, drive)| {
            Some(format!("offline_volume: {key}: {}\n", self.copies.get(&drive.head)?.id()))
        });
        let reused = self.locals.iter().filter(|(_, local)| local.mirrored && local.replicated);
        let reused = reused.map(|(volid, _)| format!("replicated_volume: {volid}\n"));
        let output = self.target_qm(&line, &sent.chain(reused).collect::<String>())?;
        self.node.check_interrupt().ok().context("remote command failed with exit code -1")?;
        for line in String::from_utf8_lossy(&output.stdout).lines() {
            let export = line.split_once(":exportname=drive-");
            if let Some((key, drive)) = export.and_then(|(_, rest)| rest.split_once(" volume:")) {
                let drive = Props::drive(drive);
                let old = Props::drive(config.get(key).context("no such drive")?).head;
                self.note_copy(old, Volume::parse(self.target, &drive.head)?);
                self.mirrored.insert(key.to_owned(), drive);
            } else if let Some(text) = line.strip_prefix("QEMU: ") {
                log(format!("[{to}] {text}"));
            }
        }
        for line in String::from_utf8_lossy(&output.stderr).lines() {
            log(format!("[{to}] {line}"));
        }
        if !output.status.success() {
            bail!("remote command failed with exit code 255");
        }
        Ok(())
    }

    fn mirror_disks(&self, config: &Config, mirrors: &mut Mirrors) -> Result<()> {
        log("starting storage migration");
        let socket = format!("/run/qemu-server/{}_nbd.migrate", self.vmid);
        for (key, drive) in &self.mirrored {
            log(format!("{key}: start migration to nbd:unix:{socket}:exportname=drive-{key}"));
            let old = Props::drive(config.get(key).context("no such drive")?).head;
            let (source, copy) =
                (Volume::parse(self.node, &old)?, Volume::parse(self.target, &drive.head)?);
            mirrors.run(key, &source, &copy, self.limit_kib())?;
        }
        log("switching mirror jobs to actively synced mode");
        mirrors.synchronise();
        Ok(())
    }

    fn send_memory(&self, config: &Config) -> Result<()> {
        let Self { node, target, vmid, .. } = *self;
        let socket = format!("unix:/run/qemu-server/{vmid}.migrate");
        let bytes = config.memory_mib().saturating_mul(MIB);
        log(format!("starting online/live migration on {socket}"));
        log("set migration capabilities");
        let limit = self.limit_kib().map(|limit| render_bytes(limit.saturating_mul(KIB)));
        limit.iter().for_each(|limit| log(format!("migration speed limit: {limit}/s")));
        log("migration downtime limit: 100 ms");
        log(format!("migration cachesize: {}", render_bytes((bytes / 10).next_power_of_two())));
        log("set migration parameters");
        log(format!("start migrate command to {socket}"));

        let is_broken = || {
            !node.reaches(target) || [node, target].iter().any(|it| guest::pid(it, vmid).is_none())
        };
        let (total, speed) = (render_bytes(bytes), limit.unwrap_or(render_bytes(GIB)));
        if !is_broken() {
            state::note_sender(target, vmid)?;
            let half = render_bytes(bytes / 2);
            log(format!("migration active, transferred {half} of {total} VM-state, {speed}/s"));
            faults::reach(node, Point::Memory)?;
            node.wait_for(None, || faults::copy_rate(node) != Some(0) || is_broken())?;
        }
        if is_broken() {
            log("migration status error: failed");
            bail!("aborting");
        }
        state::set(node, vmid, State::PostMigrate)?;
        state::set(target, vmid, State::Paused)?;
        log(format!("average migration speed: {speed}/s - downtime 12 ms"));
        log(format!("migration completed, transferred {total} VM-state"));
        log("migration status: completed");
        Ok(())
    }

    pub(super) fn undo_live(&self, config: &mut Config, mirrors: &mut Mirrors) {
        let Self { node, vmid, .. } = *self;
        log("aborting phase 2 - cleanup resources");
        log("migrate_cancel");
        if state::of(node, vmid) == Some(State::PostMigrate) {
            self.tolerate(state::set(node, vmid, State::Running));
        }
        self.unlock_source(config);
        mirrors.cancel();
        let stop = format!("stop {vmid} --skiplock --migratedfrom {}", node.spec.name);
        self.tolerate(self.target_qm_quietly(&stop));
        self.free_copies();
    }
}
