//! What a spec would be on one node, or every obstacle that keeps it off that node.

use drover_proto::vm_settings::{Key, Plain};
use drover_proto::{Size, options, pb};

use super::capacity::pci_devices;
use crate::fleet::{DataDisk, Spanned, VmSpec};
use crate::plan::cluster::{Cluster, Node, Obstacle, OrObstacle, SizedDisk};
use crate::plan::cluster::{allow_content_command, boot_storage, usable_storage};
use crate::plan::diff::Field;
use crate::plan::guest_spec::{IMAGE_BRIDGE, is_from_image};
use crate::plan::sources::default_storage;
use crate::plan::sources::{CloneStrategy, CloneVia, ResolvedSource, StrategyChooser};
use crate::plan::startable::{Finding, NextConfig, missing_media, on_node, refused_on};

/// What the agent gives a base, and so a VM made from an image.
const IMAGE_CORES: u32 = 2;
const IMAGE_MEMORY: Size = Size::from_gib(2);

pub struct NodeFit<'a> {
    pub strategy: CloneStrategy<'a>,
    pub memory: Size,
    pub vcpus: u32,
    /// Every disk at its final size.
    pub disks: Vec<SizedDisk<'a>>,
    /// One per data disk.
    pub data_storages: Vec<&'a pb::Storage>,
    pub snippet_storage: Option<&'a pb::Storage>,
}

/// `replaced` is the VM that gets new disks, in a replace. Without a `source` nothing fits, but the
/// checks that do not need one are still made.
pub fn fit_on_node<'a>(
    cluster: &Cluster,
    node: &'a Node<'a>,
    spec: &'a VmSpec,
    source: Option<&ResolvedSource<'a>>,
    replaced: Option<&pb::Guest>,
) -> Result<NodeFit<'a>, Vec<Obstacle<'a>>> {
    let mut check = FitCheck { spec, node, obstacles: Vec::new() };
    if cluster.is_cut_off(node) {
        let obstacle =
            Obstacle::new("quorum", &spec.place.place, "no quorum").because(pb::Reason::NoQuorum);
        check.obstacles.push(obstacle.hint("see `pvecm status` there"));
    }
    let named = spec.storage.as_ref().map(|id| usable_storage(node, id, "images", &id.place));
    // A storage that is only offline for now is no reason to move a VM off it.
    let current = replaced.and_then(boot_storage).filter(|_| named.is_none());
    let current = current.map(|id| usable_storage(node, id, "images", &spec.place.place));
    let storages = check.or_report(named.transpose()).zip(check.or_report(current.transpose()));
    let strategy = storages.zip(source).and_then(|((named, current), source)| {
        check.or_report(StrategyChooser { cluster, spec, node, named, current }.choose(source))
    });
    let template = match (strategy.as_ref(), source) {
        (Some(strategy), _) => strategy.template_guest(),
        (None, Some(ResolvedSource::Templates(all))) if all.len() == 1 => Some(all[0].guest),
        _ => None,
    };

    let vcpus = check.vcpus(template);
    check.bridges(template);
    check.pci(template);
    let builder = match strategy.as_ref().map(|strategy| strategy.via) {
        Some(CloneVia::Template(template)) => template.home,
        _ => node,
    };
    check.host_options(builder);
    check.agent_versions(builder);
    if template.is_some() || is_from_image(spec) {
        check.start(&NextConfig::of_source(spec, template, replaced), |_| true);
    }
    let snippet_storage = check.snippet_storage();
    let data_storages = check.data_storages(strategy.as_ref());
    let extra_disks = check.disks_in_options(|_| true);
    check.drop_follow_on_obstacles();
    let Some(strategy) = strategy else { return Err(check.obstacles) };

    let mut disks = strategy.disks.clone();
    if let (Some((_, bytes)), Some(size)) = (disks.first_mut(), &spec.disk) {
        // The file's size also bounds an image whose own is not known yet.
        *bytes = size.0;
    }
    let data_sizes = spec.data_disks.iter().map(|disk| disk.size.0);
    disks.extend(data_storages.iter().copied().zip(data_sizes).chain(extra_disks));
    let storages = Vec::from_iter(disks.iter().map(|(storage, _)| *storage));
    check.high_availability(&storages, snippet_storage);
    check.replication(&storages, !strategy.full);
    check.drop_follow_on_obstacles();
    if !check.obstacles.is_empty() {
        return Err(check.obstacles);
    }
    let inherited = template.map_or(IMAGE_MEMORY, |template| Size::from_mib(template.memory_mib));
    let memory = spec.memory.as_deref().copied().unwrap_or(inherited);
    Ok(NodeFit { strategy, memory, vcpus, disks, data_storages, snippet_storage })
}

