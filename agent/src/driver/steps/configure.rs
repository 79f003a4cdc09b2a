//! `Configure` and `Grow`: bringing a VM's config to its settings, when it is new and whenever they change.

use super::checks::{no_foreign_pending, no_other_user};
use super::{Action, Decision, Need, Seen, erase_rules, record};
use crate::driver::{Condition, Guest, Halt, Reason, fail, invalid};
use crate::pve::configure::changes;
use crate::pve::drift::{goes_unseen, is_read_at_boot, replugs_nic, too_small_in};
use crate::pve::{Call, disk_swap};
use crate::vm_config::{ExpectedConfig, process_key};

pub fn configure(guest: &mut Guest, seen: &Seen) -> Decision {
    let (vmid, config, building) = (guest.vmid(), seen.config, guest.is_building());
    // Once is enough for a build: a later retry must not undo what its owner has changed since.
    if building && guest.has(Condition::Configured) {
        return Ok(Need::Done);
    }
    let disks = seen.disks()?;
    let ExpectedConfig { settings, mut extras, .. } = seen.expected_config()?;
    // Proxmox would take a missing bridge now and fail only at the start.
    let (bridges, mut nics) = (seen.bridges()?, settings.nics.iter().flat_map(|nics| &nics.list));
    if let Some(nic) = nics.find(|nic| !bridges.contains(&nic.bridge)) {
        let (node, bridges) = (&guest.node, bridges.join(", "));
        return invalid(&format!("no bridge `{}` on {node}; it has {bridges}", nic.bridge));
    }
    (extras.options_sent, extras.slots) = (seen.has_acted(), disks.slots(config));
    extras.remove = guest.order.removals.clone();
    extras.vacated = guest.entry.report.swap.as_ref().map(disk_swap::vacated).unwrap_or_default();
    // Proxmox hashes a password by the `ostype` that the VM had before the call.
    let turns_windows = !config.is_windows()
        && settings.options.get("ostype").is_some_and(|os| os.starts_with('w'));
    let password_follows = extras.password.take_if(|_| turns_windows).is_some();
    // A running VM keeps some changes pending, and those are as done as `set` can make them.
    let process = seen.process()?;
    let basis = if process.is_some() { &config.with_pending() } else { config };
    let mut changes = changes(basis, &settings, &extras).map_err(Halt::invalid)?;
    let keys = changes.keys();
    if keys.is_empty() {
        guest.set(Condition::Configured, true);
        let addresses = config.cloud_init_addresses();
        if building || (!addresses.is_empty() && process.is_none()) {
            guest.entry.report.ips = addresses;
        }
        return Ok(Need::Done);
    }
    if process.is_none() && !seen.has_acted() {
        no_foreign_pending(vmid, config, &keys)?;
    }
    if let Some(key) = changes.trespasses.first() {
        return foreign_disk(key, "change its options", "set them in Proxmox");
    }
    erase_rules::check_disks(guest, changes.erases.iter().filter_map(|volume| disks.find(volume)))?;
    no_other_user(&changes.erases, "erased", seen)?;
    no_other_user(&changes.reattaches, "attached to both", seen)?;
    if !guest.order.is_disposable() {
        record::add_ledger(guest, &mut changes, config, &disks);
    }
    let is_unseen = |key: &String| {
        let wanted = changes.value(key);
        is_read_at_boot(key) || replugs_nic(config, key, wanted) || goes_unseen(config, key, wanted)
    };
    if let Some(process) = process.filter(|_| keys.iter().any(is_unseen)) {
        guest.entry.report.stale_process = process_key(&process);
    }
    let is_first = building && !seen.has_acted();
    let detail = if is_first { "configuring" } else { &format!("setting {}", keys.join(", ")) };
    let storages = changes.allocates_on();
    let mut action = Action::on(config, changes.into_call(vmid, config), detail);
    action.footprint.keys = keys;
    action.allocating(storages).part(if password_follows { "ostype" } else { "" }).needed()
}

pub fn grow(guest: &Guest, seen: &Seen) -> Decision {
    let (vmid, config, settings) = (guest.vmid(), seen.config, &guest.order.settings);
    let slots = seen.disks()?.slots(config);
    if settings.disk_bytes.is_some() && config.boot_disk().is_none() && guest.is_new() {
        return invalid("`disk` is set, but its source has no disk to grow");
    }
    // Without a size in the config, only `qm` can tell; it does nothing if the size is right.
    let mut small = too_small_in(&slots, config, settings).into_iter();
    let next = small.find(|(disk, _)| disk.size().is_some() || !seen.parts_run.contains(&disk.key));
    let Some((disk, size)) = next else { return Ok(Need::Done) };
    let key = &disk.key;
    if !slots.holds(key) {
        return foreign_disk(
            key,
            &format!("grow it to {size}"),
            &format!("run `qm disk resize {} {key} {size}`", guest.vmid()),
        );
    }
    no_other_user(&[disk.file().to_owned()], "grown", seen)?;
    let action = |call| Action::new(call, format!("growing {key} to {size}"), disk.storage());
    if !seen.parts_run.contains(key) {
        let resize = action(Call::resize(vmid, &config.digest, key, size)).part(key);
        let harmless_error = disk.size().map(|_| "shrinking disks is not supported");
        return Action { harmless_error, ..resize }.needed();
    }
    // The volume is larger than the config says: LVM has rounded it up, or a `resize` was interrupted.
    // Setting a disk to what it is makes Proxmox read its size from the storage.
    if !seen.is_running()? {
        no_foreign_pending(vmid, config, std::slice::from_ref(key))?;
    }
    let call = Call::set(vmid, &config.digest).option(key, config.get(key).unwrap_or_default());
    action(call).part(&format!("measure {key}")).needed()
}

fn foreign_disk(key: &str, change: &str, by_hand: &str) -> Decision {
    let message = format!("drover did not make the disk at {key}, and so does not {change}");
    let hint = format!("{by_hand} if that is wanted, or detach it; then run `drover retry`");
    fail(Reason::NotOurs, &message, &hint)
}
