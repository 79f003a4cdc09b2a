//! One VM with the options of NICs, drives and SMBIOS, a firewall and replication.

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use crate::config::Config;
use crate::image;
use crate::site::Site;
use crate::tally::Tally;
use crate::teardown::Made;

pub fn run(site: &Site, tally: &mut Tally, made: &mut Made) {
    let mut group = json!({
        "image": site.run, "storage": site.args.storage, "clone": "full", "cores": 1, "memory": "128M",
        "start": false, "nodes": [site.home], "networks": ["tuned"],
        "disk_options": {"cache": "writeback", "mbps_wr": 200, "iops": 500, "iops_max": 900, "werror": "stop"},
        "data_disks": [{"name": "data", "size": "8M", "slot": "scsi7", "options": {"backup": false, "cache": null}}],
        "smbios": {"serial": "ds=nocloud,h=a"},
    });
    let mut apply = |group: &Value| apply(site, made, group);
    if tally
        .check("each option of a device reaches its config", apply(&group).and_then(has_options))
        .is_none()
    {
        return;
    }
    let read = |path: &str| site.proxmox.run(&site.home, &["cat", path]);
    let vmid = site.vmids.single;

    let claim = "Proxmox reads its firewall rule without an error";
    if read("/etc/pve/firewall/cluster.fw")
        .is_ok_and(|text| text.lines().any(|it| it.trim() == "enable: 1"))
    {
        group["firewall"] = json!({"rules": [{"allow": "in", "proto": "tcp", "port": "20-22", "from": "192.0.2.0/24"}]});
        tally.check(
            claim,
            apply(&group).and_then(|config| {
                config.expect_part("net0", "firewall=1")?;
                let path = format!("/nodes/{}/qemu/{vmid}/firewall/rules", site.home);
                let rules = site
                    .proxmox
                    .run(&site.home, &["pvesh", "get", &path, "--output-format", "json"])?;
                let rules: Value = serde_json::from_str(&rules)?;
                ensure!(
                    rules[0]["dport"] == "20:22" && rules[0]["errors"].is_null(),
                    "it has {rules}"
                );
                Ok(())
            }),
        );
    } else {
        tally.skip(claim, "the datacenter's firewall is off");
    }

    let claim = "its disks are replicated to another node";
    match site
        .nodes
        .iter()
        .find(|node| **node != site.home)
        .filter(|_| site.storage.r#type == "zfspool")
    {
        None => tally.skip(claim, "that takes ZFS on two nodes"),
        Some(target) => {
            group["replicate"] = json!({"to": [target], "schedule": "sun 3:00", "rate": "50M"});
            tally.check(
                claim,
                apply(&group).and_then(|_| {
                    site.proxmox
                        .run(&site.home, &["pvesr", "run", "--id", &format!("{vmid}-0")])?;
                    let held = site.proxmox.volumes(target, &site.args.storage)?;
                    ensure!(
                        held.iter().filter(|(owner, _)| *owner == vmid).count() == 2,
                        "{target} has {held:?}"
                    );
                    Ok(())
                }),
            );
        }
    }
}

/// Gives the VM's config, once another plan has found nothing to do.
fn apply(site: &Site, made: &mut Made, group: &Value) -> Result<Config> {
    let network = json!({"bridge": site.args.bridge, "queues": 2, "rate": "12.5M", "link_down": true, "subnet6": "auto"});
    let body = json!({"images": image::images(site)?, "networks": {"tuned": network}, "groups": {"devices": group}});
    let vmids = site.vmids.single..=site.vmids.single;
    let file = site.write_fleet(made, "devices", &vmids, body)?;
    site.apply(made, &file, 1, &vmids)?;
    site.drover
        .call(&["plan", "--check", &file.to_string_lossy()])
        .context("the next plan is not empty")?;
    site.proxmox.config(&site.home, site.vmids.single)
}

fn has_options(config: Config) -> Result<()> {
    let wanted = [
        ("net0", "queues=2 rate=12.5 link_down=1"),
        ("ipconfig0", "ip=dhcp ip6=auto"),
        ("scsi0", "cache=writeback mbps_wr=200 iops=500 iops_max=900 werror=stop"),
        ("scsi7", "serial=data backup=0 mbps_wr=200"),
        ("smbios1", "base64=1 serial=ZHM9bm9jbG91ZCxoPWE="),
    ];
    wanted.into_iter().try_for_each(|(key, parts)| {
        parts.split(' ').try_for_each(|part| config.expect_part(key, part))
    })
}
