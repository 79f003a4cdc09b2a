//! A preset is a linked clone of a base, given what many VMs share and made a template itself.
//!
//! Its clones need no `resize` and a smaller `set`, and the base stays as imported for every other
//! group. The VMs' own recipes stay whole, so one that has to do without its preset is only slower.

use std::collections::BTreeMap;

use drover_proto::pb::action::Kind;
use drover_proto::pb::recipe::Origin;
use drover_proto::{Size, Uid, pb};
use prost::Message;
use ring::digest::{SHA256, digest};

use super::model::{Mint, action};
use super::route::Via;
use super::site::Site;
use super::view::{Cluster, is_marked_as};
use super::vmids::Vmids;
use super::{Plan, copies};
use crate::store::{GuestRecord, Promise, Role};

/// Making one takes four calls in a row, which fewer clones than this do not win back.
const WORTHWHILE: usize = 16;

/// A base's unique id, and the digest of some settings.
type Key = (String, String);

struct Alike<'a> {
    image: &'a str,
    storage: &'a str,
    settings: pb::Settings,
    /// Positions among the plan's new VMs.
    vms: Vec<usize>,
}

#[derive(Default)]
pub struct Presets<'a>(BTreeMap<Key, Alike<'a>>);

impl<'a> Presets<'a> {
    pub fn note(&mut self, position: usize, vm: &GuestRecord, site: &Site<'a>) {
        let Via::Base { image, storage } = site.route.via else { return };
        // An older agent would neither configure a preset nor clone it.
        if !site.node.inventory.agent_is_at_least(drover_proto::Version::new(0, 2, 0)) {
            return;
        }
        let settings = vm.recipe.settings.as_ref();
        let gains = settings.filter(|settings| settings.disk_bytes.is_some() && !site.route.full);
        let Some((base, settings)) = vm.source_uid().zip(gains.map(shared)) else { return };
        let sum = hex::encode(&digest(&SHA256, &settings.encode_to_vec()).as_ref()[..16]);
        let first = || Alike { image: image.name, storage: &storage.id, settings, vms: Vec::new() };
        self.0.entry((base.to_owned(), sum)).or_insert_with(first).vms.push(position);
    }

    /// Points `vms` to the presets there are, and adds to the plan those that pay.
    pub fn provide(
        self,
        (mint, cluster): (&Mint, &Cluster),
        vmids: &mut Vmids,
        vms: &mut [GuestRecord],
        plan: &mut Plan,
    ) {
        let usable: BTreeMap<Key, &Uid> = (cluster.records.iter())
            .filter_map(|record| Some((key_if_usable(cluster, record)?, &record.uid)))
            .collect();
        for (key, alike) in self.0 {
            let uid = usable.get(&key).map(|uid| (*uid).clone()).or_else(|| {
                let model = &vms[*alike.vms.get(WORTHWHILE - 1)?];
                let record = draft(mint, vmids, model, &alike, &key.1)?;
                let uid = record.uid.clone();
                plan.add(action(Kind::Replicate, &record, record.source.clone()), record);
                Some(uid)
            });
            for (position, uid) in alike.vms.iter().zip(uid.iter().cycle()) {
                if let Some(Origin::FromTemplate(origin)) = &mut vms[*position].recipe.origin {
                    origin.preset_uid = uid.to_string();
                }
            }
        }
    }
}

fn key_if_usable(cluster: &Cluster, record: &GuestRecord) -> Option<Key> {
    let Role::Preset { digest } = &record.role else { return None };
    let exists =
        cluster.guests.get(&record.vmid.get()).is_some_and(|guest| is_marked_as(record, guest));
    let ready =
        record.goal == pb::Goal::Present && record.state() == pb::report::State::Ready && exists;
    Some((record.source_uid()?.to_owned(), digest.clone()))
        .filter(|_| ready || record.is_being_built())
}

/// Nothing that is one VM's own, gives access, makes a volume or could start a template.
fn shared(settings: &pb::Settings) -> pb::Settings {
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
        cloud_init: settings.cloud_init.clone().map(|init| pb::CloudInit {
            password: None,
            ssh_keys: Vec::new(),
            vendor_data: None,
            user_data: None,
            ..init
        }),
        ..Default::default()
    }
}

/// Unset where no VMID is free for it.
fn draft(
    mint: &Mint,
    vmids: &mut Vmids,
    vm: &GuestRecord,
    alike: &Alike,
    digest: &str,
) -> Option<GuestRecord> {
    let (vmid, name) =
        (vmids.lowest(mint.base_vmids, None)?, copies::name("preset", alike.image, digest));
    Some(GuestRecord {
        uid: mint.uid(&vm.cluster, vmid, &name),
        vmid,
        vmids: Some(mint.base_vmids),
        name: name.parse().ok()?,
        role: Role::Preset { digest: digest.to_owned() },
        revision: 1,
        recipe: pb::Recipe {
            origin: vm.recipe.origin.clone(),
            node: vm.driver.to_string(),
            template: true,
            settings: Some(alike.settings.clone()),
            ..Default::default()
        },
        promise: Promise {
            disks: [(alike.storage.parse().ok()?, Size(0))].into(),
            ..Default::default()
        },
        placement: "It is beside its base.".to_owned(),
        source: format!(
            "the base of image {}, with what {} VMs share; no data is copied",
            alike.image,
            alike.vms.len()
        ),
        report: None,
        ..vm.clone()
    })
}
