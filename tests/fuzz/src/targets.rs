//! What must hold for any input, beside not panicking.

use std::sync::LazyLock;

use drover::images::Checksum;
use drover_agent::pve::config::Config;
use drover_agent::pve::configure::{Extras, changes};
use drover_agent::pve::props::Props;
use drover_agent::pve::task::{LogReader, Upid};
use drover_agent::pve::{drive, facts, storage};
use drover_proto::{Size, Vmid, pb};

use crate::list_server::ListServer;

fn everything() -> pb::Settings {
    let nic = |mac: Option<&str>| pb::Nic {
        bridge: "vmbr1".into(),
        vlan: Some(7),
        mac: mac.map(Into::into),
        ipv4: Some("192.0.2.9/24".into()),
        ..Default::default()
    };
    let disk = pb::DataDisk {
        name: "data".into(),
        storage: "nas".into(),
        bytes: 1 << 30,
        keep: true,
        ..Default::default()
    };
    pb::Settings {
        memory_mib: Some(1024),
        cpu: Some("max".into()),
        bios: Some("ovmf".into()),
        machine: Some("q35".into()),
        disk_options: Some(pb::DiskOptions { ssd: Some(true), ..Default::default() }),
        data_disks: vec![disk],
        nics: Some(pb::Nics {
            list: vec![nic(Some("02:00:00:00:00:01")), nic(None)],
            implied: false,
        }),
        pci: vec![pb::PciDevice { mapping: "gpu".into(), ..Default::default() }],
        cloud_init: Some(pb::CloudInit { ssh_keys: vec!["a b".into()], ..Default::default() }),
        guest_agent: true,
        ..Default::default()
    }
}

pub fn config(bytes: &[u8]) {
    let (config, storages) = (Config::parse(bytes), storage::parse("lvmthin: thin\nnfs: nas\n"));
    let guest = facts::describe(Vmid::MIN, &config, &storages);
    assert!(guest.disks.iter().all(|disk| guest.volumes.contains(&disk.volume)));
    for volume in &guest.volumes {
        assert!(drive::same_volume(volume, volume));
    }
    for props in config.values.values().map(|value| Props::parse(value)) {
        assert_eq!(Props::parse(&props.to_string()), props);
    }
    _ = (config.pending(), config.uuid(), config.is_stub());

    let extras = Extras { storages: storages.clone(), ..Default::default() };
    let untouched = changes(&config, &pb::Settings::default(), &extras).expect("nothing is asked");
    assert!(untouched.keys().iter().all(|key| key == "tags"), "{:?}", untouched.keys());
    if let Ok(changes) = changes(&config, &everything(), &extras) {
        // No drive but the boot disk is ever written over.
        let keys = changes.keys();
        let drives = config.drives();
        let mut others = drives.iter().filter(|drive| drive.key != guest.boot_disk);
        assert!(others.all(|drive| !keys.contains(&drive.key)), "{keys:?}");
        _ = (changes.allocates_on(), changes.into_call(Vmid::MIN, &config));
    }
}

pub fn storage(bytes: &[u8]) {
    let storages = storage::parse(&String::from_utf8_lossy(bytes));
    assert!(storages.iter().any(|storage| storage.id == "local"));
    for storage in storages {
        assert!(storage.content().iter().all(|content| !content.is_empty()));
        assert!(!storage.is_file_based() || storage.has_linked_clones());
        _ = (storage.is_enabled_on("a"), storage.is_shared(), storage.is_thin());
        _ = (storage.folder("iso"), storage.folder("snippets"));
    }
}

pub fn task_log(bytes: &[u8]) {
    let (mut whole, mut pieces, mut done) = (LogReader::default(), LogReader::default(), 0);
    whole.feed(bytes);
    for piece in bytes.chunks(7) {
        pieces.feed(piece);
        let now = pieces.progress().unwrap_or_default().done_bytes;
        assert!(now >= done);
        done = now;
    }
    assert_eq!(whole, pieces);
    for line in String::from_utf8_lossy(bytes).lines() {
        assert!(line.parse::<Upid>().map_or(true, |task| task.to_string() == line));
    }
}

pub fn checksums(bytes: &[u8]) {
    static SERVER: LazyLock<ListServer> = LazyLock::new(|| ListServer::start().expect("a server"));
    if let Some(Checksum::Sha256(hex) | Checksum::Sha512(hex)) =
        SERVER.resolve(bytes, "/a/b/disk.img")
    {
        // In UTF-16, each digit is followed by a zero byte.
        let text = String::from_utf8_lossy(bytes).to_ascii_lowercase();
        assert!(text.contains(&hex) || text.contains(&hex.replace("", "\0")[1..]));
    }
}

pub fn size(bytes: &[u8]) {
    for bare in [Size::BYTE, Size::MIB, Size::GIB] {
        if let Ok(size) = Size::parse(&String::from_utf8_lossy(bytes), bare) {
            assert_eq!(Size::parse(&size.exact(), Size::BYTE), Ok(size));
            assert!(Size::from_mib(size.mib()) >= size);
            _ = size.to_string();
        }
    }
}
