//! The refusals that come before the VM is locked.

use anyhow::{Result, bail};

use super::storage_map::StorageMap;
use super::{Migration, log};
use crate::node::Node;
use crate::pve::config::{self, Config, Section};
use crate::pve::props::Props;
use crate::pve::storage::Storage;
use crate::pve::volume::Volume;
use crate::pve::{mapping, options, ssh};

/// The checks before the task.
pub fn storages(node: &Node, target: &Node, map: &StorageMap, config: &Config) -> Result<()> {
    for id in map.named() {
        let storage = Storage::find(target, id)?;
        storage.check_enabled()?;
        if !storage.holds("images") {
            bail!("storage '{id}' does not support vm images");
        }
    }
    let mut attached = config.main.clone();
    attached.retain(|key, _| options::is_drive(key) && map.named().is_empty());
    volumes_fit(node, target, map, &attached)
}

fn volumes_fit(node: &Node, target: &Node, map: &StorageMap, section: &Section) -> Result<()> {
    for (_, drive) in config::volumes(section).iter().filter(|(_, drive)| drive.is_volume()) {
        let Volume { storage, content, .. } = Volume::parse(node, &drive.head)?;
        storage.check_enabled()?;
        let there = map.target(target, &storage)?;
        if !there.holds(content) {
            bail!(
                "{}: content type '{content}' is not available on storage '{}'",
                drive.head,
                there.id()
            );
        }
    }
    Ok(())
}

impl Migration<'_> {
    pub(super) fn check(&self, config: &Config) -> Result<()> {
        config.check_lock()?;
        self.check_replication()?;
        if self.running && self.node.is_pve9() {
            log(
                "conntrack state migration not supported or disabled, active connections might get dropped",
            );
        }
        self.check_local_devices(config)?;
        self.check_mapped_devices(config)?;
        let display = Props::parse(config.get("vga").unwrap_or_default(), &["type"]);
        if self.running && display.get("clipboard") == Some("vnc") {
            let when = if self.node.is_pve9() {
                " with QEMU/machine versions older than 10.1"
            } else {
                ""
            };
            bail!("VMs with 'clipboard' set to 'vnc' are not live migratable{when}!");
        }
        let snapshots = config.snapshots().map(|(_, section)| section);
        for section in [&config.main, &config.pending].into_iter().chain(snapshots) {
            volumes_fit(self.node, self.target, &self.map, section)?;
        }
        if !self.node.reaches(self.target) {
            log(format!("# {}", ssh::command_line(self.target, "/bin/true")));
            log(ssh::NO_ROUTE);
            bail!("Can't connect to destination address using public key");
        }
        Ok(())
    }

    fn check_local_devices(&self, config: &Config) -> Result<()> {
        let is_local = |(key, value): &(&String, &String)| match options::family(key) {
            "hostpci" | "usb" => !value.contains("mapping=") && !value.contains("spice"),
            "serial" => *value != "socket",
            "amd-sev" | "intel-tdx" => self.running,
            family => matches!(family, "parallel" | "ivshmem"),
        };
        let local: Vec<&str> =
            config.main.iter().filter(is_local).map(|(key, _)| key.as_str()).collect();
        match (local.is_empty(), self.args.flag("force")) {
            (true, _) => {}
            (false, true) => log("migrating VM which uses local devices"),
            (false, false) => {
                bail!("can't migrate VM which uses local devices: {}", local.join(", "))
            }
        }
        Ok(())
    }

    fn check_mapped_devices(&self, config: &Config) -> Result<()> {
        let (mut missing, mut fixed, mut any) = (Vec::new(), Vec::new(), false);
        for (key, value) in &config.main {
            let kind = match options::family(key) {
                "hostpci" => "pci",
                "usb" => "usb",
                _ => continue,
            };
            let device = Props::parse(value, &["host"]);
            let Some(name) = device.get("mapping") else { continue };
            any = true;
            if !mapping::is_on(self.target, kind, name) {
                missing.push(key.as_str());
            }
            if self.running && !mapping::migrates_live(self.node, kind, name) {
                fixed.push(format!("{key}:{name}"));
            }
        }
        if !missing.is_empty() {
            let target = &self.target.spec.name;
            bail!("can't migrate to '{target}': missing mapped devices {}", missing.join(", "));
        }
        if !fixed.is_empty() {
            bail!(
                "can't live migrate running VM which uses following mapped devices: {}",
                fixed.join(", ")
            );
        }
        if any {
            log("migrating VM which uses mapped local devices");
        }
        Ok(())
    }
}
