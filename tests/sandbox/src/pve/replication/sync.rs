//! One run of a job: it sends the volumes, or removes the job if that is marked.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use anyhow::{Result, anyhow, bail};

use super::state::{self, State};
use super::{Job, volumes};
use crate::node::Node;
use crate::process::Process;
use crate::pve::config::Config;
use crate::pve::storage::Storage;
use crate::pve::volume::Volume;
use crate::pve::zfs::Snapshot;
use crate::pve::{cfs, rrd, ssh};
use crate::units::render_time;
use crate::{files, guest};

struct Run<'a> {
    node: &'a Node,
    job: &'a Job,
    state: State,
    log: &'a dyn Fn(&str),
}

/// The caller holds [`super::lock_guest`]. The job's own log gets each line too.
pub fn run(node: &Node, job: &Job, show: &dyn Fn(&str)) -> Result<()> {
    let file = std::fs::File::create(node.path(&format!("var/log/pve/replicate/{}", job.id())))?;
    let log = |line: &str| {
        files::print_line(
            &file,
            format!("{} {}: {line}", render_time(files::now(), ' '), job.id()),
        );
        show(line);
    };
    let (mut state, started) = (state::read(node, job).unwrap_or_default(), Instant::now());
    // A real run takes more than a second. Here two can share one, and need two snapshot names.
    let now = files::now().max(state.last_sync + 1);
    let process = Process::find(nix::unistd::getpid());
    (state.last_try, state.last_iteration) = (now, now);
    state.last_node.clone_from(&node.spec.name);
    (state.pid, state.ptime) = process.map(|it| (it.pid.as_raw(), it.start_ticks)).unzip();
    state::write(node, job, Some(&state))?;

    log("start replication job");
    let mut run = Run { node, job, state, log: &log };
    let outcome = run.work();
    let mut state = run.state;
    (state.pid, state.ptime) = (None, None);
    state.duration = Some(started.elapsed().as_micros() as f64 / 1e6);
    state.error = outcome.as_ref().err().map(|error| format!("{error:#}"));
    state.fail_count = if outcome.is_ok() { 0 } else { state.fail_count + 1 };
    match &state.error {
        Some(error) => log(&format!("end replication job with error: {error}")),
        None => log("end replication job"),
    }
    let is_removed = outcome.is_ok() && job.removal().is_some();
    state::write(node, job, Some(&state).filter(|_| !is_removed))?;
    outcome
}

fn storages_of(volumes: &[Volume]) -> BTreeSet<String> {
    volumes.iter().map(|volume| volume.storage.id().to_owned()).collect()
}

