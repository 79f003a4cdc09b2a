//! A group so large that its VMs are cloned from a preset.

use anyhow::{Context, Result, ensure};
use serde_json::json;

use crate::drover::Applied;
use crate::image;
use crate::site::{CROWD, Site, VMIDS_FOR_ALL};
use crate::tally::Tally;
use crate::teardown::{self, Made};

pub fn run(site: &Site, tally: &mut Tally, made: &mut Made) {
    let Some(vmids) = &site.vmids.crowd else {
        return tally.skip("presets", &format!("they need a range of {VMIDS_FOR_ALL} VMIDs"));
    };
    if !site.storage.linked_clones {
        return tally.skip("presets", &format!("{} has no linked clones", site.args.storage));
    }
    let applied = image::images(site).and_then(|images| {
        let group = json!({
            "count": CROWD, "image": site.run, "storage": site.args.storage, "clone": "linked",
            "nodes": [site.home], "start": false, "memory": "64M", "cores": 1,
            "disk": image::disk_size(site), "networks": ["dhcp"],
            "cloud_init": {"user": "tester"},
        });
        let body = json!({"images": images, "groups": {"crowd": group}});
        let file = site.write_fleet(made, "crowd", vmids, body)?;
        site.apply(made, &file, CROWD as usize, vmids)
    });
    if applied.as_ref().is_err_and(|error| error.to_string().contains("no node can take")) {
        return tally.skip("presets", &format!("{} has no room for {CROWD} more VMs", site.home));
    }
    if let Some(applied) = tally.check(&format!("apply makes {CROWD} VMs that are alike"), applied)
    {
        tally.check("they come from a preset, and each has its own name", inspect(site, &applied));
    }
    teardown::fleets(site, tally, made);
    tally.check("image prune removes their preset", teardown::prune(site, &mut made.guests));
}

fn inspect(site: &Site, applied: &Applied) -> Result<()> {
    let mut images = site.drover.images()?.into_iter();
    let is_ours = |vmid: &u32| site.vmids.bases.contains(vmid);
    let preset =
        images.find_map(|it| it.vmid.filter(|vmid| it.source.contains("preset") && is_ours(vmid)));
    let preset = site.proxmox.config(&site.home, preset.context("there is no preset")?)?;
    let size = format!("size={}", image::disk_size(site));
    preset.expect("template", "1")?;
    preset.expect_part("scsi0", &size)?;
    for vm in applied.vms.first().into_iter().chain(applied.vms.last()) {
        let config = site.proxmox.config(&vm.node, vm.vmid)?;
        config.expect_marker_and_no_lock()?;
        config.expect("name", &vm.name)?;
        config.expect("ciuser", "tester")?;
        config.expect_part("scsi0", &size)?;
        ensure!(
            config.get("net0").ok() != preset.get("net0").ok(),
            "{} has the preset's MAC",
            vm.name
        );
    }
    Ok(())
}
