//! Answers a step's questions by reading the node.

use std::time::{Duration, Instant};

use drover_proto::Vmid;

use super::Executor;
use crate::cloud_init::{hash_password, snippets};
use crate::disks::{self, Disks};
use crate::driver::guest::{CachedStamps, Guest};
use crate::driver::steps::{Answer, Decision, Question, Seen, Undecided};
use crate::driver::{Failure, Goal, Halt, Reason, Result};
use crate::pve::failures::classify;
use crate::pve::ha_rules::{Section, WantedRules};
use crate::pve::task::{LogReader, Verdict};
use crate::pve::{Config, Extras, Stamps, Upid};
use crate::vm_config::ExpectedConfig;

/// For so long, one read of the stamps serves all steps that find the config unchanged.
const MAX_STAMPS_AGE: Duration = Duration::from_millis(250);

/// Calls `step` until it has every fact that it asks for.
pub async fn decide<T>(
    exec: &mut Executor,
    mut seen: Seen<'_>,
    step: impl Fn(&mut Guest, &Seen) -> Decision<T>,
) -> Result<T> {
    loop {
        let question = match step(&mut exec.guest, &seen) {
            Ok(decided) => return Ok(decided),
            Err(Undecided::Halt(halt)) => return Err(halt),
            Err(Undecided::Ask(question)) => question,
        };
        let answer = answer(exec, &question, seen.config).await?;
        seen.answers.push((question, answer));
    }
}

async fn answer(exec: &mut Executor, question: &Question, config: &Config) -> Result<Answer> {
    use {Answer as A, Question as Q};
    let (context, own) = (exec.context.clone(), exec.guest.vmid());
    let node = &context.node;
    Ok(match question {
        Q::Process => A::Process(node.process_of(own)),
        Q::CleanupPid => A::CleanupPid(node.cleanup_of(own)),
        Q::IsHaResource => A::IsHaResource(node.is_ha_resource(own)?),
        Q::HaKeepsRunning => A::HaKeepsRunning(node.ha_keeps_running(own)?),
        Q::IsUnderHa => {
            A::IsUnderHa(node.ha_resources()?.get(&own).is_some_and(Section::is_managed))
        }
        Q::HaIsOverdue => A::HaIsOverdue(ha_is_overdue(exec)),
        Q::HaMigrationFailure => A::HaMigrationFailure(ha_migration_failure(exec)),
        Q::Ha => A::Ha(node.ha_config()?),
        Q::WantedHaRules => {
            exec.unless_superseded(context.load_pve_version()).await?;
            A::WantedHaRules(wanted_ha_rules(exec))
        }
        Q::ReplicationJobs => A::ReplicationJobs(node.replication_jobs_of(own)?),
        Q::Members => A::Members(node.members()?.list()),
        Q::IsQuorate => A::IsQuorate(node.members()?.quorate()),
        Q::Bridges => A::Bridges(node.bridges()),
        Q::Storages => A::Storages(node.storages()?),
        Q::Pools => A::Pools(node.pools()?),
        Q::PveVersion => A::PveVersion(context.pve_version.get().cloned().unwrap_or_default()),
        Q::ConfigOf(vmid) => A::ConfigOf(node.config(*vmid)?),
        Q::Presence => A::Presence(exec.presence()?),
        Q::LockHolder(vmid) => A::LockHolder(node.lock_holder(*vmid)),
        Q::FlockHolder(vmid) => A::FlockHolder(node.vm_flock(*vmid).map(|it| it.holder())),
        Q::ExclusiveFlockHolder(vmid) => A::ExclusiveFlockHolder(
            node.vm_flock(*vmid).filter(|it| it.exclusive).map(|it| it.holder()),
        ),
        Q::IsBeingWorkedOn => {
            let tasks = exec.guest.order.last_report.tasks.iter();
            let mut workers = tasks.filter_map(|it| Some(it.upid.parse::<Upid>().ok()?.worker()));
            A::IsBeingWorkedOn(workers.any(|it| it.is_alive()) || node.vm_flock(own).is_some())
        }
        Q::ReportOf(uid) => {
            exec.sources.insert(uid.clone(), context.reports.follow(uid));
            A::ReportOf(context.reports.state_of(uid))
        }
        Q::OtherUser(volumes) => A::OtherUser(context.volume_users.of(node, own, volumes)?),
        Q::Expected => A::Expected(expected_config(exec, config, exec.guest.is_building())?),
        Q::Disks => A::Disks(disks(exec, config).await?),
        Q::DisksIfAvailable => A::DisksIfAvailable(match disks(exec, config).await {
            Err(Halt::Retryable(failure)) if failure.reason() == Reason::StorageUnavailable => None,
            disks => Some(disks?),
        }),
        Q::HasPendingDrift => {
            let slots = disks(exec, config).await?.slots(config);
            let drift = expected_config(exec, config, false)?.drift(node, config, Some(slots))?;
            A::HasPendingDrift(drift.iter().any(|it| it.pending))
        }
        Q::StampsOf((vmid, config)) => A::StampsOf(stamps_of(exec, *vmid, config).await?),
        Q::StampsOn(id) => {
            let volumes = exec.volumes(own, std::slice::from_ref(id), Instant::now()).await?;
            let stamps = context.storages.stamps(id, volumes.into_iter().collect(), Instant::now());
            A::StampsOn(stamps.await.map_err(Halt::storage_unavailable)?)
        }
    })
}

