//! Takes a VM's config to its settings, when it is new and whenever they change.

use drover_proto::pb::Reason;
use drover_proto::pb::disk::Kind;
use drover_proto::pb::errand::Kind as Errand;

use super::perform::{Action, Need};
use super::{Driver, Halt};
use crate::expectation::Expectation;
use crate::journal::Footprint;
use crate::password::hash_password;
use crate::pve::call::Call;
use crate::pve::config::Config;
use crate::pve::configure::{Extras, changes};
use crate::pve::drift::{is_read_at_boot, replugs_nic, too_small_in};
use crate::pve::swap;
use crate::snippets::{self, Trouble};

impl Driver {
    pub(super) fn is_building(&self) -> bool {
        self.order.errand.kind() == Errand::Build
    }

    pub(super) fn is_unbuilt(&self) -> bool {
        self.is_building() && self.entry.report.settled_revision == 0
    }

    /// What the config should be. `fresh` adds what only a new VM is given.
    pub(super) fn expectation(&self, config: &Config, fresh: bool) -> std::io::Result<Expectation> {
        let (context, order) = (&self.context, &self.order);
        let mut settings = order.settings.clone();
        settings.nics.take_if(|nics| nics.implied && !fresh);
        let init = settings.cloud_init.clone().unwrap_or_default();
        let password = init.password.map(|digest| context.secrets.get(&digest)).transpose()?;
        let password = password.map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
        let windows =
            settings.options.get("ostype").map_or(config.is_windows(), |os| os.starts_with('w'));
        let parts = [("vendor", init.vendor_data), ("user", init.user_data)];
        let extras = Extras {
            storages: context.node.storages()?,
            // Cloudbase-Init takes only the password itself.
            password: password
                .map(|typed| if windows { Ok(typed) } else { hash_password(&typed, &order.uid) })
                .transpose()?,
            snippets: parts
                .into_iter()
                .filter_map(|(part, snippet)| Some((part, snippets::volume(context, &snippet?))))
                .collect(),
            name: (!order.recipe.adopted).then(|| order.name.clone()),
            description: settings.description.as_ref().map(|text| self.marker().added_to(text)),
            untagged: order.recipe.adopted,
            template: order.recipe.template,
            ..Extras::default()
        };
        Ok(Expectation {
            vmid: order.vmid,
            settings,
            extras,
            stale_process: self.entry.report.stale_process.clone(),
        })
    }

    pub(super) async fn inspect_settings(
        &mut self,
        config: &Config,
        acted: bool,
    ) -> Result<Need, Halt> {
        // Once is enough for a build: a later retry must not undo what its owner has changed since.
        let building = self.is_building();
        if building && self.has_condition("Configured") {
            return Ok(Need::Nothing);
        }
        let (disks, context) = (self.disks(config).await?, self.context.clone());
        let (node, vmid) = (&context.node, self.order.vmid);
        let Expectation { settings, mut extras, .. } = self.expectation(config, building)?;
        // Proxmox would take a missing bridge now and fail only at the start.
        let bridges = node.bridges();
        if let Some(nic) = settings
            .nics
            .iter()
            .flat_map(|nics| &nics.list)
            .find(|nic| !bridges.contains(&nic.bridge))
        {
            return Err(Halt::invalid(format!(
                "no bridge `{}` on {}; it has {}",
                nic.bridge,
                node.name,
                bridges.join(", ")
            )));
        }
        (extras.options_sent, extras.slots) = (acted, disks.slots(config));
        extras.remove = self.order.errand.remove.clone().unwrap_or_default();
        extras.vacated = self.entry.report.swap.as_ref().map(swap::vacated).unwrap_or_default();
        // Proxmox hashes a password by the `ostype` that the VM had before the call.
        let turns_windows = !config.is_windows()
            && settings.options.get("ostype").is_some_and(|os| os.starts_with('w'));
        let password_follows = extras.password.take_if(|_| turns_windows).is_some();
        // A running VM keeps some changes pending, and those are as done as `set` can make them.
        let process = node.process_of(vmid);
        let basis = if process.is_some() { config.with_pending() } else { config.clone() };
        let mut changes = changes(&basis, &settings, &extras).map_err(Halt::invalid)?;
        let keys = changes.keys();
        if keys.is_empty() {
            self.set_condition("Configured", true);
            let fixed = self.static_addresses(config);
            if building || (!fixed.is_empty() && process.is_none()) {
                self.entry.report.ips = fixed;
            }
            return Ok(Need::Nothing);
        }
        if process.is_none() && !acted {
            self.refuse_others_pending(config, &keys)?;
        }
        if let Some(key) = changes.trespasses.first() {
            return Err(not_drover_s(key, "change its options", "set them with `qm set`"));
        }
        self.check_erasable(changes.erases.iter().filter_map(|volume| disks.find(volume)))?;
        self.refuse_if_lent(&changes.erases)?;
        self.refuse_to_touch_lent(&changes.reattaches, "attached to both")?;
        if !self.order.is_disposable() {
            self.add_ledger(&mut changes, config, &disks);
        }
        let unsettles_network =
            |key: &String| is_read_at_boot(key) || replugs_nic(config, key, changes.value(key));
        if let Some(process) = process.filter(|_| keys.iter().any(unsettles_network)) {
            self.entry.report.stale_process = Expectation::name_of(&process);
        }
        let detail = if building && !acted {
            "configuring".to_owned()
        } else {
            format!("setting {}", keys.join(", "))
        };
        let storages = Vec::from_iter(changes.allocates_on());
        let footprint = Footprint { storages, keys, ..Footprint::default() };
        let action = Action::on(config, changes.into_call(vmid, config), detail);
        Ok(Action { footprint, ..action }.part(if password_follows { "ostype" } else { "" }).into())
    }

