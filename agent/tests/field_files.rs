//! Configs from real clusters, read when the reference material lies beside the repository.
#![cfg(test)]

use std::fs;
use std::path::Path;

use drover_agent::pve::config::Config;
use drover_agent::pve::{facts, storage};
use drover_proto::Vmid;

/// The name and text of each file with this suffix.
fn files(folder: &str, suffix: &str) -> Vec<(String, String)> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../shared").join(folder);
    let entries = fs::read_dir(&folder).unwrap();
    let names = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let read = |name: String| (name.clone(), fs::read_to_string(folder.join(name)).unwrap());
    names.filter(|name| name.ends_with(suffix)).map(read).collect()
}

#[test]
#[ignore = "needs ../shared"]
fn shared_data_configs_lose_no_line() {
    for (name, text) in files("vm-configs", ".conf") {
        let config = Config::parse(text.as_bytes());
        let current = text.lines().take_while(|line| !line.starts_with('['));
        let settings = current.filter(|line| !line.is_empty() && !line.starts_with('#'));
        let mut written: Vec<&str> = settings.map(str::trim_end).collect();
        let mut read =
            Vec::from_iter(config.values.iter().map(|(key, value)| format!("{key}: {value}")));
        written.sort_unstable();
        read.sort_unstable();
        assert_eq!(read, written, "{name}");
        let sections = text.lines().filter(|line| line.starts_with('[')).count();
        assert_eq!(config.sections.len(), sections, "{name}");

        let guest = facts::describe(Vmid::MIN, &config, &[]);
        let count = |test: &dyn Fn(&str) -> bool| written.iter().filter(|line| test(line)).count();
        assert_eq!(guest.macs.len(), count(&|line| line.starts_with("net")), "{name}");
        let has_disk = count(&|line| line.contains("-disk-")) > 0;
        assert_eq!(!guest.boot_disk.is_empty(), has_disk, "{name}");
        for disk in &guest.disks {
            assert_eq!(disk.bytes > 0, config.values[&disk.key].contains("size="), "{name}");
        }
    }
}

#[test]
#[ignore = "needs ../shared"]
fn shared_data_storages_are_read_with_their_content_and_nodes() {
    for (name, text) in files("vm-configs/storage", ".cfg") {
        let storages = storage::parse(&text);
        let sections: Vec<&str> = text.trim().split("\n\n").collect();
        assert_eq!(storages.len(), sections.len(), "{name}");
        for (storage, section) in storages.iter().zip(sections) {
            let words: Vec<&str> = section.split_whitespace().collect();
            let value = |key| words.windows(2).find(|pair| pair[0] == key).map(|pair| pair[1]);
            assert_eq!(words[..2], [&format!("{}:", storage.kind), &storage.id], "{name}");
            assert_eq!(Some(&*storage.content().join(",")), value("content"), "{name}");
            assert_eq!(storage.is_enabled_on("other"), value("nodes").is_none(), "{name}");
            let remote = ["nfs", "cifs", "rbd"].contains(&&*storage.kind);
            assert_eq!(storage.is_shared(), remote || value("shared") == Some("1"), "{name}");
        }
    }
}
