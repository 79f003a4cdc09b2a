//! An image is baked from the user's own, and a second bake, which boots from it, tells what it finds.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use serde_json::json;

use crate::image;
use crate::site::Site;
use crate::tally::{Tally, interrupted};
use crate::teardown::{self, Made};

const NOTE: &str = "/var/tmp/drover-acceptance";
const IDENTITY: &str = "cat /etc/machine-id /etc/ssh/ssh_host_*_key.pub";

pub fn run(site: &Site, tally: &mut Tally, made: &mut Made) {
    if site.args.image.is_none() || site.args.no_start {
        return tally.skip("baking", "it starts a VM, from a Linux cloud image given as --image");
    }
    let vmids = site.vmids.single..=site.vmids.single;
    let applied =
        write(site, made, "baked").and_then(|file| Ok((site.apply(made, &file, 1, &vmids)?, file)));
    if let Some((_, file)) = tally.check("apply bakes an image and makes a VM from it", applied) {
        tally.check("the VM that baked is gone", no_baking_vm(site));
        tally.check("a second apply bakes nothing", image::changes_nothing(site, &file, &[]));
        teardown::fleets(site, tally, made);
        if !interrupted() {
            inspect(site, tally, made);
        }
    }
    teardown::fleets(site, tally, made);
    tally.check("image prune removes the bake", teardown::prune(site, &mut made.guests));
}

fn inspect(site: &Site, tally: &mut Tally, made: &mut Made) {
    let output = write(site, made, "failing").and_then(|file| {
        let error = site.drover.apply(&file).err().context("the apply succeeded")?;
        ensure!(error.to_string().contains("exited with 42"), "{error}");
        let vm = site.drover.vms(&format!("{}-bake", site.run))?.pop();
        Ok(vm.context("the fleet has no VM")?.output)
    });
    let Some(output) = tally.check("a command that fails ends its bake", output) else { return };
    let printed = |line: &str| {
        output.iter().any(|it| it == line).then_some(()).with_context(|| format!("{output:?}"))
    };
    tally.check("a clone of the bake has what its command wrote", printed("note found"));
    tally.check("that clone has its own machine id and host keys", printed("0 lines in common"));
    tally.check("it has no journal of the VM that baked", printed("no journal"));
    tally.check("the VM that failed to bake is gone", no_baking_vm(site));
}

/// A fleet of one stopped VM, from the image `baked` or `failing`.
fn write(site: &Site, made: &mut Made, image: &str) -> Result<PathBuf> {
    let (mut images, name) = (image::images(site)?, |suffix| format!("{}-{suffix}", site.run));
    images[name("baked")] =
        json!({"from": site.run, "bake": {"run": format!("{IDENTITY} > {NOTE}")}});
    let look = format!(
        "test -s {NOTE} && test -s /etc/machine-id && echo note found\n\
         test -e /var/log/journal/$(head -n 1 {NOTE}) || echo no journal\n\
         echo $({IDENTITY} | grep -cxFf {NOTE}) lines in common\nexit 42"
    );
    images[name("failing")] = json!({"from": name("baked"), "bake": {"run": look}});
    let body = json!({
        "images": images,
        "networks": {"documentation": image::documentation_network(site)},
        "groups": {"bake": {
            "image": name(image), "storage": site.args.storage, "nodes": [site.home],
            "start": false, "memory": "640M", "cores": 1, "networks": ["documentation"],
        }},
    });
    site.write_fleet(made, "bake", &(site.vmids.single..=site.vmids.single), body)
}

fn no_baking_vm(site: &Site) -> Result<()> {
    let guests = site.proxmox.run(&site.home, &["qm", "list"])?;
    let left = guests.lines().find(|line| line.contains(&format!("drover-bake-{}", site.run)));
    ensure!(left.is_none(), "`qm list` shows {}", left.unwrap_or_default().trim());
    Ok(())
}
