//! Made-up clusters to plan against, and a stand-in for the agents that carry plans out.

use drover_proto::pb::action::Kind;
use drover_proto::pb::errand::{Kind as OpKind, Power};
use drover_proto::pb::report::State;
use drover_proto::{ImageKey, NodeId, Size, pb};
use sha2::{Digest, Sha256};

use crate::fleet::{self, Fleet};
use crate::plan::{self, ImageFacts, ImageLookups, Input, Inventories, Plan, Policy, SecretKey};
use crate::store::{GuestRecord, NodeRecord, Records};

pub const GIB: u64 = Size::GIB.0;
pub const IMAGE: &str = "image: local:iso/cloud.img";

#[derive(Clone, Default)]
pub struct Testbed {
    pub records: Records,
    pub inventories: Inventories,
    pub policy: Policy,
    /// Changes the content behind every image's name.
    pub image_version: u8,
    pub nonce: u8,
}

/// `NODE` in cluster `main`, or `CLUSTER/NODE`.
pub fn id(node: &str) -> NodeId {
    let (cluster, name) = node.split_once('/').unwrap_or(("main", node));
    NodeId { cluster: cluster.parse().unwrap(), name: name.parse().unwrap() }
}

fn storage(id: &str, kind: &str, content: &[&str]) -> pb::Storage {
    pb::Storage {
        id: id.into(),
        r#type: kind.into(),
        shared: kind == "nfs",
        content: content.iter().map(|content| (*content).into()).collect(),
        total_bytes: 4096 * GIB,
        thin: kind != "lvm",
        linked_clones: kind != "lvm",
        file_based: matches!(kind, "dir" | "nfs"),
        ..Default::default()
    }
}

pub fn disk(key: &str, storage: &str, name: &str, gib: u64) -> pb::Disk {
    pb::Disk {
        key: key.into(),
        volume: format!("{storage}:{name}"),
        storage: storage.into(),
        bytes: gib * GIB,
        linkable: storage != "thick",
        format: "raw".into(),
        ..Default::default()
    }
}

/// A running VM that is not drover's.
pub fn foreign_vm(vmid: u32, gib: u64) -> pb::Guest {
    let name = format!("other-{vmid}");
    pb::Guest { vmid, name, running: true, memory_mib: gib * 1024, cores: 1, ..Default::default() }
}

/// `gold`, VMID 9000: 2 cores, 4G, and a 32G disk.
pub fn template(storage: &str) -> pb::Guest {
    pb::Guest {
        name: "gold".into(),
        template: true,
        running: false,
        cores: 2,
        digest: "abc123".into(),
        disks: vec![disk("sata0", storage, "base-9000-disk-0", 32)],
        boot_disk: "sata0".into(),
        bridges: vec!["vmbr0".into()],
        ..foreign_vm(9000, 4)
    }
}

/// Fleet `lab` with these groups, one per line.
pub fn groups(lines: &str) -> String {
    let lines = lines.lines().map(|line| format!("  {}\n", line.trim()));
    format!("groups:\n{}", lines.collect::<String>())
}

/// One group `web` with these keys.
pub fn web(keys: &str) -> String {
    groups(&format!("web: {{ {keys} }}"))
}

/// Like `web`, from an image on `local-lvm`.
pub fn cloud(keys: &str) -> String {
    web(&format!("{IMAGE}, storage: local-lvm, {keys}"))
}

pub fn parse(text: &str) -> fleet::Parsed {
    let name = if text.contains("fleet: ") { "" } else { "fleet: lab\n" };
    let version = if text.contains("version: ") { "" } else { "version: 1\n" };
    let text = format!("{version}{name}{text}");
    fleet::parse(&pb::FleetSource { file_name: "fleet.yaml".into(), text, ..Default::default() })
}

impl Testbed {
    /// `pve1` and on, each with 32 cores and 256G.
    pub fn new(nodes: usize) -> Self {
        let mut bed = Self::default();
        (1..=nodes).for_each(|n| bed.join(&format!("pve{n}")));
        bed
    }

    pub fn join(&mut self, node: &str) {
        let inventory = pb::Inventory {
            cores: 32,
            memory_bytes: 256 * GIB,
            quorate: true,
            storages: vec![
                storage("local", "dir", &["iso", "snippets"]),
                storage("local-lvm", "lvmthin", &["images"]),
                storage("local-zfs", "zfspool", &["images"]),
                storage("nfs", "nfs", &["images"]),
                storage("thick", "lvm", &["images"]),
            ],
            bridges: vec!["vmbr0".into(), "vmbr1".into()],
            pools: vec!["prod".into()],
            first_vmid: 100,
            last_vmid: 999_999,
            agent_version: drover_proto::Version::own().to_string(),
            host: Some(pb::Host { kvm: true, ..Default::default() }),
            ..Default::default()
        };
        let record = NodeRecord {
            id: id(node),
            certificate: String::new(),
            certificate_expires_ms: 0,
            cordoned: false,
            lost: false,
            evictions: Vec::new(),
        };
        self.records.nodes.insert(id(node), record);
        self.inventories.insert(id(node), inventory);
    }

