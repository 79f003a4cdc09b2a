//! The node's inventory, taken when the coordinator asks.

use std::collections::BTreeMap;
use std::io;
use std::time::Instant;

use drover_proto::{Vmid, now_ms, pb};
use futures_util::future::join_all;
use sysinfo::{CpuRefreshKind, MemoryRefreshKind, RefreshKind, System};

use crate::context::Context;
use crate::disks::{self, Ledger};
use crate::pve::ha_rules::Section;
use crate::pve::storage::{IMAGE_CONTENT, Storage};
use crate::pve::usage::{FileSystem, Usage, parse_status};
use crate::pve::{Call, Config, facts, file_name, pool_of, replication};
use crate::vm_config::Marker;

pub async fn take(context: &Context, request: &pb::Survey) -> io::Result<pb::Inventory> {
    let node = &context.node;
    let usage = node.usage();
    let described = async {
        node.learn_abilities(&context.runner).await?;
        let enabled = node.storages()?;
        io::Result::Ok((storages(context, &enabled, &usage).await, enabled))
    };
    // A plan is usually followed by an apply, whose first call should not wait for Perl.
    let asked = async {
        context.runner.warm_up().await;
        context.schema.ask(node, &context.runner, &request.options).await
    };
    let (described, pve_version, (qemu_version, refused)) =
        tokio::join!(described, context.load_pve_version(), asked);
    let (mut storages, enabled) = described?;
    let (mut all_jobs, states) = (node.replication_jobs()?, node.replication_states());
    if all_jobs.values().flatten().any(|job| job.target == *node.name) {
        date_replicas(context, &enabled, &mut storages).await;
    }

    let (members, listed, pools) = (node.members()?, node.vmlist()?, node.pools()?);
    let located = listed.iter().map(|(vmid, it)| (*vmid, (it.node.as_str(), it.is_container())));
    let mut locations: BTreeMap<Vmid, (&str, bool)> = located.collect();
    locations.extend(node.own_vmids().into_iter().map(|vmid| (vmid, (node.name.as_str(), false))));
    let (mut guests, began) = (Vec::new(), Instant::now());
    let ha = node.ha_resources()?;
    for (&vmid, &(at, container)) in &locations {
        let here = at == node.name.as_str();
        let is_wanted = request.other_nodes && !request.covered_nodes.iter().any(|it| it == at);
        if !here && !is_wanted {
            continue;
        }
        let config =
            if container { node.container_config(at, vmid)? } else { node.config_on(at, vmid)? };
        let Some(config) = config else { continue };
        let running = match (here, container) {
            (true, false) => node.is_running(vmid),
            _ => usage.running.contains(&vmid.get()) || (here && node.container_is_running(vmid)),
        };
        let mark = Marker::find(&config.description, &context.ca, vmid);
        let other = Marker::of_other(&config.description, &context.ca, vmid);
        let (other_ca, other_mark) =
            other.filter(|_| mark.is_none()).map(|it| (it.ca, it.mark)).unzip();
        let ours = match mark.as_ref().filter(|_| here) {
            Some(mark) => {
                describe_ours(context, &enabled, (&mark.uid, vmid, &config), began).await?
            }
            None => pb::Guest::default(),
        };
        let lock_holder = config.lock().filter(|_| here).and_then(|_| node.lock_holder(vmid));
        let cloned_from = Marker::inherited(&config.description, &context.ca, vmid);
        let mut jobs = replication::seen_from(at, all_jobs.remove(&vmid).unwrap_or_default());
        jobs.retain(|job| !job.is_leaving);
        let jobs = replication::with_last_runs(jobs, vmid, &states);
        guests.push(pb::Guest {
            drift: ours.drift,
            holdings: ours.holdings,
            protection: ours.protection,
            pool: pool_of(&pools, vmid),
            node: at.to_owned(),
            container,
            running,
            lock_holder: lock_holder.unwrap_or_default(),
            mark,
            other_mark,
            other_ca: other_ca.unwrap_or_default(),
            cloned_from: cloned_from.unwrap_or_default(),
            mobility: (!container && !config.is_template()).then(|| pb::Mobility {
                replication_failures: (jobs.iter().filter(|_| here))
                    .filter_map(|job| {
                        Some(format!(
                            "to {} fails: {}",
                            job.target,
                            job.last_run.error.as_ref()?.lines().next()?
                        ))
                    })
                    .collect(),
                replicas: jobs.into_iter().map(|job| job.target).collect(),
                ..facts::mobility(&config, ha.get(&vmid).is_some_and(Section::is_managed))
            }),
            ..facts::describe(vmid, &config, &enabled)
        });
    }

    let hardware = RefreshKind::nothing()
        .with_cpu(CpuRefreshKind::nothing())
        .with_memory(MemoryRefreshKind::nothing().with_ram());
    let system = std::cell::LazyCell::new(|| System::new_with_specifics(hardware));
    let cores = |system: &System| system.cpus().len().try_into().unwrap_or(u32::MAX);
    let memory = System::total_memory;
    let (first_vmid, last_vmid) = node.free_range()?;
    let [cpu_model, cpu_flags] = node.processor();
    Ok(pb::Inventory {
        pve_version,
        cores: usage.cores.unwrap_or_else(|| system.as_ref().map_or(0, cores)),
        memory_bytes: usage.memory.unwrap_or_else(|| system.as_ref().map_or(0, memory)),
        quorate: members.quorate(),
        clock_ms: now_ms(),
        storages,
        bridges: node.bridges(),
        guests,
        vmids: locations.iter().map(|(vmid, (at, _))| (vmid.get(), (*at).to_owned())).collect(),
        members: members.list(),
        pools: pools.into_keys().collect(),
        pci: node.pci_mappings()?,
        first_vmid,
        last_vmid,
        host_options: context.settings.allow_host_options,
        preloaded: context.runner.is_preloaded(),
        agent_version: drover_proto::Version::own().to_string(),
        live_cas: super::peers::live_cas(context),
        cpu_model,
        cpu_flags,
        host: Some(pb::Host { qemu_version, refused, can_bake: true, ..node.describe_host()? }),
        trouble: context.save_failure.lock().clone().unwrap_or_default().message,
    })
}

