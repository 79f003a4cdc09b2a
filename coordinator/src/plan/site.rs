//! What a spec would be on one node, or everything that keeps it off that node.

use drover_proto::options::{self, Class};
use drover_proto::{Size, pb};

use super::capacity::devices;
use super::obstacle::{Obstacle, allow, storage_for};
use super::route::{self, Route, Via};
use super::source::Origin;
use super::version::boot_storage;
use super::view::{Cluster, Node};
use crate::fleet::{At, Source, VmSpec};

/// What the agent gives a base, and so a VM made from an image.
const IMAGE_CORES: u32 = 2;
const IMAGE_MEMORY: Size = Size::from_gib(2);
pub const IMAGE_BRIDGE: &str = "vmbr0";

pub struct Site<'a> {
    pub node: &'a Node<'a>,
    pub route: Route<'a>,
    pub memory: Size,
    pub vcpus: u32,
    /// Every disk at its final size.
    pub disks: Vec<(&'a pb::Storage, u64)>,
    /// One per data disk.
    pub data_storages: Vec<&'a pb::Storage>,
    pub snippet_storage: Option<&'a pb::Storage>,
}

pub fn allows(spec: &VmSpec, node: &str) -> bool {
    spec.nodes.as_ref().is_none_or(|nodes| nodes.iter().any(|name| name.as_str() == node))
}

/// Without an `origin` there is no site, but the checks that do not need it are still made.
pub fn survey<'a>(
    cluster: &Cluster,
    spec: &'a VmSpec,
    origin: Option<&Origin<'a>>,
    node: &'a Node<'a>,
) -> Result<Site<'a>, Vec<Obstacle<'a>>> {
    survey_for(None, cluster, spec, origin, node)
}

/// The same for the new disks of a VM that is `replaced`.
pub fn survey_for<'a>(
    replaced: Option<&pb::Guest>,
    cluster: &Cluster,
    spec: &'a VmSpec,
    origin: Option<&Origin<'a>>,
    node: &'a Node<'a>,
) -> Result<Site<'a>, Vec<Obstacle<'a>>> {
    let mut survey = Survey { spec, node, obstacles: Vec::new() };
    if cluster.is_cut_off(node) {
        let obstacle =
            Obstacle::new("quorum", &spec.place.place, "no quorum").because(pb::Reason::NoQuorum);
        survey.obstacles.push(obstacle.hint("see `pvecm status` there"));
    }
    let named = spec.storage.as_ref().map(|id| storage_for(node, id, "images", &id.place));
    // A storage that is only away for now is no reason to move a VM off it.
    let usual = boot_storage(replaced).filter(|_| named.is_none());
    let usual = usual.map(|id| storage_for(node, id, "images", &spec.place.place));
    let storages = survey.note(named.transpose()).zip(survey.note(usual.transpose()));
    let route = storages.zip(origin).and_then(|(storages, origin)| {
        survey.note(route::find(cluster, spec, origin, node, storages))
    });
    let template = match (route.as_ref(), origin) {
        (Some(route), _) => route.template().map(|template| template.guest),
        (None, Some(Origin::Templates(templates))) if templates.len() == 1 => {
            templates.first().map(|t| t.guest)
        }
        _ => None,
    };

    let vcpus = survey.vcpus(template);
    survey.bridges(template);
    survey.pci(template);
    survey.host_options(route.as_ref());
    let snippet_storage = survey.snippet_storage();
    let data_storages = survey.data_storages(route.as_ref());
    let extra_disks = survey.disks_in_options(|_| true);
    survey.excuse();
    let Some(route) = route else { return Err(survey.obstacles) };

    let mut disks = route.disks.clone();
    if let (Some((_, bytes)), Some(size)) = (disks.first_mut(), &spec.disk) {
        // The file's size also bounds an image whose own is not known yet.
        *bytes = size.0;
    }
    disks.extend(
        data_storages.iter().zip(&spec.data_disks).map(|(storage, disk)| (*storage, disk.size.0)),
    );
    disks.extend(extra_disks);
    survey.high_availability(disks.iter().map(|(storage, _)| *storage).chain(snippet_storage));
    survey.excuse();
    if !survey.obstacles.is_empty() {
        return Err(survey.obstacles);
    }
    let inherited = template.map_or(IMAGE_MEMORY, |template| Size::from_mib(template.memory_mib));
    let memory = spec.memory.as_deref().copied().unwrap_or(inherited);
    Ok(Site { node, route, memory, vcpus, disks, data_storages, snippet_storage })
}

/// What a VM that exists needs of its node for the keys that `changed`.
pub struct Fit<'a> {
    /// Those that `options` allocate.
    pub new_disks: Vec<(&'a pb::Storage, u64)>,
    pub snippet_storage: Option<&'a pb::Storage>,
    pub obstacles: Vec<Obstacle<'a>>,
}

