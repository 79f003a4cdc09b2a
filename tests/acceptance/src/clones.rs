//! A fleet cloned from a template that drover did not make.

use anyhow::{Context, Result, ensure};
use serde_json::json;

use crate::config::Config;
use crate::drover::Vm;
use crate::image::changes_nothing;
use crate::site::Site;
use crate::tally::{Tally, interrupted};
use crate::teardown::{ByHand, Made};

/// Made with `qm`, and noted first, so that a half-made one is cleaned up too.
fn create(
    site: &Site,
    made: &mut Made,
    role: &'static str,
    vmid: u32,
    options: &[&str],
) -> Result<()> {
    let name = format!("{}-{role}", site.run);
    made.by_hand.push(ByHand {
        role,
        node: site.home.clone(),
        vmid,
        name: name.clone(),
        config: None,
    });
    let vmid = vmid.to_string();
    site.proxmox.run(&site.home, &[&["qm", "create", &vmid, "--name", &name], options].concat())?;
    Ok(())
}

/// From now on its config must not change.
fn remember(site: &Site, made: &mut Made, vmid: u32) -> Result<Config> {
    let config = site.proxmox.config(&site.home, vmid)?;
    for vm in made.by_hand.iter_mut().filter(|vm| vm.vmid == vmid) {
        vm.config = Some(config.clone());
    }
    Ok(config)
}

pub fn bystander(site: &Site, made: &mut Made) -> Result<()> {
    let disk = format!("{}:1", site.args.storage);
    create(site, made, "bystander", site.vmids.bystander, &["--memory", "128", "--scsi0", &disk])?;
    remember(site, made, site.vmids.bystander).map(drop)
}

/// It boots from sata0; scsi0 is there to be mistaken for the boot disk.
fn template(site: &Site, made: &mut Made) -> Result<Config> {
    let (vmid, storage) = (site.vmids.template, &site.args.storage);
    let options = [
        ["--memory", "384"],
        ["--cores", "1"],
        ["--balloon", "0"],
        ["--ostype", "l26"],
        ["--cpu", "qemu64"],
        ["--scsihw", "megasas"],
        ["--tablet", "0"],
        ["--localtime", "1"],
        ["--startup", "order=7"],
        ["--net0", &format!("e1000,bridge={},link_down=1", site.args.bridge)],
        ["--sata0", &format!("{storage}:1,discard=on,ssd=1")],
        ["--scsi0", &format!("{storage}:1,backup=0")],
        ["--boot", "order=sata0"],
    ];
    create(site, made, "template", vmid, options.as_flattened())?;
    site.proxmox.run(&site.home, &["qm", "template", &vmid.to_string()])?;
    let config = remember(site, made, vmid)?;
    config.expect("template", "1")?;
    Ok(config)
}

pub fn run(site: &Site, tally: &mut Tally, made: &mut Made) {
    if interrupted() {
        return;
    }
    let template = tally.check("a template is made with qm", template(site, made));
    let Some(template) = template.filter(|_| !interrupted()) else { return };
    let mut kinds = vec!["full"];
    if site.storage.linked_clones {
        kinds.push("linked");
    } else {
        tally.skip("linked clones", &format!("{} has none", site.args.storage));
    }
    let groups = kinds.iter().map(|&kind| {
        let group = json!({
            "count": 2, "template": site.vmids.template, "clone": kind, "memory": "448M", "disk": "3G",
        });
        (kind.to_owned(), group)
    });
    let body = json!({"groups": serde_json::Map::from_iter(groups)});
    let (count, vmids) = (kinds.len() * 2, &site.vmids.clones);
    let applied = site
        .write_fleet(made, "clones", vmids, body)
        .and_then(|file| Ok((site.apply(made, &file, count, vmids)?, file)));
    let claim = format!("apply makes {count} clones, {}", kinds.join(" and "));
    let Some((applied, file)) = tally.check(&claim, applied) else { return };
    let mut configs = Vec::new();
    for vm in applied.vms.iter().take_while(|_| !interrupted()) {
        let config = site.proxmox.config(&vm.node, vm.vmid);
        if let Some(config) = tally.check(&format!("{} exists", site.label(vm)), config) {
            inspect(site, tally, &template, vm, &config);
            configs.push((vm, config));
        }
    }
    if site.nodes.len() > 1 {
        let afar = applied.vms.iter().find(|vm| vm.node != site.home);
        tally.check("clones reach a node that the template is not on", afar.context("none did"));
    }
    if !interrupted() {
        let result = changes_nothing(site, &file, &configs);
        tally.check("a second apply of the clones changes nothing", result);
    }
}

fn inspect(site: &Site, tally: &mut Tally, template: &Config, vm: &Vm, config: &Config) {
    let mut check = |claim: &str, test: &dyn Fn() -> Result<()>| {
        tally.check(&format!("{} {claim}", site.label(vm)), test());
    };
    check("has drover's marker and no lock", &|| config.expect_marker_and_no_lock());
    check("has its name and memory, and inherits the rest", &|| {
        config.expect("name", &vm.name)?;
        config.expect("memory", "448")?;
        config.inherited(&["memory"]).expect_same(&template.inherited(&["memory"]))
    });
    check("has its boot disk grown, and no other", &|| {
        config.expect_part("sata0", "size=3G")?;
        config.expect_part("scsi0", "size=1G")
    });
    // On other storages a linked clone's name does not spell out its base.
    if ["dir", "nfs", "cifs", "glusterfs", "zfspool", "zfs", "rbd"].contains(&&*site.storage.r#type)
    {
        check(&format!("is a {} clone", vm.group), &|| {
            let disk = config.get("sata0")?;
            ensure!(disk.contains("base-") == (vm.group == "linked"), "`sata0` is `{disk}`");
            Ok(())
        });
    }
    check(&format!("is {}", site.power()), &|| {
        site.proxmox.expect_status(&vm.node, vm.vmid, site.power())
    });
}