/// A pool that cannot be listed shows no replicas, and so none is offered.
async fn date_replicas(context: &Context, enabled: &[Storage], described: &mut [pb::Storage]) {
    for (storage, pool) in enabled.iter().filter_map(|it| Some((it, it.zfs_pool()?))) {
        let Some(described) =
            described.iter_mut().find(|it| it.id == storage.id && it.trouble.is_empty())
        else {
            continue;
        };
        let listing = context
            .runner
            .query(&Call::list_zfs_snapshots(pool), context.settings.storage_timeout)
            .await
            .unwrap_or_default();
        let syncs = replication::last_syncs(&listing);
        for volume in &mut described.volumes {
            volume.replicated_ms = syncs.get(file_name(&volume.id)).copied().unwrap_or_default();
        }
    }
}

/// The drift, disks and protection of a guest that carries our marker.
async fn describe_ours(
    context: &Context,
    enabled: &[Storage],
    (uid, vmid, config): (&str, Vmid, &Config),
    since: Instant,
) -> io::Result<pb::Guest> {
    let mut history = context.disk_histories.get(uid).as_deref().cloned().unwrap_or_default();
    if let Some(ledger) = Ledger::find(&config.description, uid) {
        history.protection = history.protection.latest(&ledger.protection);
    }
    let read = async |since| {
        let stamps = disks::read_stamps(&context.storages, vmid, config, since).await?;
        disks::read(&context.node, enabled, (uid, vmid, config), &stamps, &history)
            .map_err(|it| it.to_string())
    };
    // The listing that all guests share may be older than this one's newest disk.
    let disks = match read(since).await {
        Ok(disks) if disks.has_missing_volume() => read(Instant::now()).await,
        disks => disks,
    };
    let slots = disks.as_ref().ok().map(|disks| disks.slots(config));
    let drift = context.expected_configs.get(uid).map(|it| it.drift(&context.node, config, slots));
    let unknown = |trouble| pb::Holdings { trouble, ..Default::default() };
    Ok(pb::Guest {
        drift: drift.transpose()?.unwrap_or_default(),
        holdings: Some(disks.map_or_else(unknown, |disks| disks.holdings(config))),
        protection: Some(history.protection),
        ..Default::default()
    })
}

async fn storages(context: &Context, enabled: &[Storage], usage: &Usage) -> Vec<pb::Storage> {
    let began = Instant::now();
    let is_usable = |storage: &&Storage| {
        IMAGE_CONTENT.iter().chain(&["images", "snippets"]).any(|content| storage.holds(content))
    };
    let wanted: Vec<&Storage> = enabled.iter().filter(is_usable).collect();
    let status = async {
        // It probes every storage, so it is run only when pvestatd has nothing to say of one.
        if wanted.iter().all(|storage| usage.storages.contains_key(&storage.id)) {
            return Ok(BTreeMap::new());
        }
        let (call, limit) = (Call::storage_status(), context.settings.storage_timeout);
        context.runner.query(&call, limit).await.map(|it| parse_status(&it))
    };
    let described = join_all(wanted.iter().map(|storage| describe(context, storage, began)));
    let (status, described) = tokio::join!(status, described);
    let with_space = |(mut storage, file_system): (pb::Storage, Option<FileSystem>)| {
        let probed = status.as_ref().ok().and_then(|spaces| spaces.get(&storage.id));
        match (probed.or(usage.storages.get(&storage.id)), &status) {
            (Some(space), _) => {
                (storage.total_bytes, storage.used_bytes) = (space.total, space.used);
                storage.available_bytes = file_system.and_then(|it| it.available_of(*space));
            }
            (None, _) if !storage.trouble.is_empty() => {}
            (None, Ok(_)) => storage.trouble = format!("storage {} is not active", storage.id),
            (None, Err(why)) => {
                storage.trouble = format!("the state of storage {} is unknown: {why}", storage.id);
            }
        }
        storage
    };
    described.into_iter().map(with_space).collect()
}

async fn describe(
    context: &Context,
    storage: &Storage,
    since: Instant,
) -> (pb::Storage, Option<FileSystem>) {
    let mut described = pb::Storage {
        id: storage.id.clone(),
        r#type: storage.kind.clone(),
        shared: storage.is_shared(),
        content: storage.content().into_iter().map(str::to_owned).collect(),
        thin: storage.is_thin(),
        linked_clones: storage.has_linked_clones(),
        file_based: storage.is_file_based(),
        cannot_rename: !storage.renames(),
        streams: storage.streams().to_vec(),
        ..Default::default()
    };
    let mut file_system = None;
    let listing = async {
        if storage.holds("images") {
            described.volumes = context.storages.volumes(storage, since).await?.to_vec();
        }
        described.files = context.storages.files(storage).await?;
        if let Some(folder) = storage.folder("").map(|folder| context.node.path(folder)) {
            let read = move || Ok(FileSystem::of(&folder));
            file_system = context.storages.visit(&storage.id, read).await?;
        }
        Ok::<_, String>(())
    };
    described.trouble = listing.await.err().unwrap_or_default();
    (described, file_system)
}
