//! A VM that loses exactly the volumes that each plan names.

use std::collections::BTreeSet;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use crate::config::Config;
use crate::site::Site;
use crate::tally::{Tally, interrupted};
use crate::teardown::Made;

/// Where the template has its disks, and where the data disks come to be.
const SYSTEM: [&str; 2] = ["sata0", "scsi0"];
const KEPT: &str = "sata1";
const PLAIN: &str = "sata2";
const BY_HAND: [&str; 2] = ["scsi5", "tpmstate0"];
/// Types of storage on which a new volume can always be told from the last of its name.
const STAMPING: [&str; 4] = ["dir", "lvm", "lvmthin", "zfspool"];

struct Story<'a> {
    site: &'a Site,
    vmid: u32,
    fleet: String,
}

pub fn run(site: &Site, tally: &mut Tally, made: &mut Made) {
    let has_template = made.by_hand.iter().any(|vm| vm.role == "template" && vm.config.is_some());
    if interrupted() || !has_template {
        return;
    }
    let story = Story { site, vmid: site.vmids.single, fleet: format!("{}-disks", site.run) };
    if tally
        .check("apply makes a VM with a kept and a plain data disk", story.build(made))
        .is_none()
    {
        return;
    }
    // Where there are linked clones, they and the data disks can have snapshots.
    if site.storage.linked_clones {
        tally.check(
            "a replace knows its disks after a rollback, and deletes a snapshot only with consent",
            story.snapshot(),
        );
    } else {
        tally.skip("snapshots", &format!("{} may have none", site.args.storage));
    }
    if !interrupted() {
        let claim = "a replace erases what it names, and spares a disk and a TPM added by hand";
        tally.check(claim, story.replace());
    }
    if !interrupted() {
        let claim = "a data disk that leaves the file is named, and erased only with consent";
        tally.check(claim, story.remove(made));
    }
    let claim = "a disk made by hand in the place of one of drover's is not taken for it";
    if !STAMPING.contains(&&*site.storage.r#type) {
        tally.skip(claim, &format!("{} may know a volume only by its name", site.args.storage));
    } else if !interrupted() {
        tally.check(claim, story.exchange());
    }
}

