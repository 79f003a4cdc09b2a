//! Which fingerprints an action of a plan names.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use drover_e2e::{Ran, binary};
use serde_json::Value;

use crate::oracle::{Maker, Oracle, Record};
use crate::scene::{NODES, Print, Scene, Volume, serial};

/// Release 0.2.0 has no `erases`, so its text stands in. It is told by the consent that it does not know.
pub static IN_PROSE: LazyLock<bool> = LazyLock::new(|| {
    let words = ["destroy", "f", "--allow", "delete-snapshots", "--config", "/dev/null/none"];
    Ran::of(std::process::Command::new(binary("drover")).args(words))
        .stderr
        .contains("invalid value")
});

pub fn text<'a>(item: &'a Value, key: &str) -> &'a str {
    item[key].as_str().unwrap_or_default()
}

pub fn vmid(item: &Value) -> Option<u32> {
    item["vmid"].as_u64()?.try_into().ok()
}

/// For an action, an entry of `image prune` or a finding of `doctor`.
pub fn named_by(item: &Value, oracle: &Oracle) -> BTreeSet<Print> {
    if *IN_PROSE {
        return named_in_prose(item, oracle);
    }
    let erases = item["erases"].as_array().unwrap_or_else(|| panic!("no `erases` in {item}"));
    erases.iter().filter_map(|it| resolve(text(it, "volume"), item, &oracle.scene)).collect()
}

pub fn named_for_expiry(action: &Value, oracle: &Oracle) -> BTreeSet<Print> {
    let erases = action["expires"]["erases"].as_array().into_iter().flatten();
    erases.filter_map(|it| resolve(text(it, "volume"), action, &oracle.scene)).collect()
}

/// Two nodes may each have a volume of one name. A VM's is on the node that has its config.
fn resolve(id: &str, item: &Value, scene: &Scene) -> Option<Print> {
    let home = vmid(item).and_then(|vmid| scene.configs.get(&vmid)).map(|it| it.node.as_str());
    let node = home.or(item["node"].as_str()).unwrap_or(NODES[0]);
    scene.named(node, id)?.print
}

/// Reads each phrase as generously as an operator could.
fn named_in_prose(item: &Value, oracle: &Oracle) -> BTreeSet<Print> {
    let scene = &oracle.scene;
    let owned = |test: &dyn Fn(&Volume, &Record) -> bool| {
        let volumes = scene.volumes.iter().filter(|volume| Some(volume.owner) == vmid(item));
        let known =
            volumes.filter_map(|volume| Some((volume, oracle.records.get(&volume.print?)?)));
        Vec::from_iter(known.filter(|(it, record)| test(it, record)).filter_map(|(it, _)| it.print))
    };
    let called = |names: &str| {
        owned(&|volume, record| {
            let name = scene.drive_of(volume).and_then(|(_, drive)| serial(drive));
            let name = name.or(record.serial.as_deref());
            name.is_some_and(|name| names.split([' ', ',']).any(|word| word == name))
        })
    };
    let listed = |words: &str| {
        Vec::from_iter(words.split([' ', ',']).filter_map(|id| resolve(id, item, scene)))
    };
    if item.get("fixed").is_some() {
        return listed(text(item, "message")).into_iter().collect();
    }
    let Some(why) = item["why"].as_str() else { return owned(&|_, _| true).into_iter().collect() };
    let mut prints = BTreeSet::new();
    for phrase in why.split("; ") {
        if let Some(rest) = phrase.strip_prefix("erases data disk ") {
            prints.extend(called(rest));
        } else if let Some(rest) = phrase.strip_prefix("erases ") {
            prints.extend(listed(rest));
        } else if let Some(rest) = phrase.strip_prefix("its system disks are erased") {
            prints.extend(owned(&|volume, record| {
                let key = scene.drive_of(volume).map(|(key, _)| key);
                (record.maker == Maker::Drover && record.serial.is_none())
                    || key.is_some() && key == scene.configs[&volume.owner].boot_key()
            }));
            prints.extend(called(rest.trim_start_matches(", and data disk ")));
        } else if phrase.starts_with("goes back to")
            || phrase.starts_with("goes on with the cancelled")
        {
            prints.extend(owned(&|_, record| record.maker == Maker::Drover));
        } else if phrase.contains("its disks are erased") || phrase.ends_with("of it is erased") {
            prints.extend(owned(&|_, _| true));
        }
    }
    // A retry says only what failed, so it carries on under the plan before it.
    let earlier = vmid(item).and_then(|vmid| oracle.valid_for(vmid));
    prints.extend(earlier.filter(|_| item["kind"] == "retry").iter().flat_map(|it| &it.prints));
    prints
}