/// `storages` are those its disks will be on.
pub fn fit<'a, 's>(
    spec: &'a VmSpec,
    node: &'a Node<'a>,
    guest: Option<&pb::Guest>,
    storages: impl Iterator<Item = &'s str>,
    changed: impl Fn(&str) -> bool,
) -> Fit<'a> {
    let mut survey = Survey { spec, node, obstacles: Vec::new() };
    if changed("cores") || changed("sockets") {
        survey.vcpus(guest);
    }
    if changed("networks") && spec.networks.is_some() {
        survey.bridges(None);
    }
    if changed("pci") {
        survey.pci(None);
    }
    if changed("options") {
        survey.host_options(None);
    }
    if changed("ha") || changed("data_disks") {
        survey.high_availability(storages.filter_map(|id| node.storage(id)));
    }
    let snippet_storage = changed("cloud_init").then(|| survey.snippet_storage()).flatten();
    let new_disks = survey.disks_in_options(|key| changed(&format!("options.{key}")));
    Fit { new_disks, snippet_storage, obstacles: survey.obstacles }
}

/// The storage and size of the disk that an option such as `scsi3: local-lvm:32` allocates.
pub fn new_disk<'v>(key: &str, value: &'v str) -> Option<(&'v str, Size)> {
    const DRIVES: [&str; 6] = ["ide", "sata", "scsi", "virtio", "efidisk", "tpmstate"];
    let (id, gib) = value.split(',').next()?.split_once(':')?;
    let is_drive = DRIVES.contains(&key.trim_end_matches(|c: char| c.is_ascii_digit()));
    let size = Size::parse(gib, Size::GIB).ok()?;
    (is_drive && options::is_new_disk(gib)).then_some((id, size))
}

struct Survey<'a> {
    spec: &'a VmSpec,
    node: &'a Node<'a>,
    obstacles: Vec<Obstacle<'a>>,
}

impl<'a> Survey<'a> {
    fn note<T>(&mut self, outcome: Result<T, Obstacle<'a>>) -> Option<T> {
        outcome.map_err(|obstacle| self.obstacles.push(obstacle)).ok()
    }

    /// Drops what stands in the way only because a key with an error fell back to its default.
    fn excuse(&mut self) {
        let spec = self.spec;
        self.obstacles.retain(|obstacle| {
            !spec.is_broken(match obstacle.cause {
                "bridge" => &["networks"],
                "cores" => &["cores", "sockets"],
                "ha" | "linked clone" => &["storage"],
                _ => &[],
            })
        });
    }

    fn is_image(&self) -> bool {
        matches!(self.spec.source.value, Source::Image(_))
    }

    fn vcpus(&mut self, template: Option<&pb::Guest>) -> u32 {
        let spec = self.spec;
        let inherited = template.map_or(if self.is_image() { IMAGE_CORES } else { 1 }, |t| t.cores);
        let cores = spec.cores.as_deref().copied().unwrap_or(inherited).max(1);
        let sockets = spec.sockets.as_deref().copied().or(template.map(|t| t.sockets)).unwrap_or(1);
        let vcpus = cores.saturating_mul(sockets.max(1));
        let has = self.node.inventory.cores;
        if vcpus > has {
            let place = spec.place_of(spec.cores.as_ref().or(spec.sockets.as_ref()));
            self.obstacles.push(
                Obstacle::new("cores", place, format!("a VM with {vcpus} vCPUs cannot start"))
                    .detail(format!("has {has}"))
                    .hint(format!("keep `cores` times `sockets` at {has} or less")),
            );
        }
        vcpus
    }

    fn bridges(&mut self, template: Option<&'a pb::Guest>) {
        let spec = self.spec;
        let wanted: Vec<_> = match (&spec.networks, template) {
            (Some(networks), _) => {
                networks.iter().map(|n| (n.bridge.as_str(), &n.bridge.place)).collect()
            }
            (None, Some(template)) => {
                template.bridges.iter().map(|b| (b.as_str(), &spec.source.place)).collect()
            }
            (None, None) if self.is_image() => vec![(IMAGE_BRIDGE, &spec.source.place)],
            (None, None) => Vec::new(),
        };
        let bridges = &self.node.inventory.bridges;
        // A NIC with no bridge uses QEMU's own networking.
        for (bridge, place) in
            wanted.into_iter().filter(|(b, _)| !b.is_empty() && !bridges.iter().any(|has| has == b))
        {
            let known: Vec<_> = bridges.iter().map(String::as_str).collect();
            let obstacle = Obstacle::missing("bridge", place, bridge, &known);
            self.obstacles.push(match spec.networks {
                Some(_) => obstacle,
                None => obstacle.hint(format!("without `networks` the VM is on `{bridge}`; set `networks` to use another bridge")),
            });
        }
    }

