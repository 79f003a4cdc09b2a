//! Where the run takes place, checked before anything is made.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::Args;
use crate::drover::{Applied, Drover, Node, Storage, Vm};
use crate::proxmox::Proxmox;
use crate::samples::random_hex;
use crate::teardown::Made;

const FEWEST_VMIDS: u32 = 16;
/// So many new VMs that are alike earn a preset.
pub const CROWD: u32 = 16;
/// With a preset among the bases.
pub const VMIDS_FOR_ALL: u32 = 20 + CROWD;
const MOST_NODES: usize = 3;

/// How the range is shared out.
pub struct Vmids {
    pub template: u32,
    pub bystander: u32,
    pub from_image: RangeInclusive<u32>,
    pub clones: RangeInclusive<u32>,
    /// Of the stories that follow one VM, one after the other.
    pub single: u32,
    /// Unset when the range has no room for it.
    pub crowd: Option<RangeInclusive<u32>>,
    pub bases: RangeInclusive<u32>,
    pub all: RangeInclusive<u32>,
}

pub struct Site {
    pub args: Args,
    pub drover: Drover,
    pub proxmox: Proxmox,
    /// Begins the name of everything this run makes.
    pub run: String,
    pub cluster: String,
    /// Those that get VMs.
    pub nodes: Vec<String>,
    /// The same, as drover described them.
    pub members: Vec<Node>,
    /// The one of them that gets the template and the bystander.
    pub home: String,
    pub storage: Storage,
    pub vmids: Vmids,
    /// Ids of the images that drover held before this run.
    pub older_images: BTreeSet<String>,
    pub folder: TempDir,
}

impl Site {
    pub fn survey(mut args: Args) -> Result<Self> {
        let (first, last) = (args.vmids.first().get(), args.vmids.last().get());
        ensure!(
            last - first + 1 >= FEWEST_VMIDS,
            "--vmids {} is too few; give {FEWEST_VMIDS} or more",
            args.vmids
        );
        if let Some(image) = &mut args.image {
            *image =
                image.canonicalize().with_context(|| format!("--image {}", image.display()))?;
        }
        let drover = Drover::find(args.config.clone());
        let joined = drover.nodes()?;
        let cluster = choose_cluster(&joined, args.cluster.as_deref())?;
        let fit = joined.iter().filter(|node| node.cluster == cluster).filter_map(|node| {
            let storage = disk_storages(node).find(|it| it.id == args.storage)?;
            let usable = !node.cordoned
                && storage.content.iter().any(|content| content == "images")
                && node.bridges.as_ref()?.contains(&args.bridge);
            usable.then(|| (node.name.clone(), storage.clone()))
        });
        let fit: Vec<(String, Storage)> = fit.take(MOST_NODES).collect();
        let (home, storage) = fit.first().cloned().with_context(|| {
            format!(
                "no connected, uncordoned node of {cluster} has bridge {} and storage {} for VM disks; \
                 `drover nodes` lists what they have",
                args.bridge, args.storage
            )
        })?;
        let spare = if last - first + 1 >= VMIDS_FOR_ALL { CROWD } else { 0 };
        let in_use = |node: &&Node| {
            node.cluster == cluster && fit.iter().any(|(name, _)| *name == node.name)
        };
        let members: Vec<Node> = joined.iter().filter(in_use).cloned().collect();
        let site = Self {
            members,
            proxmox: Proxmox::new(args.run.as_deref())?,
            run: format!("acceptance-{}", random_hex(3)?),
            nodes: fit.into_iter().map(|(node, _)| node).collect(),
            vmids: Vmids {
                template: first,
                bystander: first + 1,
                from_image: first + 2..=first + 4,
                clones: first + 5..=first + 8,
                single: first + 9,
                crowd: (spare > 0).then(|| last - spare + 1..=last),
                bases: first + 10..=last - spare,
                all: first..=last,
            },
            older_images: drover.images()?.into_iter().map(|image| image.id).collect(),
            folder: TempDir::new()?,
            args,
            drover,
            cluster,
            home,
            storage,
        };
        let taken = site.occupants(&[])?;
        let range = site.args.vmids;
        ensure!(taken.is_empty(), "{range} holds {}; choose an unused range", taken.join(", "));
        Ok(site)
    }

    /// Every guest and volume in the range, but for those of `except`.
    pub fn occupants(&self, except: &[u32]) -> Result<Vec<String>> {
        let counts = |vmid: &u32| self.vmids.all.contains(vmid) && !except.contains(vmid);
        let (mut found, mut shared_seen) = (BTreeSet::new(), BTreeSet::new());
        let nodes = self.drover.nodes()?;
        let nodes: Vec<&Node> = nodes.iter().filter(|node| node.cluster == self.cluster).collect();
        for name in &self.nodes {
            let answers = nodes.iter().any(|node| node.name == *name && node.storages.is_some());
            ensure!(answers, "the agent on {name} does not answer");
        }
        for node in nodes {
            let vmids = node.cluster_vmids.iter().flatten().filter(|vmid| counts(vmid));
            found.extend(vmids.map(|vmid| format!("guest {vmid}")));
            for storage in disk_storages(node).filter(|it| !it.shared || shared_seen.insert(&it.id))
            {
                let volumes = self.proxmox.volumes(&node.name, &storage.id)?.into_iter();
                let volumes = volumes.filter(|(vmid, _)| counts(vmid));
                found.extend(volumes.map(|(_, volume)| format!("{volume} on {}", node.name)));
            }
        }
        Ok(found.into_iter().collect())
    }

