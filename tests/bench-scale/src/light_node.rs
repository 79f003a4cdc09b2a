//! What a light agent pretends is on its node: guests that go through a real agent's steps and run no command.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};

use drover_proto::pb::report::State;
use drover_proto::{NodeId, Size, now_ms, pb};

use crate::estate;

/// A step that is listed again only reports progress.
const BASE: &[&str] = &["fetch", "import", "import", "import", "template"];
const VM: &[&str] = &["clone", "clone", "snippets", "configure", "grow", "start", "ready", "ready"];
const DELETE: &[&str] = &["stop", "destroy"];
const AT_ONCE: usize = 4;

/// What every node of a cluster can read in `/etc/pve`.
#[derive(Default)]
pub struct Cluster {
    pub members: Vec<pb::Member>,
    pub vmids: Mutex<BTreeMap<u32, String>>,
}

struct Guest {
    order: pb::Order,
    report: pb::Report,
    /// How far along its road it is.
    taken: usize,
}

pub struct Node {
    pub id: NodeId,
    index: u32,
    cluster: Arc<Cluster>,
    guests: BTreeMap<String, Guest>,
}

impl Guest {
    fn is_base(&self) -> bool {
        self.order.fleet.is_empty()
    }

    fn road(&self) -> &'static [&'static str] {
        match self.order.goal() {
            pb::Goal::Absent => DELETE,
            _ if self.is_base() => BASE,
            _ => VM,
        }
    }

    fn has_work(&self) -> bool {
        self.report.settled_revision < self.order.revision
    }

    fn attain(&mut self, condition: &str) {
        let reached = pb::Condition { r#type: condition.into(), status: true, since_ms: now_ms() };
        self.report.conditions.push(reached);
    }

    fn advance(&mut self, node: &str) {
        let (road, vmid) = (self.road(), self.order.vmid);
        let next = road.get(self.taken).copied().unwrap_or_default();
        self.taken += 1;
        self.report.revision = self.order.revision;
        self.report.set_state(State::Working);
        self.report.progress = matches!(next, "clone" | "import").then(|| pb::Progress {
            done_bytes: Size::from_mib(200).0 * self.taken as u64,
            total_bytes: Size::GIB.0,
        });
        if next == self.report.step {
            self.report.detail = format!("still at {next}");
            return;
        }
        match self.report.step.as_str() {
            "clone" | "import" => {
                self.report.smbios_uuid = format!("00000000-0000-4000-8000-{vmid:012}");
                self.attain("Created");
            }
            "configure" => self.attain("Configured"),
            "start" => self.attain("Started"),
            "ready" => self.attain("Ready"),
            _ => {}
        }
        (self.report.step, self.report.detail) = (next.into(), next.into());
        if matches!(next, "clone" | "import" | "grow" | "start" | "destroy") {
            let upid = format!("UPID:{node}:0001E240:0012D687:6553F100:qm{next}:{vmid}:root@pam:");
            self.report.tasks.push(pb::TaskRef { node: node.into(), upid });
        }
        if next.is_empty() {
            self.report.settled_revision = self.order.revision;
            self.report.set_state(if road == DELETE { State::Gone } else { State::Ready });
        }
    }

    fn exists(&self) -> bool {
        !self.report.smbios_uuid.is_empty() && self.report.state() != State::Gone
    }

    fn describe(&self, node: &str) -> pb::Guest {
        let pb::Order { uid, fleet, name, vmid, recipe, .. } = self.order.clone();
        let recipe = recipe.unwrap_or_default();
        let settings = recipe.settings.clone().unwrap_or_default();
        let disk = pb::Disk {
            key: "scsi0".into(),
            volume: format!("{}:vm-{vmid}-disk-0", estate::STORAGE),
            storage: estate::STORAGE.into(),
            bytes: settings.disk_bytes.unwrap_or(Size::GIB.0),
            format: "raw".into(),
            linkable: true,
            ..Default::default()
        };
        pb::Guest {
            vmid,
            node: node.into(),
            name: name.clone(),
            template: self.is_base(),
            running: !self.is_base() && !self.has_work(),
            memory_mib: settings.memory_mib(),
            cores: settings.cores(),
            sockets: 1,
            digest: uid.clone(),
            config: estate::config(vmid),
            mark: Some(pb::Mark { uid, fleet, name, ..Default::default() }),
            smbios_uuid: self.report.smbios_uuid.clone(),
            volumes: vec![disk.volume.clone()],
            boot_disk: disk.key.clone(),
            disks: vec![disk],
            guest_agent: settings.guest_agent,
            bridges: recipe.nics().iter().map(|nic| nic.bridge.clone()).collect(),
            addresses: recipe.addresses().map(str::to_owned).collect(),
            ..Default::default()
        }
    }
}