impl Run<'_> {
    fn work(&mut self) -> Result<()> {
        let Self { node, job, log, .. } = *self;
        let (vmid, config) = (job.guest(), cfs::load(node, job.guest())?);
        let volumes = match job.removal() {
            Some(_) => volumes::on_zfs(node, vmid, &config),
            None => volumes::wanted(node, vmid, &config)?,
        };
        log(&format!("guest => VM {vmid}, running => {}", guest::pid(node, vmid).unwrap_or(0)));
        log(&format!("volumes => {}", Vec::from_iter(volumes.iter().map(Volume::id)).join(",")));
        match job.removal() {
            Some(mode) => self.remove(mode, &volumes),
            None => self.send(&config, &volumes),
        }
    }

    fn remove(&self, mode: &str, volumes: &[Volume]) -> Result<()> {
        let Self { node, job, log, .. } = *self;
        log(&format!("start job removal - mode '{mode}'"));
        if mode == "full" && job.target() != node.spec.name {
            self.prepare_target(&node.member(job.target())?, storages_of(volumes), None)?;
        }
        for volume in volumes {
            volume.existing_size()?;
            volumes::prune(volume, &job.snapshot_prefix(), None, log)?;
        }
        super::edit(node, |jobs| {
            jobs.retain(|other| other.id() != job.id());
            Ok(())
        })?;
        log("job removed");
        Ok(())
    }

    /// Frees the target's replicas that are not `wanted`. A volume is a replica only if it has one
    /// of this job's snapshots.
    fn prepare_target(
        &self,
        target: &Node,
        mut storages: BTreeSet<String>,
        wanted: Option<&[Volume]>,
    ) -> Result<()> {
        let Self { node, job, .. } = *self;
        let log = |line: &str| (self.log)(&format!("(remote_prepare_local_job) {line}"));
        storages.extend(self.state.storeid_list.iter().cloned());
        let work = || {
            anyhow::ensure!(node.reaches(target), ssh::NO_ROUTE);
            anyhow::ensure!(wanted.is_none_or(|wanted| !wanted.is_empty()), "no volumes specified");
            let wanted = wanted.unwrap_or_default();
            for volume in wanted {
                Storage::find(target, volume.storage.id())?.check_enabled()?;
            }
            let is_wanted = |it: &Volume| {
                wanted
                    .iter()
                    .any(|own| (&own.name, own.storage.id()) == (&it.name, it.storage.id()))
            };
            for storage in Storage::enabled(target).iter().filter(|it| storages.contains(it.id())) {
                storage.activate()?;
                for volume in storage.images(Some(job.guest())) {
                    let is_ours = |it: &Snapshot| it.name.starts_with(&job.snapshot_prefix());
                    if !is_wanted(&volume) && volume.snapshots().iter().any(is_ours) {
                        log(&format!("{}: delete stale volume '{}'", job.id(), volume.id()));
                        volume.free()?;
                    }
                }
            }
            Ok(())
        };
        work().map_err(|error: anyhow::Error| {
            log(&format!("{error:#}"));
            anyhow!(ssh::failure(target, &format!("-- pvesr prepare-local-job {}", job.id())))
        })
    }

    /// The newest snapshot that each volume shares with its replica, if it has a replica.
    fn bases(&self, target: &Node, volumes: &[Volume]) -> Result<BTreeMap<String, String>> {
        let (mut bases, mut strangers) = (BTreeMap::new(), Vec::new());
        for volume in volumes {
            let replica = Volume::parse(target, &volume.id())?;
            let theirs = replica.snapshots();
            match volume.snapshots().into_iter().rfind(|ours| theirs.contains(ours)) {
                Some(base) => drop(bases.insert(volume.id(), base.name)),
                None if replica.path().exists() => strangers.push(volume.id()),
                None => {}
            }
        }
        if !strangers.is_empty() {
            bail!(
                "No common base snapshot on volume(s) {}\nPlease remove the problematic volume(s) from the \
                 replication target or delete and re-create the whole job {}",
                strangers.join(","),
                self.job.id()
            );
        }
        Ok(bases)
    }

    fn send(&mut self, config: &Config, volumes: &[Volume]) -> Result<()> {
        let Self { node, job, log, .. } = *self;
        let target = node.member(job.target())?;
        volumes.iter().try_for_each(|volume| volume.existing_size().map(drop))?;
        self.prepare_target(&target, storages_of(volumes), Some(volumes))?;
        let bases = self.bases(&target, volumes)?;
        self.state.storeid_list = Vec::from_iter(storages_of(volumes));

        // A node that has taken the guest over knows the last run only by its snapshots.
        let snapshots = volumes.iter().flat_map(Volume::snapshots);
        let own = snapshots.filter(|it| it.name.starts_with(&job.snapshot_prefix()));
        let time = own.map(|it| it.created + 1).fold(self.state.last_try, u64::max);
        let name = job.snapshot_name(time);
        let freezes = config.enables_agent() && guest::pid(node, job.guest()).is_some();
        if freezes {
            log("freeze guest filesystem");
        }
        for volume in volumes {
            log(&format!("create snapshot '{name}' on {}", volume.id()));
            volume.take_snapshot(&name, time)?;
        }
        if freezes {
            log("thaw guest filesystem");
        }
        if let Err(error) = self.transfer(&target, volumes, &bases, &name) {
            volumes.iter().try_for_each(|volume| volume.delete_snapshot(&name))?;
            return Err(error);
        }
        (self.state.last_try, self.state.last_sync) = (time, time);
        for volume in volumes {
            volumes::prune(volume, &job.snapshot_prefix(), Some(&name), log)?;
            Volume::parse(&target, &volume.id())?.set_snapshots(&volume.snapshots())?;
        }
        rrd::request_refresh(&target);
        Ok(())
    }

    fn transfer(
        &self,
        target: &Node,
        volumes: &[Volume],
        bases: &BTreeMap<String, String>,
        snapshot: &str,
    ) -> Result<()> {
        let (log, rate) = (self.log, self.job.0.get("rate"));
        let shown = rate.map_or("none".to_owned(), |rate| format!("{rate} MByte/s"));
        log(&format!("using secure transmission, rate limit: {shown}"));
        let limit_kib =
            rate.and_then(|rate| crate::units::scaled(rate, 1_000_000)).map(|it| it / 1024);
        for volume in volumes {
            let volid = volume.id();
            log(&match bases.get(&volid) {
                Some(base) => format!("incremental sync '{volid}' ({base} => {snapshot})"),
                None => format!("full sync '{volid}' ({snapshot})"),
            });
            if let Err(error) = volume.send_to(&Volume::parse(target, &volid)?, limit_kib) {
                log(&format!("{error:#}"));
                bail!(
                    "command 'set -o pipefail && pvesm export {volid} zfs' failed: exit code 255"
                );
            }
            log(&format!("successfully imported '{volid}'"));
        }
        Ok(())
    }
}
