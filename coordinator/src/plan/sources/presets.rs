//! A preset is a linked clone of a base, given what many VMs share and made a template itself.
//!
//! Its clones need no `resize` and a smaller `set`, and the base stays as imported for every other
//! group. The VMs' own guest specs stay complete, so one that loses its preset is only slower.

use std::collections::BTreeMap;

use drover_proto::pb::action::Kind;
use drover_proto::pb::recipe::Origin;
use drover_proto::{Size, Uid, pb};
use prost::Message;
use ring::digest::{SHA256, digest};

use super::bases_and_replicas::{copy_name, template_guest_spec};
use super::clone_strategy::{CloneStrategy, CloneVia};
use crate::plan::allocate::IdAllocator;
use crate::plan::cluster::Cluster;
use crate::plan::model::{Plan, action, has_ended};
use crate::store::{EndState, GuestRecord, Reservation, Role};

/// Making a preset takes four calls in a row, which fewer clones than this do not win back.
const MIN_CLONES: usize = 16;

/// A base's unique id, and the digest of some settings.
type PresetKey = (String, String);

struct Preset<'a> {
    image: &'a str,
    storage: &'a str,
    settings: pb::Settings,
    /// Positions among the plan's new VMs.
    vms: Vec<usize>,
}

#[derive(Default)]
pub struct Presets<'a>(BTreeMap<PresetKey, Preset<'a>>);

impl<'a> Presets<'a> {
    pub fn add_vm(&mut self, position: usize, vm: &GuestRecord, strategy: &CloneStrategy<'a>) {
        let CloneVia::Base { image, storage } = strategy.via else { return };
        // An older agent would neither configure a preset nor clone it.
        if !strategy.node.inventory.agent_is_at_least(drover_proto::Version::new(0, 2, 0)) {
            return;
        }
        let settings = vm.recipe.settings.as_ref();
        let gains = settings.filter(|settings| settings.disk_bytes.is_some() && !strategy.full);
        let Some((base, settings)) = vm.source_uid().zip(gains.map(shareable)) else { return };
        let sum = hex::encode(&digest(&SHA256, &settings.encode_to_vec()).as_ref()[..16]);
        let first =
            || Preset { image: image.name, storage: &storage.id, settings, vms: Vec::new() };
        self.0.entry((base.to_owned(), sum)).or_insert_with(first).vms.push(position);
    }

    /// Points `vms` to existing presets, and adds to the plan those that are worth making.
    pub fn provide(self, ids: &mut IdAllocator, vms: &mut [GuestRecord], plan: &mut Plan) {
        let cluster = ids.vmids.cluster;
        let usable: BTreeMap<PresetKey, &Uid> = (cluster.records.iter())
            .filter_map(|record| Some((key_if_usable(cluster, record)?, &record.uid)))
            .collect();
        for (key, preset) in self.0 {
            let uid = usable.get(&key).map(|uid| (*uid).clone()).or_else(|| {
                let sample = &vms[*preset.vms.get(MIN_CLONES - 1)?];
                let record = new_preset(ids, sample, &preset, &key.1)?;
                let uid = record.uid.clone();
                plan.add(action(Kind::Replicate, &record, record.source.clone()), record);
                Some(uid)
            });
            for (position, uid) in preset.vms.iter().zip(uid.iter().cycle()) {
                if let Some(Origin::FromTemplate(origin)) = &mut vms[*position].recipe.origin {
                    origin.preset_uid = uid.to_string();
                }
            }
        }
    }
}

fn key_if_usable(cluster: &Cluster, record: &GuestRecord) -> Option<PresetKey> {
    let Role::Preset { digest } = &record.role else { return None };
    let ready = record.goal == pb::Goal::Present && has_ended(record, EndState::Ready);
    let ready = ready && cluster.marked_guest(record).is_some();
    Some((record.source_uid()?.to_owned(), digest.clone()))
        .filter(|_| ready || record.is_being_built())
}

/// Leaves out whatever is one VM's own, gives access, makes a disk or could start a template.
fn shareable(settings: &pb::Settings) -> pb::Settings {
    // Adding the cloud-init drive writes its ISO, and cloning it does not. But these bear on its slot.
    let drive_is_alike = settings.data_disks.is_empty() && settings.options.is_empty();
    let nic = |nic: &pb::Nic| pb::Nic {
        bridge: nic.bridge.clone(),
        vlan: nic.vlan,
        mtu: nic.mtu,
        firewall: nic.firewall,
        ..Default::default()
    };
    pb::Settings {
        cores: settings.cores,
        sockets: settings.sockets,
        memory_mib: settings.memory_mib,
        cpu: settings.cpu.clone(),
        disk_bytes: settings.disk_bytes,
        disk_options: settings.disk_options,
        nics: (settings.nics.as_ref())
            .map(|nics| pb::Nics { list: nics.list.iter().map(nic).collect(), ..*nics }),
        cloud_init: settings.cloud_init.clone().filter(|_| drive_is_alike).map(|init| {
            pb::CloudInit {
                password: None,
                ssh_keys: Vec::new(),
                vendor_data: None,
                user_data: None,
                ..init
            }
        }),
        ..Default::default()
    }
}

/// Unset when no VMID is free for it.
fn new_preset(
    ids: &mut IdAllocator,
    vm: &GuestRecord,
    preset: &Preset,
    digest: &str,
) -> Option<GuestRecord> {
    let (vmid, name) = (ids.base_vmid().ok()?, copy_name("preset", preset.image, digest));
    let disks = [(preset.storage.parse().ok()?, Size(0))].into();
    let (image, vms) = (preset.image, preset.vms.len());
    Some(GuestRecord {
        uid: ids.uid(vmid, &name),
        vmid,
        vmids: Some(ids.base_vmids),
        name: name.parse().ok()?,
        role: Role::Preset { digest: digest.to_owned() },
        revision: 1,
        recipe: pb::Recipe {
            settings: Some(preset.settings.clone()),
            ..template_guest_spec(vm.recipe.origin.clone(), &vm.driver)
        },
        promise: Reservation { disks, ..Default::default() },
        placement: "It is beside its base.".to_owned(),
        source: format!("the base of image {image}, with what {vms} VMs share; no data is copied"),
        report: None,
        ..vm.clone()
    })
}
