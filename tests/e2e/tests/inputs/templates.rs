//! A clone is its template, except for what the file sets.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;

use drover_e2e::{Bed, Guest, shared};

use crate::{HEAD, assert_errors, errors, named, one_node, template};

fn cloud_init_drives(guest: &Guest) -> Vec<&str> {
    let drives = guest.values().into_iter().filter(|(_, value)| value.contains("-cloudinit"));
    drives.map(|(key, _)| key).collect()
}

/// Its settings, less what Proxmox makes anew for every clone: names, ids, volumes and MACs.
fn inheritance(guest: &Guest) -> BTreeMap<&str, BTreeSet<&str>> {
    let own = ["name", "template", "smbios1", "vmgenid", "meta", "parent", "tags"];
    let mut values = guest.values();
    values.retain(|key, _| !own.contains(key) && !key.starts_with("unused"));
    let parts = values.into_iter().map(|(key, value)| {
        let parts = value.trim_end().split(',').map(|part| match part.split_once('=') {
            Some((model, mac)) if mac.matches(':').count() == 5 => model,
            None if part.contains("vm-") || part.contains("base-") => {
                part.split(':').next().unwrap()
            }
            _ => part,
        });
        // A size that the template's config does not state, or that the storage rounds.
        let sized = !value.contains("-cloudinit") && key != "efidisk0";
        (key, parts.filter(|part| sized || !part.starts_with("size=")).collect())
    });
    parts.collect()
}

#[test]
fn the_boot_disk_grows_on_any_bus_and_the_rest_stays() {
    let bed = one_node();
    let buses = ["ide0", "sata0", "virtio0", "scsi3"];
    let mut fleet = format!("{HEAD}networks:\n  side: {{bridge: vmbr1, vlan: 7}}\ngroups:\n");
    for (vmid, bus) in (900..).zip(buses) {
        let boot = match bus {
            "virtio0" => format!("boot: cdn\nbootdisk: {bus}"),
            _ => format!("boot: order=ide2;{bus};net0"),
        };
        let disk = format!("{bus}: local-lvm:base-{vmid}-disk-1,cache=writeback,size=2G");
        let nic = "net0: e1000=BC:24:11:00:00:01,bridge=vmbr0,firewall=1,tag=3";
        template(
            &bed,
            vmid,
            &[&boot, &disk, nic, "ide2: none,media=cdrom", "numa: 1", "tags: old"],
        );
        fleet += &format!("  {bus}: {{template: {vmid}, disk: 5G, networks: [side]}}\n");
    }
    let before = bed.guests();
    let vms = bed.apply(&fleet, &[]).ok().vms();
    for (vmid, bus) in (900..).zip(buses) {
        let clone = bed.guest(named(&vms, &format!("{bus}-1")).vmid);
        let mut expected = inheritance(&before[&vmid]);
        expected.insert(bus, ["local-lvm", "cache=writeback", "size=5G"].into());
        expected.insert("net0", ["e1000", "bridge=vmbr1", "firewall=1", "tag=7"].into());
        assert_eq!(inheritance(&clone), expected);
        assert_eq!(clone.get("tags"), Some("drover;old"));
        assert_eq!(bed.guest(vmid), before[&vmid]);
    }
}

#[test]
fn a_cloud_init_drive_is_added_once_where_the_guest_sees_it() {
    let bed = one_node();
    template(&bed, 900, &["ide0: local-lvm:vm-900-cloudinit,media=cdrom"]);
    template(&bed, 901, &["-scsihw"]);
    template(&bed, 902, &["machine: q35"]);
    template(&bed, 903, &[]);
    let fleet = format!(
        "{HEAD}defaults: {{cloud_init: {{user: ops}}}}\ngroups:
  has: {{template: 900}}
  old: {{template: 901}}
  q35: {{template: 902}}
  uefi: {{template: 903, bios: ovmf}}
  none: {{template: 903, cloud_init: null}}"
    );
    let vms = bed.apply(&fleet, &[]).ok().vms();
    bed.plan(&fleet, &["--check"]).ok();
    let guest = |group: &str| bed.guest(named(&vms, &format!("{group}-1")).vmid);
    for (group, drive) in [("has", "ide0"), ("old", "ide2"), ("q35", "scsi1"), ("uefi", "scsi1")] {
        assert_eq!(cloud_init_drives(&guest(group)), [drive], "{group}");
    }
    assert_eq!(cloud_init_drives(&guest("none")), [""; 0]);
    assert!(guest("uefi").get("efidisk0").unwrap().contains("efitype=4m"));
}