fn last_task(exec: &Executor) -> Option<Upid> {
    exec.guest.entry.report.tasks.last()?.upid.parse().ok()
}

fn ha_migration_failure(exec: &Executor) -> Option<Failure> {
    let (node, vmid) = (&exec.context.node, exec.guest.vmid().to_string());
    let request = last_task(exec)?;
    let is_it = |task: &Upid| {
        task.kind == "qmigrate" && task.id == vmid && task.start_ticks >= request.start_ticks
    };
    let task = node.tasks_since(request.started).into_iter().rfind(is_it)?;
    let mut log = LogReader::default();
    log.feed(node.read_task_log(&task).ok()?.as_bytes());
    let Verdict::Error(message) = log.verdict? else { return None };
    Some(classify(format!("HA could not move it: {message}"), &log.recent).1)
}

/// HA's manager and the node's own each act once in ten seconds.
const HA_DELAY_MS: i64 = 40_000;

fn ha_is_overdue(exec: &Executor) -> bool {
    last_task(exec).is_some_and(|it| drover_proto::now_ms() - it.started * 1000 > HA_DELAY_MS)
}

/// A VM that is leaving, or whose file no longer asks for them, is to be in none.
fn wanted_ha_rules(Executor { context, guest, .. }: &Executor) -> Option<WantedRules> {
    let order = &guest.order;
    let rules = if order.goal == Goal::Present && order.settings.ha_rules {
        order.ha_rules.clone()
    } else {
        Vec::new()
    };
    Some(WantedRules::new(order.vmid, &guest.ca, context.pve_version.get()?, rules))
}

async fn stamps_of(exec: &Executor, vmid: Vmid, config: &Config) -> Result<Stamps> {
    let stamps = disks::read_stamps(&exec.context.storages, vmid, config, Instant::now());
    exec.unless_superseded(stamps).await?.map_err(Halt::storage_unavailable)
}

/// Identifies the disks in the guest's own config, and puts them in its report.
pub async fn disks(exec: &mut Executor, config: &Config) -> Result<Disks> {
    // Nobody else has had a guest that is being built, so only a new disk is worth another read.
    let (vmid, is_new) = (exec.guest.vmid(), exec.guest.is_new() && exec.guest.has_work());
    let is_current = |cached: &CachedStamps| {
        (cached.digest == config.digest && cached.read_at.elapsed() < MAX_STAMPS_AGE)
            || (is_new && disks::are_all_stamped(&cached.stamps, vmid, config))
    };
    let cached = match exec.guest.stamps.take().filter(is_current) {
        Some(cached) => cached,
        None => {
            let stamps = stamps_of(exec, vmid, config).await?;
            CachedStamps { stamps, digest: config.digest.clone(), read_at: Instant::now() }
        }
    };
    let vm = (exec.guest.order.uid.as_str(), vmid, config);
    let node = &exec.context.node;
    let disks = disks::read(node, &node.storages()?, vm, &cached.stamps, &exec.disk_history())?;
    exec.guest.stamps = Some(cached);
    exec.guest.entry.report.holdings = Some(disks.holdings(config));
    Ok(disks)
}

/// What the config should be. `is_new` adds what only a new VM is given.
pub fn expected_config(exec: &Executor, config: &Config, is_new: bool) -> Result<ExpectedConfig> {
    let Executor { context, guest, .. } = exec;
    let (order, mut settings) = (&guest.order, guest.order.settings.clone());
    settings.nics.take_if(|nics| nics.implied && !is_new);
    let init = settings.cloud_init.clone().unwrap_or_default();
    let password = init.password.map(|digest| context.secrets.get(&digest)).transpose()?;
    let password = password.map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    let windows =
        settings.options.get("ostype").map_or(config.is_windows(), |os| os.starts_with('w'));
    // Cloudbase-Init takes only the password itself.
    let stored =
        |typed: String| if windows { Ok(typed) } else { hash_password(&typed, &order.uid) };
    let parts = [("vendor", init.vendor_data), ("user", init.user_data)].into_iter();
    let parts = parts.filter_map(|(part, it)| Some((part, snippets::volume(context, &it?))));
    let extras = Extras {
        storages: context.node.storages()?,
        password: password.map(stored).transpose()?,
        snippets: parts.collect(),
        name: (!order.spec.adopted).then(|| order.name.clone()),
        description: settings.description.as_ref().map(|text| guest.marker().added_to(text)),
        untagged: order.spec.adopted,
        ..Extras::default()
    };
    let stale_process = guest.entry.report.stale_process.clone();
    let ha_rules = wanted_ha_rules(exec).filter(|_| settings.ha_rules);
    Ok(ExpectedConfig {
        vmid: order.vmid,
        settings,
        extras,
        stale_process,
        ha_rules,
        peers: order.peers.clone(),
    })
}