impl Node {
    pub fn new(id: NodeId, index: u32, cluster: Arc<Cluster>) -> Self {
        Self { id, index, cluster, guests: BTreeMap::new() }
    }

    /// Gives the images that it has to pull for the new orders.
    pub fn accept(&mut self, orders: Vec<pb::Order>) -> Vec<String> {
        let (mut before, mut images) = (std::mem::take(&mut self.guests), Vec::new());
        for order in orders {
            let guest = match before.remove(&order.uid) {
                Some(held) if held.order.revision == order.revision => Guest { order, ..held },
                Some(held) => Guest { order, taken: 0, ..held },
                None => {
                    let origin = order.recipe.as_ref().and_then(pb::Recipe::from_image);
                    images.extend(origin.map(|origin| origin.image.clone()));
                    let report = pb::Report { uid: order.uid.clone(), ..Default::default() };
                    Guest { order, report, taken: 0 }
                }
            };
            self.guests.insert(guest.order.uid.clone(), guest);
        }
        images
    }

    pub fn has_work(&self) -> bool {
        self.guests.values().any(Guest::has_work)
    }

    /// Takes a few guests one step further, and gives their reports.
    pub fn work(&mut self) -> Vec<pb::Report> {
        let can_go_on = |guest: &&Guest| {
            let origin = guest.order.recipe.as_ref().and_then(pb::Recipe::from_template);
            let has_source = |origin: &pb::FromTemplate| {
                self.guests.get(&origin.uid).is_some_and(|base| !base.has_work())
            };
            let starts = guest.road().get(guest.taken) == Some(&"start");
            guest.has_work()
                && origin.is_none_or(has_source)
                && (!starts || guest.order.start_after.is_empty())
        };
        let chosen = self.guests.values().filter(can_go_on).take(AT_ONCE);
        let chosen: Vec<String> = chosen.map(|guest| guest.order.uid.clone()).collect();
        let mut vmids = self.cluster.vmids.lock().unwrap_or_else(PoisonError::into_inner);
        let advance = |guest: &mut Guest| {
            guest.advance(&self.id.name);
            if guest.exists() {
                vmids.insert(guest.order.vmid, self.id.name.to_string());
            } else {
                vmids.remove(&guest.order.vmid);
            }
            guest.report.clone()
        };
        let guests = self.guests.values_mut();
        guests.filter(|guest| chosen.contains(&guest.order.uid)).map(advance).collect()
    }

    pub fn reports(&self) -> Vec<pb::Report> {
        let begun = self.guests.values().filter(|guest| guest.report.revision > 0);
        begun.map(|guest| guest.report.clone()).collect()
    }

    pub fn inventory(&self) -> pb::Inventory {
        let made = self.guests.values().filter(|guest| guest.exists());
        let mut inventory = pb::Inventory {
            clock_ms: now_ms(),
            guests: made.map(|guest| guest.describe(&self.id.name)).collect(),
            vmids: self.cluster.vmids.lock().unwrap_or_else(PoisonError::into_inner).clone(),
            members: self.cluster.members.clone(),
            ..estate::inventory(self.index)
        };
        let volumes = inventory.guests.iter().flat_map(|guest| {
            let volume = |it: &pb::Disk| pb::Volume {
                id: it.volume.clone(),
                vmid: guest.vmid,
                bytes: it.bytes,
                ..Default::default()
            };
            guest.disks.iter().map(volume)
        });
        if let Some(storage) = inventory.storages.iter_mut().find(|it| it.id == estate::STORAGE) {
            storage.volumes = volumes.collect();
        }
        inventory
    }
}