/// What the changed keys of an existing VM need of its node.
pub struct ChangeFit<'a> {
    /// The disks that `options` allocate.
    pub new_disks: Vec<SizedDisk<'a>>,
    pub snippet_storage: Option<&'a pb::Storage>,
    pub obstacles: Vec<Obstacle<'a>>,
}

/// `storages` are those that the VM's disks will be on.
pub fn fit_changes<'a, 's>(
    spec: &'a VmSpec,
    node: &'a Node<'a>,
    guest: Option<&pb::Guest>,
    storages: impl Iterator<Item = &'s str>,
    field_changed: impl Fn(Field) -> bool,
) -> ChangeFit<'a> {
    let changed = |key| field_changed(Field::Key(key));
    let mut check = FitCheck { spec, node, obstacles: Vec::new() };
    if changed(Key::Plain(Plain::Cores)) || changed(Key::Plain(Plain::Sockets)) {
        check.vcpus(guest);
    }
    if changed(Key::Networks) && spec.networks.is_some() {
        check.bridges(None);
    }
    if changed(Key::Pci) {
        check.pci(None);
    }
    if changed(Key::Options) || changed(Key::Pci) {
        check.host_options(node);
    }
    check.agent_versions(node);
    if let Some(guest) = guest {
        check.start(&NextConfig::of_vm(spec, guest), |it| it.follows_from(spec, &field_changed));
    }
    if [Key::Ha, Key::DataDisks, Key::Replicate].into_iter().any(changed) {
        let storages = Vec::from_iter(storages.filter_map(|id| node.storage(id)));
        let is_linked = |disk: &pb::Disk| disk.volume.contains(":base-");
        check.high_availability(&storages, None);
        check.replication(&storages, guest.is_some_and(|guest| guest.disks.iter().any(is_linked)));
    }
    let snippet_storage = changed(Key::CloudInit).then(|| check.snippet_storage()).flatten();
    let new_disks =
        check.disks_in_options(|option| field_changed(Field::Part(Key::Options, option)));
    ChangeFit { new_disks, snippet_storage, obstacles: check.obstacles }
}

/// The storage and size of the disk that an option such as `scsi3: local-lvm:32` allocates.
pub fn disk_of_option<'v>(key: &str, value: &'v str) -> Option<(&'v str, Size)> {
    const DRIVES: [&str; 6] = ["ide", "sata", "scsi", "virtio", "efidisk", "tpmstate"];
    let (id, gib) = value.split(',').next()?.split_once(':')?;
    let is_drive = DRIVES.contains(&key.trim_end_matches(|c: char| c.is_ascii_digit()));
    let size = Size::parse(gib, Size::GIB).ok()?;
    (is_drive && options::is_new_disk(gib)).then_some((id, size))
}

pub(super) struct FitCheck<'a> {
    pub spec: &'a VmSpec,
    pub node: &'a Node<'a>,
    pub obstacles: Vec<Obstacle<'a>>,
}

impl<'a> FitCheck<'a> {
    fn or_report<T>(&mut self, outcome: OrObstacle<'a, T>) -> Option<T> {
        outcome.map_err(|obstacle| self.obstacles.push(obstacle)).ok()
    }

    /// Drops the obstacles that exist only because a key with an error fell back to its default.
    fn drop_follow_on_obstacles(&mut self) {
        let spec = self.spec;
        self.obstacles.retain(|obstacle| {
            !spec.is_broken(match obstacle.cause {
                "bridge" => &["networks"],
                "cores" => &["cores", "sockets"],
                "ha" | "linked clone" | "replicate" => &["storage"],
                _ => &[],
            })
        });
    }

