//! Placement, order, addresses and templates across nodes and clusters.
#![cfg(test)]

mod clusters;
mod moves;
mod order;
mod placing;
mod presets;
mod prune;
mod replicas;

use std::collections::BTreeMap;

use drover_e2e::{Bed, Vm};

const HEAD: &str = "version: 1\nfleet: lab\n";

/// The config of a Linux template with one disk on `storage`.
fn template_config(vmid: u32, storage: &str) -> String {
    let volume = match storage {
        "local" | "nfs" => format!("{vmid}/base-{vmid}-disk-0.qcow2"),
        _ => format!("base-{vmid}-disk-0"),
    };
    format!(
        "#Kept by the platform team\ncores: 1\nmemory: 1024\nname: t{vmid}\n\
         net0: virtio=BC:24:11:00:00:01,bridge=vmbr0\nostype: l26\n\
         scsi0: {storage}:{volume},size=1G\nscsihw: virtio-scsi-single\n\
         smbios1: uuid=00000000-0000-4000-8000-{vmid:012}\ntemplate: 1\n"
    )
}

/// Puts it on pve1.
fn template(bed: &Bed, vmid: u32, storage: &str) {
    bed.place("pve1", vmid, template_config(vmid, storage));
}

fn fleet(groups: &str) -> String {
    format!("{HEAD}defaults: {{template: 900}}\ngroups:\n  {groups}\n")
}

/// How many are on each node.
fn spread<'a>(vms: impl IntoIterator<Item = &'a Vm>) -> Vec<(&'a str, usize)> {
    let mut counts = BTreeMap::new();
    vms.into_iter().for_each(|vm| *counts.entry(vm.node.as_str()).or_default() += 1);
    counts.into_iter().collect()
}

#[track_caller]
fn named<'a>(vms: &'a [Vm], name: &str) -> &'a Vm {
    vms.iter().find(|vm| vm.name == name).unwrap_or_else(|| panic!("no {name} in {vms:#?}"))
}

/// A container's config, which counts once the cluster lists it.
fn container(bed: &Bed, node: &str, vmid: u32, config: &str) {
    std::fs::write(bed.on(node, format!("etc/pve/lxc/{vmid}.conf")), config).unwrap();
    drover_e2e::eventually("the container in .vmlist", || {
        let list = std::fs::read_to_string(bed.on(node, "etc/pve/.vmlist")).ok()?;
        list.contains(&format!("\"{vmid}\"")).then_some(())
    });
}