    /// Writes a fleet file from `body`, which holds `groups` and what they refer to.
    pub fn write_fleet(
        &self,
        made: &mut Made,
        suffix: &str,
        vmids: &RangeInclusive<u32>,
        mut body: Value,
    ) -> Result<PathBuf> {
        let range = |range: &RangeInclusive<u32>| format!("{}-{}", range.start(), range.end());
        let fleet = format!("{}-{suffix}", self.run);
        body["version"] = json!(1);
        body["fleet"] = json!(fleet);
        body["cluster"] = json!(self.cluster);
        body["vmids"] = json!(range(vmids));
        body["base_vmids"] = json!(range(&self.vmids.bases));
        body["networks"]["dhcp"] = json!({"bridge": self.args.bridge});
        body["defaults"] = json!({
            "name": format!("{}-{{group}}-{{n}}", self.run),
            "nodes": self.nodes,
            "start": !self.args.no_start,
            // Nothing is dialled, and guests without an OS ignore a request to shut down.
            "ready": "started",
            "stop_timeout": "2s",
        });
        let file = self.folder.path().join(format!("{fleet}.json"));
        std::fs::write(&file, format!("{body:#}\n"))?;
        made.fleets.retain(|known| *known != fleet);
        made.fleets.push(fleet);
        made.has_applied = true;
        Ok(file)
    }

    pub fn apply(
        &self,
        made: &mut Made,
        file: &std::path::Path,
        count: usize,
        vmids: &RangeInclusive<u32>,
    ) -> Result<Applied> {
        let applied = self.drover.apply(file)?;
        made.guests.extend(applied.vms.iter().map(|vm| (vm.node.clone(), vm.vmid)));
        let given: BTreeSet<u32> = applied.vms.iter().map(|vm| vm.vmid).collect();
        ensure!(
            given.len() == count && given.iter().all(|vmid| vmids.contains(vmid)),
            "it gave VMIDs {given:?}, not {count} of {vmids:?}"
        );
        Ok(applied)
    }

    /// What a bug report needs to know of the run.
    pub fn facts(&self) -> Vec<String> {
        let all = |fact: fn(&Node) -> String| {
            Vec::from_iter(BTreeSet::from_iter(self.members.iter().map(fact))).join(", ")
        };
        let (storage, yes) = (&self.storage, |fact| if fact { "yes" } else { "no" });
        [
            ("drover", env!("CARGO_PKG_VERSION").to_owned()),
            ("agents", all(|node| node.agent_version.clone().unwrap_or_default())),
            ("Proxmox VE", all(|node| node.version.clone().unwrap_or_default())),
            (
                "qm preloaded",
                all(|node| if node.preloaded == Some(true) { "yes" } else { "no" }.into()),
            ),
            ("nodes", self.nodes.len().to_string()),
            (
                "storage",
                format!("{}, {}", storage.r#type, if storage.shared { "shared" } else { "local" }),
            ),
            ("VMs started", yes(!self.args.no_start).to_owned()),
        ]
        .map(|(what, fact)| format!("{what:<16} {fact}"))
        .into()
    }

    pub fn power(&self) -> &'static str {
        if self.args.no_start { "stopped" } else { "running" }
    }

    /// How a check names a VM.
    pub fn label(&self, vm: &Vm) -> String {
        let name = vm.name.strip_prefix(&self.run).unwrap_or(&vm.name).trim_start_matches('-');
        format!("{name} ({} on {})", vm.vmid, vm.node)
    }
}

fn disk_storages(node: &Node) -> impl Iterator<Item = &Storage> {
    node.storages.iter().flatten().filter(|storage| {
        storage.trouble.is_none()
            && storage.content.iter().any(|it| it == "images" || it == "rootdir")
    })
}

fn choose_cluster(nodes: &[Node], asked: Option<&str>) -> Result<String> {
    let clusters = BTreeSet::from_iter(nodes.iter().map(|node| node.cluster.as_str()));
    match (asked, Vec::from_iter(clusters).as_slice()) {
        (_, []) => bail!("no node has joined; see `drover token`"),
        (None, [only]) => Ok((*only).to_owned()),
        (Some(asked), joined) if joined.contains(&asked) => Ok(asked.to_owned()),
        (_, joined) => {
            bail!("choose a cluster that has joined with --cluster: {}", joined.join(", "))
        }
    }
}
