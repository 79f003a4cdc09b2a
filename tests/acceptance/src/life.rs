//! One VM from its making to its release: changed, restarted, replaced, put back, moved and adopted.
//! Then another in its place, from `scale` to its expiry.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use crate::config::{Config, has_part};
use crate::image;
use crate::site::Site;
use crate::tally::{Tally, interrupted};
use crate::teardown::{self, ByHand, Made};

/// How long drover is given to notice a migration, or to delete a VM that has expired.
const PATIENCE: Duration = Duration::from_secs(60);

struct Life<'a> {
    site: &'a Site,
    made: &'a mut Made,
    fleet: String,
    /// Its group in the file, as last applied with success.
    group: Value,
    node: String,
}

type Chapter<'a> = fn(&mut Life<'a>) -> Result<()>;

pub fn run<'a>(site: &'a Site, tally: &mut Tally, made: &'a mut Made) {
    let has_snippets = site.members.iter().all(|node| {
        node.storages.iter().flatten().any(|it| it.content.iter().any(|it| it == "snippets"))
    });
    let mut group = json!({
        "image": site.run, "storage": site.args.storage, "clone": "full", "cores": 1,
        "memory": "128M", "networks": ["dhcp"],
        "data_disks": [{"name": "kept", "size": "1002M", "keep": true}],
        "cloud_init": {"user": "first"}, "replace_on": ["cloud_init"],
    });
    if has_snippets {
        group["cloud_init"]["packages"] = json!(["less"]);
    }
    let fleet = format!("{}-life", site.run);
    let mut life = Life { site, made, fleet, group, node: String::new() };
    let chapters: [(&str, Chapter<'a>, Option<&str>); 12] = [
        ("apply makes a VM with a kept disk", Life::build, None),
        (
            "its user data is a snippet on its node",
            Life::has_snippet,
            (!has_snippets).then_some("no storage holds snippets"),
        ),
        ("a change of memory, tags and a disk's size reaches it", Life::change, None),
        (
            "restart gives it a new process",
            Life::restart,
            site.args.no_start.then_some("--no-start"),
        ),
        ("a replace that fails keeps its old disk, and the old file goes back", Life::revert, None),
        ("a replace gives it a new system disk, and keeps the other", Life::replace, None),
        (
            "move takes it to another node",
            Life::move_to_node,
            (site.nodes.len() == 1).then_some("there is one node"),
        ),
        (
            "move takes its disks to another storage and back",
            Life::move_disks,
            site.args.other_storage.is_none().then_some("no --other-storage"),
        ),
        ("HA takes its rule, and gives it up", Life::ha_rule, (!site.args.ha).then_some("no --ha")),
        (
            "qm can migrate it, and drover follows",
            Life::migrate,
            (site.nodes.len() == 1).then_some("there is one node"),
        ),
        ("release and adopt change nothing but its notes", Life::hand_over, None),
        ("scale makes a VM, which expires with its disks", Life::expire, None),
    ];
    for (claim, chapter, obstacle) in chapters.into_iter().take_while(|_| !interrupted()) {
        match obstacle {
            Some(why) => tally.skip(claim, why),
            None if tally.check(claim, chapter(&mut life)).is_none() => break,
            None => {}
        }
    }
}