    fn pci(&mut self, template: Option<&'a pb::Guest>) {
        let spec = self.spec;
        let mappings = || self.node.inventory.pci.iter().filter(|mapping| mapping.devices > 0);
        let inherited = devices(template, []).map(|(id, _)| (id, false, &spec.source.place));
        let asked = spec.pci.iter().map(|d| (d.mapping.as_str(), d.mdev.is_some(), &d.place));
        for (id, mediated, place) in inherited.chain(asked) {
            let obstacle = match mappings().find(|mapping| mapping.id == id) {
                None => {
                    let known: Vec<_> = mappings().map(|mapping| mapping.id.as_str()).collect();
                    Obstacle::missing("PCI mapping", place, id, &known)
                }
                Some(mapping) if mediated && !mapping.mdev => Obstacle::new(
                    "PCI mapping",
                    place,
                    format!("PCI mapping `{id}` has no mediated devices"),
                )
                .hint("leave `mdev` out, or turn them on for the mapping in Proxmox"),
                Some(_) => continue,
            };
            self.obstacles.push(obstacle);
        }
    }

    fn host_options(&mut self, route: Option<&Route>) {
        let builder = match route.map(|route| route.via) {
            Some(Via::Template(template)) => template.home,
            _ => self.node,
        };
        let Some(strict) =
            [self.node, builder].into_iter().find(|node| !node.inventory.host_options)
        else {
            return;
        };
        for (key, value) in &self.spec.options {
            if options::classify(key, value) == Class::ReachesHost {
                self.obstacles.push(
                    Obstacle::new("host option", &value.place, format!("option `{key}` reaches the host, which is not allowed"))
                        .hint(format!("set `allow_host_options = true` in /etc/drover/agent.toml on {}, or remove the option", strict.name())),
                );
            }
        }
    }

    fn snippet_storage(&mut self) -> Option<&'a pb::Storage> {
        let init = self.spec.cloud_init.as_ref().filter(|init| init.needs_snippet())?;
        let node = self.node;
        if let Some(id) = &init.storage {
            return self.note(storage_for(node, id, "snippets", &id.place));
        }
        let best = |storage: &&'a pb::Storage| (!storage.shared, &storage.id);
        let found = node.storages_for("snippets").min_by_key(best);
        self.note(found.ok_or_else(|| {
            let able =
                node.inventory.storages.iter().filter(|s| s.file_based && s.trouble.is_empty());
            let command = able.min_by_key(best).map_or_else(
                || {
                    "pvesm add dir snippets --path /var/lib/pve-snippets --content snippets"
                        .to_owned()
                },
                |storage| allow(storage, "snippets"),
            );
            Obstacle::new(
                "snippets",
                &init.place,
                "`packages` and `user_data` need a storage for snippets, and there is none",
            )
            .hint(format!("run `{command}`"))
        }))
    }

    /// A data disk that names no storage goes with the boot disk.
    fn data_storages(&mut self, route: Option<&Route<'a>>) -> Vec<&'a pb::Storage> {
        let (spec, node) = (self.spec, self.node);
        let beside_boot = route.and_then(|route| route.disks.first()).map(|(storage, _)| *storage);
        let storage_of = |id: Option<&'a At<_>>| match (id.or(spec.storage.as_ref()), beside_boot) {
            (None, Some(storage)) => Ok(storage),
            (None, None) => route::default_storage(spec, node, |_| true),
            (Some(id), _) => storage_for(node, id, "images", &id.place),
        };
        spec.data_disks
            .iter()
            .filter_map(|disk| self.note(storage_of(disk.storage.as_ref())))
            .collect()
    }

    fn disks_in_options(&mut self, counts: impl Fn(&str) -> bool) -> Vec<(&'a pb::Storage, u64)> {
        let spec = self.spec;
        (spec.options.iter().filter(|(key, _)| counts(key)))
            .filter_map(|(key, value)| {
                let (id, size) = new_disk(key, value)?;
                Some((self.note(storage_for(self.node, id, "images", &value.place))?, size.0))
            })
            .collect()
    }

    fn high_availability(&mut self, mut storages: impl Iterator<Item = &'a pb::Storage>) {
        let Some(ha) = self.spec.ha.as_ref().filter(|ha| ha.value) else { return };
        if let Some(local) = storages.find(|storage| !storage.shared) {
            let shared = self.node.inventory.storages.iter().filter(|s| s.shared).map(|s| &s.id);
            self.obstacles.push(
                Obstacle::new(
                    "ha",
                    &ha.place,
                    format!("`ha` needs shared storage, but `{}` is local", local.id),
                )
                .detail(format!("shares {}", super::words::list(shared)))
                .hint("put every disk and snippet on shared storage, or leave `ha` out"),
            );
        }
    }
}