#[test]
fn an_image_gets_each_storage_s_own_format_and_hardware_that_boots_it() {
    let bed = one_node();
    bed.image("os.img", 4);
    let groups = ["local", "local-lvm", "local-zfs", "thick"]
        .map(|id| format!("  {id}: {{storage: {id}}}\n"));
    let fleet =
        format!("{HEAD}defaults: {{image: ./os.img, disk: 3G}}\ngroups:\n{}", groups.concat());
    let vms = bed.apply(&fleet, &[]).ok().vms();
    assert_eq!(vms.len(), 4);
    for vm in vms {
        let guest = bed.guest(vm.vmid);
        let (volume, suffix) =
            (guest.volume("scsi0"), if vm.group == "local" { ".qcow2" } else { "" });
        assert!(volume.starts_with(&format!("{}:", vm.group)), "{volume}");
        assert!(volume.ends_with(&format!("vm-{}-disk-0{suffix}", vm.vmid)), "{volume}");
        assert!(guest.get("scsi0").unwrap().contains("size=3G"));
        assert_eq!(
            (guest.get("cpu"), guest.get("serial0")),
            (Some("x86-64-v2-AES"), Some("socket"))
        );
    }
}

#[test]
fn a_template_that_cannot_serve_is_refused_with_the_reason() {
    let bed = one_node();
    template(&bed, 900, &["scsi1: /dev/disk/by-id/ata-X,size=8T"]);
    template(&bed, 901, &["lock: backup"]);
    template(&bed, 902, &["scsi0: local-lvm:vm-902-disk-0,size=1G"]);
    template(&bed, 903, &["name: twin"]);
    template(&bed, 904, &["name: twin"]);
    template(&bed, 905, &["-template"]);
    template(&bed, 906, &["cicustom: user=local:snippets/own.yaml"]);
    let fleet = format!(
        "{HEAD}groups:
  a: {{template: 900}}
  b: {{template: 901}}
  c: {{template: 902, clone: linked}}
  d: {{template: twin}}
  e: {{template: 905}}
  f: {{template: 906, cloud_init: {{user: ops}}}}"
    );
    let expected = [
        ("groups.a.template", "scsi1 is the node's own disk"),
        ("groups.b.template", "locked (backup)"),
        ("groups.c.clone", "cannot have linked clones, because of scsi0"),
        ("groups.d.template", "ambiguous"),
        ("groups.e.template", "is not a template"),
        ("groups.f.cloud_init", "would never see `user`"),
    ];
    assert_errors(bed.plan(&fleet, &[]), &expected);
    let vms = bed.apply(&format!("{HEAD}groups:\n  c: {{template: 902}}"), &[]).ok().vms();
    assert_eq!(vms[0].phase, "Ready");
}

/// Gives the node the storages and bridges that a config names.
fn furnish(bed: &Bed, config: &str) {
    let path = bed.on("pve1", "etc/pve/storage.cfg");
    let mut storages = fs::read_to_string(&path).unwrap();
    for (key, value) in config.lines().filter_map(|line| line.split_once(": ")) {
        let is_drive = ["ide", "sata", "scsi", "virtio", "efidisk", "tpmstate"]
            .contains(&key.trim_end_matches(char::is_numeric));
        if let Some((id, name)) = value.split(',').next().unwrap().split_once(':')
            && is_drive
            && !storages.contains(&format!(": {id}\n"))
        {
            storages += &match name {
                _ if name.contains('.') => {
                    format!("\ndir: {id}\n\tpath /mnt/{id}\n\tcontent images,iso\n")
                }
                _ if id == "main" => format!("\nrbd: {id}\n\tpool {id}\n\tcontent images\n"),
                _ => format!("\nlvmthin: {id}\n\tvgname {id}\n\tthinpool data\n\tcontent images\n"),
            };
        }
        for bridge in value.split(',').filter_map(|part| part.strip_prefix("bridge=")) {
            fs::create_dir_all(bed.on("pve1", format!("sys/class/net/{bridge}/bridge"))).unwrap();
        }
    }
    fs::write(path, storages).unwrap();
}