impl Life<'_> {
    fn vmid(&self) -> u32 {
        self.site.vmids.single
    }

    fn config(&self) -> Result<Config> {
        self.site.proxmox.config(&self.node, self.vmid())
    }

    /// Gives the kinds of its actions.
    fn apply(&mut self, group: &Value, consent: &str) -> Result<Vec<String>> {
        let (site, vmid) = (self.site, self.vmid());
        let body = json!({"images": image::images(site)?, "groups": {"life": group}});
        let file = site.write_fleet(self.made, "life", &(vmid..=vmid), body)?;
        let args = ["apply", "--yes", &file.to_string_lossy(), "--allow", consent];
        let applied = site.drover.call(&args)?;
        self.node = applied["vms"][0]["node"].as_str().context("it lists no VM")?.to_owned();
        self.group = group.clone();
        let actions = applied["actions"].as_array().into_iter().flatten();
        Ok(actions.filter_map(|it| it["kind"].as_str().map(str::to_owned)).collect())
    }

    /// Its system disk and its kept one.
    fn volumes(&self) -> Result<[String; 2]> {
        let config = self.config()?;
        let kept = config.only_drive(|drive| has_part(drive, "serial=kept"))?;
        let volume = |key| anyhow::Ok(config.get(key)?.split(',').take(1).collect());
        Ok([volume("scsi0")?, volume(kept)?])
    }

    fn expect_settled(&mut self) -> Result<()> {
        let actions = self.apply(&self.group.clone(), "restart")?;
        ensure!(actions.is_empty(), "another apply did {actions:?}");
        ensure!(self.config()?.get("unused0").is_err(), "it has an unused disk");
        Ok(())
    }

    fn build(&mut self) -> Result<()> {
        self.apply(&self.group.clone(), "restart")?;
        self.config()?.expect_marker_and_no_lock()
    }

    fn has_snippet(&mut self) -> Result<()> {
        let config = self.config()?;
        let volume = config.get("cicustom")?.strip_prefix("vendor=").context("no vendor data")?;
        let path = self.site.proxmox.run(&self.node, &["pvesm", "path", volume])?;
        let text = self.site.proxmox.run(&self.node, &["cat", path.trim()])?;
        ensure!(text.contains("less"), "{volume} does not name the package");
        Ok(())
    }

    fn change(&mut self) -> Result<()> {
        let mut group = self.group.clone();
        (group["memory"], group["tags"]) = (json!("192M"), json!(["changed"]));
        // LVM has rounded the disk up past this already.
        group["data_disks"][0]["size"] = json!("1003M");
        self.apply(&group, "restart")?;
        let config = self.config()?;
        config.expect("memory", "192")?;
        config.expect_part("tags", "changed")?;
        let grown = |drive: &str| ["size=1003M", "size=1004M"].iter().any(|it| has_part(drive, it));
        config.only_drive(grown)?;
        self.site.proxmox.expect_status(&self.node, self.vmid(), self.site.power())?;
        self.expect_settled()
    }

    fn restart(&mut self) -> Result<()> {
        let (site, vmid) = (self.site, self.vmid().to_string());
        let process = || {
            let list = site.proxmox.run(&self.node, &["qm", "list"])?;
            let row =
                list.lines().map(str::split_whitespace).find(|it| it.clone().next() == Some(&vmid));
            row.and_then(Iterator::last).map(str::to_owned).context("`qm list` lacks it")
        };
        let before = process()?;
        site.drover.call(&["restart", "--yes", &self.fleet])?;
        site.proxmox.expect_status(&self.node, self.vmid(), "running")?;
        ensure!(process()? != before, "it is still process {before}");
        self.expect_settled()
    }

    fn revert(&mut self) -> Result<()> {
        let (before, mut group) = (self.volumes()?, self.group.clone());
        group["cloud_init"]["user"] = json!("second");
        // Proxmox refuses this once the disks have been exchanged.
        group["options"] = json!({"boot": "order=scsi0;scsi29"});
        let failure = self.apply(&group, "replace,restart").err().context("it succeeded")?;
        ensure!(failure.to_string().contains("scsi29"), "it failed otherwise: {failure}");
        self.config()?.expect("unused0", &before[0])?;
        let actions = self.apply(&self.group.clone(), "replace,restart")?;
        ensure!(actions == ["revert"], "the old file did {actions:?}");
        let after = self.volumes()?;
        ensure!(after == before, "{before:?} have become {after:?}");
        self.expect_settled()
    }

    fn replace(&mut self) -> Result<()> {
        let ([system, kept], mut group) = (self.volumes()?, self.group.clone());
        group["cloud_init"]["user"] = json!("third");
        self.apply(&group, "replace")?;
        self.config()?.expect("ciuser", "third")?;
        let after = self.volumes()?;
        ensure!(after[0] != system && after[1] == kept, "it has {after:?}, after {system}, {kept}");
        self.expect_settled()
    }

    /// Checks that the VM still runs if it did, and that its disks are on `storage` and nowhere else.
    fn move_to(&mut self, node: &str, storage: &str) -> Result<()> {
        let (site, vmid) = (self.site, self.vmid());
        site.drover.call(&["move", "--yes", &self.fleet, "--node", node, "--storage", storage])?;
        node.clone_into(&mut self.node);
        self.config()?.expect_marker_and_no_lock()?;
        site.proxmox.expect_status(node, vmid, site.power())?;
        let volumes = self.volumes()?;
        ensure!(
            volumes.iter().all(|it| it.starts_with(&format!("{storage}:"))),
            "it has {volumes:?}"
        );
        let others = Vec::from_iter(site.vmids.all.clone().filter(|it| *it != vmid));
        let held = site.occupants(&others)?;
        ensure!(
            held.len() == 4,
            "there should be a guest, two disks and a cloud-init drive: {held:?}"
        );
        self.expect_settled()
    }

    fn move_to_node(&mut self) -> Result<()> {
        let site = self.site;
        let target =
            site.nodes.iter().find(|it| **it != self.node).context("there is no other node")?;
        self.move_to(target, &site.args.storage)
    }

    fn move_disks(&mut self) -> Result<()> {
        let (args, node) = (&self.site.args, self.node.clone());
        args.other_storage.iter().chain([&args.storage]).try_for_each(|it| self.move_to(&node, it))
    }

    fn ha_rule(&mut self) -> Result<()> {
        let (site, plain) = (self.site, self.group.clone());
        let (mut group, resource) = (plain.clone(), format!("vm:{}", self.vmid()));
        group["ha"] = json!({"rules": true, "max_restart": 3});
        // VE 8 has groups instead, which the apply reads back.
        let has_rules = site
            .members
            .iter()
            .all(|it| !it.version.as_ref().is_some_and(|it| it.starts_with("8.")));
        for (group, is_wanted) in [(group, true), (plain, false)] {
            self.apply(&group, "restart")?;
            let resources = site.proxmox.run(&self.node, &["ha-manager", "config"])?;
            let own = resources.split("\n\n").find(|it| it.starts_with(&resource));
            ensure!(
                own.is_some_and(|it| it.contains("max_restart 3")) == is_wanted,
                "HA has {own:?}"
            );
            if has_rules {
                let rules = site.proxmox.run(
                    &self.node,
                    &["ha-manager", "rules", "config", "--output-format", "json"],
                )?;
                ensure!(rules.contains(&resource) == is_wanted, "HA's rules are {rules}");
            }
        }
        Ok(())
    }

    fn migrate(&mut self) -> Result<()> {
        let Self { site, fleet, node, .. } = &*self;
        let target = site.nodes.iter().find(|it| *it != node).context("there is no other node")?;
        site.drover.call(&["stop", "--yes", fleet])?;
        site.proxmox.run(node, &["qm", "migrate", &self.vmid().to_string(), target])?;
        let began = Instant::now();
        while site.drover.vms(fleet)?.iter().all(|vm| vm.node != *target) {
            ensure!(began.elapsed() < PATIENCE, "drover still has it on {node}");
            std::thread::sleep(Duration::from_millis(250));
        }
        let mut group = self.group.clone();
        group["memory"] = json!("256M");
        self.apply(&group, "restart")?;
        self.config()?.expect("memory", "256")
    }

    fn hand_over(&mut self) -> Result<()> {
        let (site, vmid, node) = (self.site, self.vmid(), self.node.clone());
        site.drover.call(&["stop", "--yes", &self.fleet])?;
        let name = self.config()?.get("name")?.to_owned();
        self.made.by_hand.push(ByHand { role: "released VM", node, vmid, name, config: None });
        site.drover.call(&["release", "--yes", &self.fleet])?;
        let released = self.config()?;
        ensure!(released.get("description").is_err(), "it still has notes");

        let fleet = self.made.adopter.insert(format!("{}-adopted", site.run)).clone();
        let file = site.folder.path().join("adopted.yaml");
        let chosen = ["--vmid", &vmid.to_string(), "--cluster", &site.cluster];
        let adopt = ["adopt", "--yes", "--fleet", &fleet, "--out", &file.to_string_lossy()];
        site.drover.call(&[&adopt[..], &chosen].concat())?;
        self.config()?.expect_marker_and_no_lock()?;
        site.drover.call(&["release", "--yes", &fleet])?;
        self.made.adopter = None;
        self.config()?.expect_same(&released)?;
        self.made.by_hand.last().map_or(Ok(()), |vm| teardown::remove(site, vm))?;
        self.made.by_hand.pop();
        Ok(())
    }

    fn expire(&mut self) -> Result<()> {
        let (site, vmid) = (self.site, self.vmid());
        let group = json!({
            "count": {"min": 0, "max": 1}, "expires": "2s", "image": site.run, "storage": site.args.storage,
            "cores": 1, "memory": "128M", "networks": ["dhcp"], "data_disks": [{"name": "work", "size": "4M"}],
        });
        let body = json!({"images": image::images(site)?, "groups": {"brief": group}});
        let file = site.write_fleet(self.made, "brief", &(vmid..=vmid), body)?;
        site.drover.call(&["apply", "--yes", &file.to_string_lossy(), "--allow", "delete"])?;
        let fleet = format!("{}-brief", site.run);
        let scaled = site.drover.call(&["scale", "--yes", &format!("{fleet}/brief"), "1"])?;
        ensure!(scaled["vms"][0]["vmid"] == vmid, "scale gave {}", scaled["vms"]);
        let began = Instant::now();
        while site.drover.has_fleet(&fleet)? {
            ensure!(began.elapsed() < PATIENCE, "it is still there");
            std::thread::sleep(Duration::from_millis(250));
        }
        let left =
            site.occupants(&Vec::from_iter(site.vmids.all.clone().filter(|it| *it != vmid)))?;
        ensure!(left.is_empty(), "there is {}", left.join(", "));
        Ok(())
    }
}
