//! Holds what a plan refuses against Proxmox: `qm set` takes the same keys, and `qm showcmd` goes
//! through the start path without starting anything.

use anyhow::{Result, ensure};
use serde_json::json;

use crate::image;
use crate::site::Site;
use crate::tally::{Tally, interrupted};
use crate::teardown::{self, ByHand, Made};

/// `KEY:VALUE` as `qm set` takes them. `mtu` is that of the NIC.
const CONFIGS: [&str; 30] = [
    "tablet:0",
    "ostype:bogus",
    "ostype:win11",
    "scsihw:nvme",
    "balloon:4096",
    "balloon:64",
    "hotplug:memory memory:1024",
    "hotplug:memory numa:1 memory:1024",
    "hotplug:memory numa:1 memory:512",
    "hotplug:memory numa:1 memory:1300",
    "hotplug:memory numa:1 memory:1024 numa0:cpus=0,memory=1024",
    "hugepages:2",
    "numa:1 numa0:cpus=0,memory=128",
    "numa:1 numa0:cpus=0,memory=64",
    "numa:1 numa0:cpus=0,memory=128,hostnodes=0",
    "machine:q35,viommu=intel",
    "machine:pc,viommu=intel",
    "machine:pc-q35-7.2",
    "machine:pc-q35-99.0",
    "cpu:custom-none-such",
    "cpu:kvm32",
    "cpu:kvm32 bios:ovmf",
    "mtu:65520",
    "mtu:1",
    "vga:serial1",
    "usb0:mapping=none-such",
    "usb5:spice",
    "usb5:spice ostype:wxp",
    "virtio3:none,media=cdrom",
    "boot:order=sata4",
];

/// The keys that a fleet file has outside `options`.
const OF_THE_GROUP: [&str; 5] = ["memory", "machine", "cpu", "bios", "vga"];

pub fn run(site: &Site, tally: &mut Tally, made: &mut Made) {
    if !site.args.starts {
        return tally.skip("a plan refuses what Proxmox would not start", "no --starts");
    }
    for config in CONFIGS.into_iter().take_while(|_| !interrupted()) {
        let keys = Vec::from_iter(config.split(' ').filter_map(|it| it.split_once(':')));
        let verdicts =
            by_drover(site, made, &keys).and_then(|it| Ok((it, by_proxmox(site, made, &keys)?)));
        let verdict = match &verdicts {
            Ok((_, Some(_))) => "refuses",
            _ => "passes",
        };
        tally.check(
            &format!("like Proxmox, a plan {verdict} {config}"),
            verdicts.and_then(|(drover, proxmox)| {
                ensure!(
                    drover.is_some() == proxmox.is_some(),
                    "drover says {drover:?}, and Proxmox {proxmox:?}"
                );
                Ok(())
            }),
        );
    }
}

/// The refusal, if there is one.
fn by_drover(site: &Site, made: &mut Made, keys: &[(&str, &str)]) -> Result<Option<String>> {
    let mut network = json!({"bridge": site.args.bridge});
    let mut group = json!({
        "image": site.run, "storage": site.args.storage, "cores": 1, "memory": "128M", "cpu": "qemu64",
        "nodes": [site.home], "networks": ["lan"], "options": {"kvm": false},
    });
    for (key, value) in keys {
        let place = match *key {
            "mtu" => &mut network,
            _ if OF_THE_GROUP.contains(key) => &mut group,
            _ => &mut group["options"],
        };
        place[key] = json!(value);
    }
    let body = json!({"images": image::images(site)?, "networks": {"lan": network}, "groups": {"starts": group}});
    let file = site.write_fleet(made, "starts", &(site.vmids.single..=site.vmids.single), body)?;
    Ok(site.drover.call(&["plan", &file.to_string_lossy()]).err().map(|it| it.to_string()))
}

/// The same, for a VM without disks that is otherwise as drover would make it.
fn by_proxmox(site: &Site, made: &mut Made, keys: &[(&str, &str)]) -> Result<Option<String>> {
    let (node, vmid, name) = (site.home.clone(), site.vmids.single, format!("{}-starts", site.run));
    let qm = |line: String| site.proxmox.run(&node, &Vec::from_iter(line.split(' ')));
    let nic = format!("--net0 virtio,bridge={}", site.args.bridge);
    let option = |(key, value): &(&str, &str)| match *key {
        "mtu" => format!(" {nic},mtu={value}"),
        _ => format!(" --{key} {value}"),
    };
    made.by_hand.push(ByHand {
        role: "VM that is never started",
        node: node.clone(),
        vmid,
        name: name.clone(),
        config: None,
    });
    qm(format!(
        "qm create {vmid} --name {name} --memory 128 --cpu qemu64 --kvm 0 --ostype l26 {nic}"
    ))?;
    let set = qm(format!("qm set {vmid}{}", String::from_iter(keys.iter().map(option))));
    let refusal = set.and_then(|_| qm(format!("qm showcmd {vmid}"))).err().map(|it| it.to_string());
    made.by_hand.last().map_or(Ok(()), |vm| teardown::remove(site, vm))?;
    made.by_hand.pop();
    Ok(refusal)
}