impl Story<'_> {
    fn write(&self, made: &mut Made, data_disks: Value) -> Result<PathBuf> {
        let Self { site, vmid, .. } = *self;
        // A full clone of the template's raw files could have no snapshots.
        let clone = if site.storage.linked_clones { "linked" } else { "full" };
        let group = json!({
            "template": site.vmids.template, "clone": clone, "nodes": [site.home], "start": false,
            "data_disks": data_disks,
        });
        site.write_fleet(made, "disks", &(vmid..=vmid), json!({"groups": {"disks": group}}))
    }

    fn build(&self, made: &mut Made) -> Result<()> {
        let disks = json!([kept_disk(), {"name": "plain", "size": "8M"}]);
        let file = self.write(made, disks)?;
        self.site.apply(made, &file, 1, &(self.vmid..=self.vmid)).map(drop)
    }

    fn qm(&self, verb: &str, words: &[&str]) -> Result<String> {
        let vmid = self.vmid.to_string();
        self.site.proxmox.run(&self.site.home, &[&["qm", verb, &vmid], words].concat())
    }

    fn volumes_at(&self, keys: &[&str]) -> Result<Vec<String>> {
        let config = self.site.proxmox.config(&self.site.home, self.vmid)?;
        let volume = |key| Ok(config.get(key)?.split(',').next().unwrap_or_default().to_owned());
        keys.iter().copied().map(volume).collect()
    }

    /// Runs a command that must name the volumes at `keys`, and leave the VM with only those it has attached.
    fn erase(&self, args: &[&str], keys: &[&str]) -> Result<()> {
        let going = BTreeSet::from_iter(self.volumes_at(keys)?);
        let printed = self.site.drover.call(args)?;
        let erases =
            printed["actions"][0]["erases"].as_array().context("it printed no `erases`")?;
        let named = erases.iter().filter_map(|it| it["volume"].as_str().map(str::to_owned));
        let named = BTreeSet::from_iter(named);
        ensure!(named == going, "it named {named:?}, not {going:?}");

        let config = self.qm("pending", &[])?;
        let is_leftover = |line: &&str| !line.starts_with("cur ") || line.starts_with("cur unused");
        let left =
            Vec::from_iter(config.lines().filter(|it| it.contains("-disk-")).filter(is_leftover));
        ensure!(left.iter().all(|line| line.contains("drover:v1")), "it left {left:?}");
        let held = self.site.proxmox.volumes(&self.site.home, &self.site.args.storage)?;
        for (_, volume) in held.iter().filter(|(owner, _)| *owner == self.vmid) {
            let name = volume.rsplit([':', '/']).next().unwrap_or_default();
            let attaches = |line: &str| !line.contains("drover:v1") && line.contains(name);
            ensure!(config.lines().any(attaches), "{volume} is left behind");
        }
        Ok(())
    }

    fn expect_refusal(&self, args: &[&str], remedy: &str) -> Result<()> {
        // The agent brings the list of disks in the notes up to date by itself.
        let config = || {
            let text = self.qm("config", &[])?;
            let lines = text.lines().filter(|line| !line.starts_with("description:"));
            anyhow::Ok(Config::parse(&Vec::from_iter(lines).join("\n")))
        };
        let before = config()?;
        let refusal = self.site.drover.call(args).err().context("it went ahead")?;
        ensure!(refusal.to_string().contains(remedy), "it failed otherwise: {refusal}");
        config()?.expect_same(&before).context("it changed the VM all the same")
    }

    fn snapshot(&self) -> Result<()> {
        self.qm("snapshot", &["before"])?;
        self.qm("rollback", &["before"])?;
        // LVM counts whole seconds, so a disk that a later check made sooner could pass for the rollback's.
        std::thread::sleep(std::time::Duration::from_secs(2));
        let replace = ["replace", "--yes", &self.fleet, "--allow", "delete-snapshots"];
        self.expect_refusal(&replace[..3], "snapshot")?;
        self.erase(&replace, &[&SYSTEM[..], &[PLAIN]].concat())?;
        ensure!(!self.qm("listsnapshot", &[])?.contains("before"), "the snapshot is still there");
        Ok(())
    }

    fn replace(&self) -> Result<()> {
        let new = format!("{}:1", self.site.args.storage);
        self.qm("set", &["--scsi5", &new, "--tpmstate0", &new])?;
        let staying = [&BY_HAND[..], &[KEPT]].concat();
        let before = self.volumes_at(&staying)?;
        self.erase(&["replace", "--yes", &self.fleet], &[&SYSTEM[..], &[PLAIN]].concat())?;
        let after = self.volumes_at(&staying)?;
        ensure!(after == before, "{before:?} have become {after:?}");
        Ok(())
    }

    fn remove(&self, made: &mut Made) -> Result<()> {
        let file = self.write(made, json!([kept_disk()]))?;
        let apply = ["apply", "--yes", &file.to_string_lossy(), "--allow", "delete"];
        self.expect_refusal(&apply[..3], "consent to delete")?;
        self.erase(&apply, &[PLAIN])?;
        ensure!(self.volumes_at(&[PLAIN]).is_err(), "it is still attached");
        Ok(())
    }

    fn exchange(&self) -> Result<()> {
        let (key, storage) = (SYSTEM[1], &self.site.args.storage);
        let volume = self.volumes_at(&[key])?.concat();
        let name = volume.rsplit([':', '/']).next().unwrap_or_default();
        self.qm("set", &["--delete", key, "--force", "1"])?;
        let vmid = self.vmid.to_string();
        self.site.proxmox.run(&self.site.home, &["pvesm", "alloc", storage, &vmid, name, "1G"])?;
        let folder = if self.site.storage.r#type == "dir" { vmid + "/" } else { String::new() };
        self.qm("set", &[&format!("--{key}"), &format!("{storage}:{folder}{name}")])?;
        self.expect_refusal(&["replace", "--yes", &self.fleet], "move that disk to another slot")
    }
}

fn kept_disk() -> Value {
    json!({"name": "kept", "size": "8M", "keep": true})
}