#[test]
#[ignore = "needs ../shared"]
fn shared_data_configs_are_cloned_whole_or_refused() {
    let folder = shared("vm-configs");
    let bed = Bed::up(&["--nodes", "0", "--cores", "128", "--node", "pve1:memory=4T,storage=400T"]);
    let mut groups = BTreeMap::new();
    let mut files: Vec<_> = fs::read_dir(folder).unwrap().map(|it| it.unwrap().path()).collect();
    files.retain(|path| path.extension().is_some_and(|suffix| suffix == "conf"));
    files.sort();
    for (vmid, path) in (5000..).zip(files) {
        let text = String::from_utf8_lossy(&fs::read(&path).unwrap()).into_owned();
        // The files share VMIDs, so each volume gets a name of its own.
        let lines = text.lines().enumerate().map(|(n, line)| {
            let Some((key, rest)) = line
                .split_once(": ")
                .filter(|(_, it)| it.contains("-disk-") || it.contains("-cloudinit"))
            else {
                return format!("{line}\n");
            };
            let (volume, options) = rest.split_at(rest.find(',').unwrap_or(rest.len()));
            let Some((storage, name)) = volume.split_once(':') else { return format!("{line}\n") };
            let stem = match name.rsplit('/').next().unwrap() {
                own if own.contains("cloudinit") => format!("vm-{vmid}-cloudinit"),
                own if own.starts_with("base-") => format!("base-{vmid}-disk-{n}"),
                _ => format!("vm-{vmid}-disk-{n}"),
            };
            match name.rsplit_once('.') {
                Some((_, format)) => format!("{key}: {storage}:{vmid}/{stem}.{format}{options}\n"),
                None => format!("{key}: {storage}:{stem}{options}\n"),
            }
        });
        let text: String = lines.filter(|line| !line.starts_with("template:")).collect();
        furnish(&bed, &text);
        bed.place("pve1", vmid, format!("template: 1\n{text}"));
        groups.insert(path.file_stem().unwrap().to_str().unwrap().to_owned(), vmid);
    }
    let fleet = |groups: &BTreeMap<String, u32>| {
        let lines = groups.iter().map(|(name, vmid)| format!("  {name}: {{template: {vmid}}}\n"));
        format!("{HEAD}defaults: {{start: false}}\ngroups:\n{}", lines.collect::<String>())
    };
    let mut unexplained = Vec::new();
    for (path, message) in errors(bed.plan(&fleet(&groups), &[])) {
        let reasons =
            ["it is locked", "passed through", "cannot copy as a disk", "QEMU is too old"];
        unexplained.extend((!reasons.iter().any(|it| message.contains(it))).then_some(message));
        groups.remove(path.split('.').nth(1).unwrap());
    }
    assert!(unexplained.is_empty(), "{unexplained:#?}");
    let before = bed.guests();
    let vms = bed.apply(&fleet(&groups), &[]).ok().vms();
    assert!(vms.len() == groups.len() && vms.len() > 20);
    let after = bed.guests();
    for vm in vms {
        let source = groups[&vm.group];
        let (mut clone, original) = (inheritance(&after[&vm.vmid]), inheritance(&before[&source]));
        for (key, parts) in &mut clone {
            let stated =
                original.get(key).is_some_and(|it| it.iter().any(|part| part.starts_with("size=")));
            parts.retain(|part| stated || !part.starts_with("size="));
        }
        assert_eq!(clone, original, "{}", vm.group);
        assert_eq!(after[&source], before[&source]);
    }
}