    pub fn node(&mut self, node: &str) -> &mut pb::Inventory {
        self.inventories.get_mut(&id(node)).unwrap()
    }

    /// Leaves guests exactly this much.
    pub fn memory(&mut self, node: &str, gib: u64) {
        self.node(node).memory_bytes = gib * GIB + self.policy.memory_reserve.0;
    }

    pub fn storage(&mut self, node: &str, id: &str) -> &mut pb::Storage {
        self.node(node).storages.iter_mut().find(|storage| storage.id == id).unwrap()
    }

    pub fn storages(&mut self, id: &str) -> impl Iterator<Item = &mut pb::Storage> {
        let all = self.inventories.values_mut().flat_map(|inventory| &mut inventory.storages);
        all.filter(move |storage| storage.id == id)
    }

    pub fn cordon(&mut self, node: &str) {
        self.records.nodes.get_mut(&id(node)).unwrap().cordoned = true;
    }

    pub fn disconnect(&mut self, node: &str) {
        self.inventories.remove(&id(node));
    }

    pub fn with(mut self, node: &str, guest: pb::Guest) -> Self {
        self.add(node, guest);
        self
    }

    pub fn add(&mut self, node: &str, guest: pb::Guest) {
        self.node(node).guests.push(pb::Guest { node: id(node).name.to_string(), ..guest });
    }

    pub fn guest(&mut self, vmid: u32) -> &mut pb::Guest {
        self.inventories.values_mut().flat_map(|i| &mut i.guests).find(|g| g.vmid == vmid).unwrap()
    }

    pub fn remove(&mut self, vmid: u32) -> pb::Guest {
        let guest = self.guest(vmid).clone();
        self.inventories.values_mut().for_each(|i| i.guests.retain(|guest| guest.vmid != vmid));
        guest
    }

    pub fn record(&mut self, name: &str) -> &mut GuestRecord {
        let named = self.records.guests.values_mut().filter(|record| record.name.starts_with(name));
        named.min_by_key(|record| record.name.len()).unwrap()
    }

    /// Has the driver say this of the record's current revision.
    pub fn report(&mut self, name: &str, state: State, reason: Option<pb::Reason>) {
        let record = self.record(name);
        let report = record.report.get_or_insert_default();
        report.revision = record.revision;
        report.set_state(state);
        report.failure = reason.map(|reason| pb::Failure::new(reason, "it broke", "fix it"));
    }

    /// Every image is 3G, except that one with `absent` in its name is nowhere.
    fn images(&self, fleet: &Fleet) -> ImageLookups {
        let (mut lookups, joined) = (ImageLookups::new(), plan::Joined::of(&self.records));
        for (group, image) in fleet.images() {
            let Ok(cluster) = joined.cluster_of(group) else { continue };
            let origin = image.origin.to_string();
            let hash: [u8; 32] = Sha256::digest(format!("{origin}{}", self.image_version)).into();
            let facts = ImageFacts {
                key: ImageKey::from(hash),
                virtual_size: Some(Size::from_gib(3)),
                on_node: None,
            };
            let absent = || {
                pb::Failure::new(
                    pb::Reason::ImageUnavailable,
                    format!("no node has {origin}"),
                    "upload it",
                )
            };
            let lookup = if origin.contains("absent") { Err(absent()) } else { Ok(facts) };
            lookups.insert((image.origin.value.clone(), cluster), lookup);
        }
        lookups
    }

    pub fn plan_fleet(&self, fleet: &Fleet) -> Result<Plan, Vec<pb::Problem>> {
        self.with_input(fleet, plan::plan)
    }

    pub fn try_recover(
        &self,
        text: &str,
        from: &[String],
    ) -> Result<plan::Recovered, Vec<pb::Problem>> {
        let recovery = plan::Recovery { from, now_ms: 1 };
        self.with_input(&parse(text).fleet.unwrap(), |input| plan::recover(input, &recovery))
    }

    pub fn with_input<T>(&self, fleet: &Fleet, decide: impl FnOnce(&Input) -> T) -> T {
        decide(&Input {
            fleet,
            records: &self.records,
            inventories: &self.inventories,
            images: &self.images(fleet),
            policy: &self.policy,
            secrets: &SecretKey::new(b"key"),
            nonce: [self.nonce; 16],
        })
    }

