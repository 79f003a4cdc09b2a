//! Warns when a change makes cloud-init take a VM for a new one, and repeat its first-boot setup.
//!
//! Proxmox's instance id is a hash of the user and network data that it generates. Pinning the id
//! would not do: cloud-init applies network settings only under a new id, unless the guest was told
//! otherwise at an earlier boot.

use drover_proto::pb;
use drover_proto::vm_settings::Key;

use super::vm_diff::VmDiff;
use crate::plan::diff::{ExistingVm, Field};
use crate::plan::guest_spec::ip_config;
use crate::plan::model::{Problems, is_settled, join, settings_of};

/// For a VM that keeps its system disks, or gets back those that it had before.
pub fn warn_of_first_boot(diff: &mut VmDiff, new: &pb::Settings, problems: &mut Problems) {
    let (existing, old) = (diff.existing, settings_of(&diff.built.recipe));
    let guest =
        existing.guest.filter(|_| is_settled(existing.record) && !existing.is_unreachable());
    let Some(guest) = guest else { return };
    let has_drive = guest.disks.iter().any(|disk| disk.kind() == pb::disk::Kind::CloudInit);
    let id_is_fixed = guest.snippets.contains_key("meta") || guest.citype == "opennebula";
    if id_is_fixed || !(has_drive || new.cloud_init.is_some()) {
        return;
    }
    let inputs = InstanceIdInputs::of(guest);
    let verb = if inputs.changes(guest, old, new) {
        "runs"
    } else if inputs.may_change(old, new, &diff.changes.fields) {
        "may run"
    } else {
        return;
    };

    let mut note =
        format!("first-boot setup {verb} again at its next start: new SSH host keys, user data");
    let disks = new.data_disks.iter().filter(|disk| disk.keep);
    let disks = join(disks.map(|disk| &disk.name), ", ");
    if !disks.is_empty() {
        note += &format!(", which must not format `keep` disk {disks}");
    }
    let ExistingVm { group, vm, .. } = existing;
    problems.warnings.of_vm(group, vm, &note, || {
        Field::Key(Key::Networks).span(group, vm).problem(format!("{}: {note}", *vm.name)).hint(
            "first make sure that its user data can run twice; `ssh_deletekeys: false` in the \
             guest's /etc/cloud/cloud.cfg.d keeps its host keys",
        )
    });
    diff.changes.notes.push(note);
}

/// Which of a VM's settings go into its instance id. A snippet takes the place of Proxmox's data.
struct InstanceIdInputs {
    user: bool,
    network: bool,
    macs: bool,
}

impl InstanceIdInputs {
    fn of(guest: &pb::Guest) -> Self {
        let [user, network] = ["user", "network"].map(|part| !guest.snippets.contains_key(part));
        Self { user, network, macs: network && format_of(guest) == "nocloud" }
    }

    fn includes(&self, config_key: &str) -> bool {
        match config_key.trim_end_matches(|c: char| c.is_ascii_digit()) {
            "ipconfig" | "nameserver" => self.network,
            "name" | "ciuser" | "cipassword" | "sshkeys" | "ciupgrade" => self.user,
            "searchdomain" => self.user || self.network,
            "cicustom" | "citype" => true,
            _ => false,
        }
    }

    fn changes(&self, guest: &pb::Guest, old: &pb::Settings, new: &pb::Settings) -> bool {
        let [before, after] = [old, new].map(|it| it.cloud_init.clone().unwrap_or_default());
        // What the file no longer names stays in the config.
        let is_new = |before: &[String], after: &[String]| !after.is_empty() && before != after;
        let addresses = |nics: &pb::Nics| Vec::from_iter(nics.list.iter().map(ip_config));
        let nics = old.nics.as_ref().zip(managed_nics(new));
        let readdressed = nics.is_some_and(|(old, new)| addresses(old) != addresses(new));
        let new_mac =
            new.nics.iter().flat_map(|nics| &nics.list).zip(&guest.macs).any(|(nic, held)| {
                nic.mac.as_ref().is_some_and(|mac| !mac.eq_ignore_ascii_case(held))
            });
        (self.includes("nameserver") && is_new(&before.nameservers, &after.nameservers))
            || (self.includes("searchdomain") && is_new(&before.search, &after.search))
            || (self.network && readdressed)
            || (self.macs && new_mac)
            || new.options.get("citype").is_some_and(|format| format != format_of(guest))
    }

    /// Nothing says what unmanaged NICs had, nor whether the guest has booted with a drift.
    fn may_change(
        &self,
        old: &pb::Settings,
        new: &pb::Settings,
        fields: &[pb::FieldChange],
    ) -> bool {
        let drifted = |it: &pb::FieldChange| {
            let other_mac = it.field.starts_with("net") && mac_in(&it.old) != mac_in(&it.new);
            it.drift && (self.includes(&it.field) || (self.macs && other_mac))
        };
        (self.network && old.nics.is_none() && managed_nics(new).is_some())
            || fields.iter().any(drifted)
    }
}

/// Implied NICs are set only when a VM is built.
fn managed_nics(settings: &pb::Settings) -> Option<&pb::Nics> {
    settings.nics.as_ref().filter(|nics| !nics.implied)
}

fn format_of(guest: &pb::Guest) -> &str {
    match guest.citype.as_str() {
        "" if guest.windows => "configdrive2",
        "" => "nocloud",
        named => named,
    }
}

/// The MAC address in a `netN` line.
fn mac_in(line: &str) -> Option<String> {
    line.split([',', '=']).find(|part| part.matches(':').count() == 5).map(str::to_uppercase)
}
