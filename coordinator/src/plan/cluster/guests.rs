//! Questions about one guest of an inventory.

use std::net::IpAddr;

use drover_proto::pb;

use crate::fleet::TemplateRef;
use crate::plan::model::is_missing_or_gone;
use crate::store::GuestRecord;

/// Whether the guest at a record's VMID is that record's. Enough to count it; acting needs the marker.
pub fn is_guest_of(record: &GuestRecord, guest: &pb::Guest) -> bool {
    match &guest.mark {
        Some(_) => is_marked_as(record, guest),
        None => record.was_made() && !is_missing_or_gone(record),
    }
}

pub fn is_marked_as(record: &GuestRecord, guest: &pb::Guest) -> bool {
    let made = record.report.as_ref().map_or("", |report| &report.smbios_uuid);
    let is_copy = !made.is_empty() && !guest.smbios_uuid.is_empty() && made != guest.smbios_uuid;
    !is_copy && guest.mark.as_ref().is_some_and(|mark| mark.uid == record.uid.as_str())
}

pub fn is_users_template(guest: &pb::Guest) -> bool {
    guest.template
        && !guest.container
        && guest.mark.as_ref().is_none_or(|mark| !mark.fleet.is_empty())
}

pub fn boot_disk(guest: &pb::Guest) -> Option<&pb::Disk> {
    guest.disks.iter().find(|disk| disk.key == guest.boot_disk)
}

pub fn is_named(guest: &pb::Guest, named: &TemplateRef) -> bool {
    match named {
        TemplateRef::Name(name) => guest.name == *name,
        TemplateRef::Vmid(vmid) => guest.vmid == vmid.get(),
        TemplateRef::Tags(tags) => {
            tags.split(';').all(|tag| guest.tags.iter().any(|it| it.eq_ignore_ascii_case(tag)))
        }
    }
}

pub fn boot_storage(guest: &pb::Guest) -> Option<&str> {
    boot_disk(guest).map(|disk| disk.storage.as_str())
}

/// Every volume that the guest's config names, perhaps more than once.
pub fn volumes_in(guest: &pb::Guest) -> impl Iterator<Item = &String> {
    guest.disks.iter().map(|disk| &disk.volume).chain(&guest.volumes)
}

/// Whether a clone's disk came from its template, judged by slot and size.
pub fn is_inherited(disk: &pb::Disk, template: Option<&pb::Guest>) -> bool {
    template.iter().flat_map(|it| &it.disks).any(|it| it.key == disk.key && it.bytes == disk.bytes)
}

pub fn addresses_in(guest: &pb::Guest) -> impl Iterator<Item = IpAddr> {
    guest.addresses.iter().filter_map(|address| address.parse().ok())
}

pub fn vcpus_of(guest: &pb::Guest) -> u32 {
    guest.cores.saturating_mul(guest.sockets.max(1))
}

/// For a guest that may be another fleet's, use `Cluster::describe`.
pub fn describe_guest(guest: &pb::Guest) -> String {
    describe_guest_as(guest, &guest.name)
}

pub fn describe_guest_as(guest: &pb::Guest, name: &str) -> String {
    let kind = match (guest.container, guest.template) {
        (true, _) => "container",
        (false, true) => "template",
        (false, false) => "VM",
    };
    let name = if name.is_empty() { String::new() } else { format!(" ({name})") };
    format!("{kind} {}{name} on {}", guest.vmid, guest.node)
}