    #[track_caller]
    pub fn try_plan(&self, text: &str) -> Result<Plan, Vec<pb::Problem>> {
        let parsed = parse(text);
        assert_eq!(parsed.errors, [], "{text}");
        self.plan_fleet(&parsed.fleet.unwrap())
    }

    #[track_caller]
    pub fn plan(&self, text: &str) -> Plan {
        self.try_plan(text).unwrap()
    }

    /// The one error that a file is refused with.
    #[track_caller]
    pub fn error(&self, text: &str) -> pb::Problem {
        let mut errors = self.try_plan(text).map(|plan| plan.actions).unwrap_err();
        assert_eq!(errors.len(), 1, "{errors:#?}");
        errors.remove(0)
    }

    /// Stores the plan, which no agent has begun on.
    #[track_caller]
    pub fn store(&mut self, text: &str) -> Plan {
        let plan = self.plan(text);
        self.records.guests.extend(plan.guests.iter().map(|r| (r.uid.clone(), r.clone())));
        self.nonce += 1;
        plan
    }

    #[track_caller]
    pub fn apply(&mut self, text: &str) -> Plan {
        let plan = self.store(text);
        self.settle();
        plan
    }

    /// Gives every queued change its turn, as the server does.
    pub fn begin(&mut self) {
        for record in self.records.guests.values_mut() {
            let Some(queued) = record.queued.take() else { continue };
            if queued.errand.kind() == OpKind::Replace && record.previous.is_none() {
                record.previous = Some(Box::new(record.version(record.vm().unwrap())));
            }
            record.install(queued.version);
            record.errand = queued.errand;
            record.revise_with(pb::Goal::Present, queued.consent.unwrap_or_default());
        }
    }

    /// Carries out all stored work.
    pub fn settle(&mut self) {
        self.begin();
        for mut record in std::mem::take(&mut self.records.guests).into_values() {
            let node = format!("{}/{}", record.cluster, record.node());
            if record.recipe.scratch {
                continue;
            }
            if record.state() == State::Working {
                let guests = &mut self.node(&node).guests;
                let position = guests.iter().position(|guest| guest.vmid == record.vmid.get());
                let before = position.map(|position| guests.remove(position));
                if record.goal == pb::Goal::Absent {
                    continue;
                }
                let guest = after_operation(&record, before);
                let (holdings, protection) =
                    (Some(holdings(&record, &guest)), Some(record.protection()));
                self.add(&node, pb::Guest { holdings, protection, ..guest });
                record.driver = id(&node).name;
                record.previous = None;
                record.report = Some(pb::Report {
                    revision: record.revision,
                    settled_revision: record.revision,
                    state: State::Ready.into(),
                    smbios_uuid: "made".into(),
                    ..Default::default()
                });
            }
            self.records.guests.insert(record.uid.clone(), record);
        }
    }
}

fn after_operation(record: &GuestRecord, before: Option<pb::Guest>) -> pb::Guest {
    let mut guest = guest_of(record);
    let Some(before) = before.filter(|_| record.errand.kind() != OpKind::Build) else {
        return guest;
    };
    let running = match record.errand.power() {
        Power::Keep => before.running,
        power => power == Power::On,
    };
    if matches!(record.errand.kind(), OpKind::Power | OpKind::Adopt) {
        return pb::Guest { running, mark: guest.mark, ..before };
    }
    let wanted = record.recipe.settings.as_ref().and_then(|settings| settings.disk_bytes);
    if let (Some(disk), Some(bytes)) = (guest.disks.first_mut(), wanted) {
        disk.bytes = bytes;
    }
    pb::Guest { running, hotplug: before.hotplug, ..guest }
}

/// Its data disks are the last of its disks.
fn holdings(record: &GuestRecord, guest: &pb::Guest) -> pb::Holdings {
    use pb::owned_volume::{Attachment, Role};
    let mut data = record.recipe.settings.iter().flat_map(|it| &it.data_disks).rev();
    let named = |disk: &pb::Disk| {
        let data = data.next();
        let role = data.map_or(Role::System, |it| if it.keep { Role::Kept } else { Role::Data });
        pb::OwnedVolume {
            id: disk.key.clone(),
            volume: disk.volume.clone(),
            bytes: disk.bytes,
            role: role.into(),
            attachment: Attachment::Drive.into(),
            key: disk.key.clone(),
            name: data.map(|it| it.name.clone()).unwrap_or_default(),
            ..Default::default()
        }
    };
    let mut volumes = Vec::from_iter(guest.disks.iter().rev().map(named));
    volumes.reverse();
    pb::Holdings { volumes, ..Default::default() }
}