    fn vcpus(&mut self, template: Option<&pb::Guest>) -> u32 {
        let spec = self.spec;
        let inherited =
            template.map_or(if is_from_image(spec) { IMAGE_CORES } else { 1 }, |t| t.cores);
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
            (None, None) if is_from_image(spec) => vec![(IMAGE_BRIDGE, &spec.source.place)],
            (None, None) => Vec::new(),
        };
        let bridges = &self.node.inventory.bridges;
        // A NIC with no bridge uses QEMU's own networking.
        let is_missing = |name: &str| !name.is_empty() && !bridges.iter().any(|has| has == name);
        for (bridge, place) in wanted.into_iter().filter(|(name, _)| is_missing(name)) {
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
        let inherited = pci_devices(template, []).map(|(id, _)| (id, false, &spec.source.place));
        let wanted = spec.pci.iter().map(|d| (d.mapping.as_str(), d.mdev.is_some(), &d.place));
        for (id, mediated, place) in inherited.chain(wanted) {
            let obstacle = match mappings().find(|mapping| mapping.id == id) {
                None => {
                    let known: Vec<_> = mappings().map(|mapping| mapping.id.as_str()).collect();
                    Obstacle::missing("PCI mapping", place, id, &known)
                }
                Some(mapping) if mediated && !mapping.mdev => {
                    let what = format!("PCI mapping `{id}` has no mediated devices");
                    Obstacle::new("PCI mapping", place, what)
                        .hint("leave `mdev` out, or turn them on for the mapping in Proxmox")
                }
                Some(_) => continue,
            };
            self.obstacles.push(obstacle);
        }
    }

    /// Of the findings that depend on the node, those that `counts`.
    fn start(&mut self, config: &NextConfig<'a, '_>, counts: impl Fn(&Finding) -> bool) {
        let found = [
            on_node(config, self.node, self.spec.start),
            missing_media(config, self.node),
            refused_on(self.spec, self.node),
        ];
        self.obstacles.extend(found.into_iter().flatten().filter(counts).map(Finding::obstacle));
    }

    fn snippet_storage(&mut self) -> Option<&'a pb::Storage> {
        let init = self.spec.cloud_init.as_ref().filter(|init| init.needs_snippet())?;
        let node = self.node;
        if let Some(id) = &init.storage {
            return self.or_report(usable_storage(node, id, "snippets", &id.place));
        }
        let best = |storage: &&'a pb::Storage| (!storage.shared, &storage.id);
        let found = node.storages_for("snippets").min_by_key(best);
        self.or_report(found.ok_or_else(|| {
            let able =
                node.inventory.storages.iter().filter(|s| s.file_based && s.trouble.is_empty());
            let add = "pvesm add dir snippets --path /var/lib/pve-snippets --content snippets";
            let allow = able.min_by_key(best).map(|it| allow_content_command(it, "snippets"));
            let what = "`packages` and `user_data` need a storage for snippets, and there is none";
            Obstacle::new("snippets", &init.place, what)
                .hint(format!("run `{}`", allow.as_deref().unwrap_or(add)))
        }))
    }

    fn data_storages(&mut self, strategy: Option<&CloneStrategy<'a>>) -> Vec<&'a pb::Storage> {
        let (spec, node, boot) =
            (self.spec, self.node, strategy.and_then(CloneStrategy::boot_storage));
        let storages = spec.data_disks.iter().map(|disk| data_storage(spec, node, disk, boot));
        storages.filter_map(|storage| self.or_report(storage)).collect()
    }

    fn disks_in_options(&mut self, counts: impl Fn(&str) -> bool) -> Vec<SizedDisk<'a>> {
        let options = self.spec.options.iter().filter(|(key, _)| counts(key));
        let disks = options.filter_map(|(key, value)| {
            let (id, size) = disk_of_option(key, value)?;
            Some((self.or_report(usable_storage(self.node, id, "images", &value.place))?, size.0))
        });
        disks.collect()
    }
}

/// The storage of a new data disk: where the file says, or else beside the `boot` disk.
pub fn data_storage<'a>(
    spec: &'a VmSpec,
    node: &Node<'a>,
    disk: &'a Spanned<DataDisk>,
    boot: Option<&str>,
) -> OrObstacle<'a, &'a pb::Storage> {
    match (disk.storage.as_ref().or(spec.storage.as_ref()), boot) {
        (Some(id), _) => usable_storage(node, id, "images", &id.place),
        (None, Some(id)) => usable_storage(node, id, "images", &disk.place),
        (None, None) => default_storage(spec, node, |_| true),
    }
}
