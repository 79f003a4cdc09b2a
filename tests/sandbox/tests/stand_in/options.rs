//! The values that `qm set` takes, what a running VM makes of them, and the files beside a config.

use std::fs;

use crate::bed::Bed;

#[test]
fn an_invalid_vmid_lists_every_bad_value_and_changes_nothing() {
    let bed = Bed::up("--nodes 1 --pve 9");
    let ran = bed.run(
        "qm set 0 --cores 2 --ostype bogus --startup x --cpu custom-x --numa0 memory=1 --hostpci0 zz \
         --net0 virtio,bridge=a/b --scsi0 local:1,vendor=abcdefghi,mbps_max=3 --smbios1 serial=a-b",
    );
    assert_eq!(
        ran.stderr,
        "400 Parameter verification failed.\n\
         cpu: invalid format - Custom cputype 'x' not found\n\n\
         hostpci0: invalid format - format error\nhostpci0.host: value does not match the regex pattern\n\n\
         net0: invalid format - format error\nnet0.bridge: invalid format - invalid bridge ID 'a/b'\n\n\n\
         numa0: invalid format - format error\nnuma0.cpus: property is missing and it is not optional\n\n\
         ostype: value 'bogus' does not have a value in the enumeration \
         'other, wxp, w2k, w2k3, w2k8, wvista, win7, win8, win10, win11, l24, l26, solaris'\n\
         scsi0: invalid format - format error\nscsi0.vendor: value does not match the regex pattern\n\n\
         smbios1: invalid format - format error\nsmbios1.serial: value does not match the regex pattern\n\n\
         startup: invalid format - unable to parse startup options\n\n\
         vmid: invalid format - value does not look like a valid VM ID\n\n\
         qm set <vmid> [OPTIONS]\n"
    );
    bed.run("qm set 0 --foo 1 --bar 2 --ostype x")
        .fails_with("Unknown option: foo\nUnknown option: bar\n400 unable to parse option\n");

    let models = "cpu-model: x\n\treported-model host\n";
    fs::write(bed.path("pve1/etc/pve/virtual-guest/cpu-models.conf"), models).unwrap();
    let newer = "--allow-ksm 0 --hostpci0 mapping=gpu,driver=keep";
    bed.run(&format!("qm set 0 --cpu custom-x {newer}")).fails_with(
        "failed.\nvmid: invalid format - value does not look like a valid VM ID\n\nqm set",
    );
    let old = Bed::up("--nodes 1");
    old.run(&format!("qm set 0 {newer}")).fails_with("Unknown option: allow-ksm");
    old.run("qm set 0 --hostpci0 01:00,driver=keep").fails_with("hostpci0.driver: property is not");
}

#[test]
fn the_fields_of_an_option_have_to_fit_together() {
    let bed = Bed::up("--nodes 1");
    bed.ok("qm create 100 --scsi0 local-lvm:1,iops_rd_max=9,iops_rd_length=2,bps_wr=5000000");
    bed.assert_config(&["iops_rd_max=9,iops_rd_max_length=2,mbps_wr=0.000,size=1G\n"], &[]);
    bed.run("qm set 100 --scsi1 local-lvm:1,mbps_max=3").fails_with("mbps_max requires mbps");
    bed.run("qm set 100 --scsi1 local-lvm:1,iops=3,iops_wr=1")
        .fails_with("scsi1: unable to parse drive options");
    bed.run("qm set 100 --machine pc,viommu=intel").fails_with("set the machine type to q35");
    bed.run("qm create 101 --vga none,clipboard=vnc").fails_with("not compatible with VNC");
    assert_eq!(bed.volumes("pve1", "local-lvm").len(), 1);
}

#[test]
fn a_running_vm_takes_limits_and_links_at_once_and_the_rest_later() {
    let bed = Bed::up("--nodes 1");
    let (disk, nic) = ("--scsi0 local-lvm:vm-100-disk-0", "--net0 virtio=BC:24:11:00:00:01");
    bed.ok(&format!("qm create 100 --scsi0 local-lvm:1 {nic},bridge=vmbr0 --agent 1 --hotplug 0"));
    bed.ok("qm start 100");
    for (change, is_live) in [
        (format!("{disk},mbps_rd=5,werror=stop,replicate=0"), true),
        (format!("{disk},vendor=acme"), false),
        (format!("{nic},bridge=vmbr1,rate=1.5,link_down=1,firewall=1"), true),
        (format!("{nic},bridge=vmbr1,queues=4"), false),
        (nic.to_owned(), false),
        ("--agent 1,fstrim_cloned_disks=1".to_owned(), true),
        ("--agent 1,type=isa".to_owned(), false),
        ("--smbios1 serial=YQ==,base64=1".to_owned(), false),
    ] {
        bed.ok(&format!("qm set 100 {change}"));
        assert_eq!(!bed.config(100).contains("[PENDING]"), is_live, "{change}");
        bed.ok(&format!("qm set 100 --revert {}", change[2..].split(' ').next().unwrap()));
    }
}

#[test]
fn a_clone_gets_the_firewall_file_and_smbios_fields_and_a_destroy_takes_the_file() {
    let bed = Bed::up("--nodes 2");
    let (rules, file) = ("[OPTIONS]\nenable: 1\n", "pve2/etc/pve/firewall/100.fw");
    let uuid = "00000000-0000-0000-0000-000000000001";
    bed.ok(&format!("qm create 9000 --smbios1 uuid={uuid},serial=YQ==,base64=1"));
    fs::write(bed.path("pve1/etc/pve/firewall/9000.fw"), rules).unwrap();
    bed.ok("qm clone 9000 100");
    bed.assert_config(&["smbios1: base64=1,serial=YQ==,uuid="], &[uuid]);
    assert_eq!(bed.read(file), rules);
    bed.ok("qm destroy 100");
    assert!(!bed.path(file).exists());
}

#[test]
fn a_guest_with_slaac_alone_has_no_ipv4_address() {
    let bed = Bed::up("--nodes 1");
    bed.template("local-lvm", "--agent 1");
    bed.ok("qm clone 9000 100");
    bed.ok("qm set 100 --net0 virtio=BC:24:11:00:00:01,bridge=vmbr0 --ipconfig0 ip6=auto");
    bed.ok("qm start 100");
    let interfaces = bed.ok("qm guest cmd 100 network-get-interfaces");
    assert!(interfaces.contains("fd00::be24:11ff:fe00:1") && !interfaces.contains("100.64."));
}

#[test]
fn ha_resources_keep_their_settings() {
    let bed = Bed::up("--nodes 1 --pve 9");
    bed.ok("qm create 100");
    bed.ok("ha-manager add vm:100 --state ignored --max_restart 3 --failback 0 --comment 'a: b'");
    bed.ok("ha-manager set vm:100 --max_relocate 2 --delete max_restart");
    assert_eq!(
        bed.read("pve1/etc/pve/ha/resources.cfg"),
        "vm: 100\n\tcomment a: b\n\tfailback 0\n\tmax_relocate 2\n\tstate ignored\n\n"
    );
}