fn guest_of(record: &GuestRecord) -> pb::Guest {
    let vmid = record.vmid.get();
    let settings = record.recipe.settings.clone().unwrap_or_default();
    let data = || settings.data_disks.iter().map(|disk| (disk.storage.as_str(), disk.bytes));
    let system = record.promise.disks.iter().map(|(storage, size)| {
        let on_it = data().filter(|(id, _)| *id == storage.as_str());
        (storage.as_str(), on_it.fold(size.0, |left, (_, bytes)| left.saturating_sub(bytes)))
    });
    let disks = system.chain(data()).filter(|(_, bytes)| *bytes > 0).enumerate();
    let disks = disks.map(|(n, (storage, bytes))| pb::Disk {
        bytes,
        ..disk(&format!("scsi{n}"), storage, &format!("vm-{vmid}-disk-{n}"), 0)
    });
    let disks = Vec::from_iter(disks);
    let fleet = record.vm().map(|vm| vm.fleet.to_string()).unwrap_or_default();
    pb::Guest {
        vmid,
        name: record.name.to_string(),
        template: record.recipe.template,
        running: record.recipe.start,
        memory_mib: record.promise.memory.mib(),
        cores: record.promise.vcpus / settings.sockets.unwrap_or(1),
        sockets: settings.sockets.unwrap_or(1),
        mark: Some(pb::Mark { uid: record.uid.to_string(), fleet, name: record.name.to_string() }),
        volumes: disks.iter().map(|disk| disk.volume.clone()).collect(),
        disks,
        mobility: Some(pb::Mobility { ha: settings.ha, ..Default::default() }),
        boot_disk: "scsi0".into(),
        guest_agent: settings.guest_agent,
        hotplug: ["network", "disk", "usb"].map(String::from).into(),
        bridges: record.recipe.nics().iter().map(|nic| nic.bridge.clone()).collect(),
        addresses: record.recipe.addresses().map(str::to_owned).collect(),
        pci_mappings: settings.pci.iter().map(|device| device.mapping.clone()).collect(),
        ..Default::default()
    }
}

/// `nodes` nodes, with `cloud(keys)` built on them.
pub fn built(nodes: usize, keys: &str) -> Testbed {
    let mut bed = Testbed::new(nodes);
    bed.apply(&cloud(keys));
    bed
}

/// Reading a plan.
impl Plan {
    pub(super) fn vms(&self) -> impl Iterator<Item = &GuestRecord> {
        self.guests.iter().filter(|record| record.vm().is_some())
    }

    pub(super) fn copies(&self) -> Vec<&GuestRecord> {
        self.guests.iter().filter(|record| record.vm().is_none()).collect()
    }

    #[track_caller]
    pub(super) fn vm(&self, name: &str) -> &GuestRecord {
        self.vms().find(|record| record.name.as_str() == name).unwrap()
    }

    pub(super) fn nodes(&self) -> Vec<&str> {
        self.vms().map(GuestRecord::node).collect()
    }

    pub(super) fn vmids(&self) -> Vec<u32> {
        self.vms().map(|record| record.vmid.get()).collect()
    }

    pub(super) fn ips(&self) -> Vec<&str> {
        self.vms().flat_map(|record| record.recipe.addresses()).collect()
    }

    /// The action of a plan that concerns one VM.
    #[track_caller]
    pub(super) fn action(&self) -> &pb::Action {
        let of_vms: Vec<_> = self.actions.iter().filter(|it| !it.group.is_empty()).collect();
        assert_eq!(of_vms.len(), 1, "{of_vms:#?}");
        of_vms[0]
    }

    #[track_caller]
    pub(super) fn queued(&self) -> &crate::store::QueuedChange {
        self.vms().next().unwrap().queued.as_ref().unwrap()
    }

    pub(super) fn kinds(&self) -> Vec<Kind> {
        self.actions.iter().map(pb::Action::kind).collect()
    }

    #[track_caller]
    pub(super) fn origin(&self) -> &pb::FromTemplate {
        self.vms().next().unwrap().recipe.from_template().unwrap()
    }

    #[track_caller]
    pub(super) fn settings(&self) -> &pb::Settings {
        self.vms().next().unwrap().recipe.settings.as_ref().unwrap()
    }

    #[track_caller]
    pub(super) fn warning(&self) -> &pb::Problem {
        assert_eq!(self.warnings.len(), 1, "{:#?}", self.warnings);
        &self.warnings[0]
    }
}

#[track_caller]
pub fn says(text: &str, part: &str) {
    assert!(text.contains(part), "`{text}` lacks `{part}`");
}