    /// Any `set` on a stopped VM applies all that is pending.
    pub(super) fn refuse_others_pending(
        &self,
        config: &Config,
        ours: &[String],
    ) -> Result<(), Halt> {
        let Some(key) =
            config.pending().into_iter().find(|key| !ours.iter().any(|ours| ours == key))
        else {
            return Ok(());
        };
        let hint = format!(
            "apply or revert it in Proxmox (`qm pending {}`), then apply again",
            self.order.vmid
        );
        Err(Halt::failed(
            Reason::NotOurs,
            format!(
                "someone's change to `{key}` is pending on the VM, and would take effect with ours"
            ),
            hint,
        ))
    }

    pub(super) async fn inspect_sizes(
        &mut self,
        config: &Config,
        done: &[String],
    ) -> Result<Need, Halt> {
        let slots = self.disks(config).await?.slots(config);
        let settings = &self.order.settings;
        if settings.disk_bytes.is_some() && config.boot_disk().is_none() && self.is_unbuilt() {
            return Err(Halt::invalid("`disk` is set, but its source has no disk to grow"));
        }
        // Without a size in the config, only `qm` can tell; it does nothing if the size is right.
        let mut short = too_small_in(&slots, config, settings).into_iter();
        let Some((disk, size)) =
            short.find(|(disk, _)| disk.size().is_some() || !done.contains(&disk.key))
        else {
            return Ok(Need::Nothing);
        };
        let (vmid, key) = (self.order.vmid, disk.key.clone());
        if !slots.holds(&key) {
            return Err(not_drover_s(&key, &format!("grow it to {size}"), "use `qm disk resize`"));
        }
        self.refuse_to_touch_lent(&[disk.file().to_owned()], "grown")?;
        let (detail, storage) =
            (format!("growing {key} to {size}"), disk.storage().map(str::to_owned));
        if !done.contains(&key) {
            let call = Call::resize(vmid, &config.digest, &key, size);
            let needless_if = disk.size().map(|_| "shrinking disks is not supported");
            return Ok(
                Action { needless_if, ..Action::new(call, detail, storage).part(&key) }.into()
            );
        }
        // The volume is larger than the config says: LVM has rounded it up, or a `resize` was cut short.
        // Setting a disk to what it is makes Proxmox read its size from the storage.
        if !self.context.node.is_running(vmid) {
            self.refuse_others_pending(config, std::slice::from_ref(&key))?;
        }
        let call =
            Call::set(vmid, &config.digest).option(&key, config.get(&key).unwrap_or_default());
        Ok(Action::new(call, detail, storage).part(&format!("measure {key}")).into())
    }

    /// Those that cloud-init will give it, the template's included.
    pub(super) fn static_addresses(&self, config: &Config) -> Vec<String> {
        let delivered = config.drives().iter().any(|drive| drive.kind() == Some(Kind::CloudInit));
        config.static_addresses().iter().filter(|_| delivered).map(ToString::to_string).collect()
    }

    pub(super) async fn place_snippets(&mut self) -> Result<(), Halt> {
        for snippet in self.order.recipe.snippets() {
            self.unless_superseded(snippets::place(&self.context, snippet)).await?.map_err(
                |trouble| match trouble {
                    Trouble::Unavailable(error) => Halt::storage_away(error),
                    Trouble::NoSuchStorage => Halt::invalid(format!(
                        "{} has no storage `{}` that holds snippets",
                        self.context.node.name, snippet.storage
                    )),
                },
            )?;
        }
        Ok(())
    }
}

fn not_drover_s(key: &str, what: &str, by_hand: &str) -> Halt {
    let message = format!("drover did not make the disk at {key}, and so does not {what}");
    let hint = format!("{by_hand} if that is wanted, or detach it; then `drover retry`");
    Halt::failed(Reason::NotOurs, message, hint)
}
