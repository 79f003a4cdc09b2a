use super::*;

/// The arguments after the digest.
fn arguments(config: &str, settings: &pb::Settings) -> String {
    let config = Config::parse(format!("tags: drover\n{config}").as_bytes());
    let changes = changes(&config, settings, &Extras::default()).unwrap();
    changes.into_call(Vmid::MIN, &config).args[4..].join(" ")
}

fn with_nics(list: Vec<pb::Nic>) -> pb::Settings {
    pb::Settings { nics: Some(pb::Nics { list, implied: false }), ..Default::default() }
}

fn nic(bridge: &str) -> pb::Nic {
    pb::Nic { bridge: bridge.into(), ..Default::default() }
}

fn with_cloud_init() -> pb::Settings {
    pb::Settings { cloud_init: Some(pb::CloudInit::default()), ..Default::default() }
}

#[test]
fn what_is_not_named_or_already_so_is_left_alone() {
    let config = "bios: ovmf\ncores: 2\nmemory: current=4096\ncpu: cputype=host,flags=+aes\nide0: s:vm-100-disk-0,size=1T\n";
    let settings = pb::Settings {
        cores: Some(2),
        memory_mib: Some(4096),
        cpu: Some("host".into()),
        ..Default::default()
    };
    assert_eq!(arguments(config, &settings), "");
}

#[test]
fn a_new_cpu_keeps_its_flags_and_less_memory_lowers_the_balloon() {
    let settings =
        pb::Settings { memory_mib: Some(1024), cpu: Some("host".into()), ..Default::default() };
    let config = "cpu: kvm64,flags=+aes\nmemory: 8192\nballoon: 2048\n";
    assert_eq!(arguments(config, &settings), "--balloon 1024 --cpu host,flags=+aes --memory 1024");
}

#[test]
fn another_bridge_keeps_model_mac_and_options() {
    let config = "net1: e1000=BC:24:11:00:00:01,bridge=vmbr0,firewall=1,tag=9\nnet2: virtio=BC:24:11:00:00:02,bridge=vmbr0\n";
    let expected = "--net1 bridge=vmbr1,e1000=BC:24:11:00:00:01,firewall=1 --delete net2";
    assert_eq!(arguments(config, &with_nics(vec![nic("vmbr1")])), expected);
}

#[test]
fn added_nics_end_up_in_the_order_of_the_list() {
    let settings = with_nics(vec![nic("a"), nic("b")]);
    let expected = "--net0 e1000,bridge=a --net1 bridge=b,e1000=BC:24:11:00:00:01";
    assert_eq!(arguments("net1: e1000=BC:24:11:00:00:01,bridge=vmbr0\n", &settings), expected);
    assert_eq!(
        arguments(
            "net0: e1000=BC:24:11:00:00:02,bridge=a\nnet1: e1000=BC:24:11:00:00:01,bridge=b\n",
            &settings
        ),
        ""
    );
}

#[test]
fn a_cloud_init_drive_goes_where_the_guest_sees_it_and_never_twice() {
    for (config, expected) in [
        ("scsi0: s:vm-100-disk-0\nscsihw: virtio-scsi-single\nbios: ovmf", "--scsi1 s:cloudinit"),
        ("virtio0: s:vm-100-disk-0", "--ide2 s:cloudinit"),
        ("virtio0: s:vm-100-disk-0\nide2: none,media=cdrom", "--ide0 s:cloudinit"),
        (
            "ide0: s:vm-100-disk-0\nostype: win11\nscsihw: virtio-scsi-pci\nmachine: pc-q35-8.1",
            "--sata0 s:cloudinit",
        ),
        ("scsi0: s:vm-100-disk-0\nide0: s:100/vm-100-cloudinit.qcow2,media=cdrom", ""),
    ] {
        assert_eq!(arguments(config, &with_cloud_init()), expected, "{config}");
    }
}

#[test]
fn uefi_gets_its_disk_and_data_disks_are_made_once() {
    let disk = pb::DataDisk {
        name: "data".into(),
        bytes: 1537 << 20,
        storage: "t".into(),
        keep: false,
        ..Default::default()
    };
    let settings =
        pb::Settings { bios: Some("ovmf".into()), data_disks: vec![disk], ..Default::default() };
    let expected = "--bios ovmf --efidisk0 s:1,efitype=4m,pre-enrolled-keys=0 --virtio1 t:1.5009765625,serial=data";
    assert_eq!(arguments("virtio0: s:vm-100-disk-0", &settings), expected);
    let done = "bios: ovmf\nefidisk0: s:vm-100-disk-1\nvirtio0: s:vm-100-disk-0\nvirtio1: t:vm-100-disk-0,serial=data";
    assert_eq!(arguments(done, &settings), "");
}

#[test]
fn a_password_and_keys_stay_out_of_the_arguments() {
    let config = Config::parse(b"tags: drover\nide2: s:vm-100-cloudinit,media=cdrom\n");
    let init = pb::CloudInit { ssh_keys: vec!["ssh-ed25519 A+/b c".into()], ..Default::default() };
    let settings = pb::Settings { cloud_init: Some(init), ..Default::default() };
    let extras = Extras { password: Some("$6$s$h".into()), ..Default::default() };
    let call = changes(&config, &settings, &extras).unwrap().into_call(Vmid::MIN, &config);
    assert_eq!(call.args[4..], ["--cipassword"]);
    assert_eq!(
        (call.stdin.unwrap(), call.ssh_keys.unwrap()),
        ("$6$s$h\n$6$s$h\n".into(), "ssh-ed25519 A+/b c\n".into())
    );

    let done = b"tags: Drover\nide2: s:vm-100-cloudinit,media=cdrom\ncipassword: $6$s$h\nsshkeys: ssh-ed25519%20A%2B%2Fb%20c%0A\n";
    assert_eq!(changes(&Config::parse(done), &settings, &extras).unwrap().keys(), [""; 0]);
}

#[test]
fn a_new_model_keeps_the_mac_and_an_option_that_is_met_is_left_alone() {
    let config = "net0: virtio=BC:24:11:00:00:01,bridge=vmbr0,rate=1.50,trunks=5\n";
    let with = |options: &str| with_nics(vec![pb::Nic { options: options.into(), ..nic("vmbr0") }]);
    assert_eq!(arguments(config, &with("model=virtio,rate=1.5,queues=0")), "");
    assert_eq!(
        arguments(config, &with("model=e1000,trunks=")),
        "--net0 bridge=vmbr0,e1000=BC:24:11:00:00:01,rate=1.50"
    );
}

#[test]
fn a_firewall_turns_on_the_switch_of_inherited_nics() {
    let settings = pb::Settings { firewall: Some(Default::default()), ..Default::default() };
    assert_eq!(arguments("net4: virtio,firewall=0\n", &settings), "--net4 virtio,firewall=1");
}

#[test]
fn smbios_keeps_its_uuid_and_encodes_the_fields_that_were_plain() {
    let settings =
        pb::Settings { smbios: [("serial".into(), "a,b".into())].into(), ..Default::default() };
    assert_eq!(
        arguments("smbios1: uuid=1-2,sku=abc\n", &settings),
        "--smbios1 base64=1,serial=YSxi,sku=YWJj,uuid=1-2"
    );
    assert_eq!(arguments("smbios1: uuid=1-2,serial=YSxi,base64=1\n", &settings), "");
}
