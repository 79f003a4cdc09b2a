//! The JSON Schema of a fleet file, for editors. It takes every form that the parser does.

use serde_json::{Value, json};

use super::limits;

pub fn schema() -> Value {
    let mut root = object([
        ("version", "The format's version", json!({ "enum": [1, "1"] })),
        ("fleet", "The fleet's name", text()),
        ("cluster", "Needed only when several clusters have joined", text()),
        ("vmids", "The range that VMs take their VMIDs from, as in 700-799", text()),
        ("base_vmids", "The range for base templates and replicas", text()),
        ("vars", "Values for {{vars.NAME}} in user data", map_of(secret())),
        (
            "images",
            "Disk images, by a name of your choice",
            map_of(any([text(), defined("image")])),
        ),
        ("networks", "Networks, by a name of your choice", map_of(defined("network"))),
        ("defaults", "Group keys that every group inherits", defined("group")),
        ("groups", "Groups of like VMs, by name", map_of(defined("group"))),
        ("$schema", "For editors; drover ignores it", text()),
    ]);
    root["$schema"] = "http://json-schema.org/draft-07/schema#".into();
    root["title"] = "drover fleet file".into();
    root["type"] = "object".into();
    root["required"] = json!(["version", "fleet", "groups"]);
    root["patternProperties"] = json!({ "^x-": { "description": "Ignored; a place for anchors" } });
    root["definitions"] = json!({
        "group": object(vm_keys().into_iter().chain(group_keys())),
        "override": object(vm_keys().into_iter().chain(override_keys())),
        "image": image(),
        "network": network(),
        "cloud_init": cloud_init(),
        "ready": ready(),
        "disk_options": object([
            ("discard", "Pass the guest's TRIM on to the storage", flag()),
            ("ssd", "Show the disk as solid-state", flag()),
            ("iothread", "Give the disk an I/O thread of its own", flag()),
            ("backup", "Include the disk in backups", flag()),
        ]),
        "data_disk": requiring(&["name", "size"], object([
            ("name", "The disk's serial, up to 20 characters", text()),
            ("size", "As in 100G; a bare number is GiB", size()),
            ("storage", "Where it lives; by default with the boot disk", text()),
            ("keep", "Erasing it needs --allow delete-data", flag()),
        ])),
        "pci": requiring(&["mapping"], object([
            ("mapping", "A Proxmox resource mapping", text()),
            ("mdev", "The type of mediated device", text()),
        ])),
        "rollout": object([
            ("canary", "VMs restarted or replaced first", number(0, limits::VMS)),
            ("max_unavailable", "VMs restarted or replaced at once", number(1, limits::VMS)),
        ]),
        "reference": object([
            ("env", "An environment variable where drover runs", text()),
            ("file", "A path, relative to the fleet file", text()),
        ]),
    });
    root
}

/// A key's name, description and shape.
type Key = (&'static str, &'static str, Value);

fn vm_keys() -> Vec<Key> {
    vec![
        ("name", "A pattern of {fleet}, {group}, {n}, {index} and {n:02}", text()),
        ("vmid", "The first VMID; the others count up from it", number(100, 999_999_999)),
        ("image", "A key of images, or a URL, volume or path", text()),
        ("template", "A template's name or VMID", text()),
        ("clone", "How disks are cloned", words(&["auto", "linked", "full"])),
        ("cores", "Cores per socket", number(1, 4096)),
        ("sockets", "CPU sockets", number(1, 64)),
        ("cpu", "The CPU type, such as host or x86-64-v2-AES", text()),
        ("memory", "As in 4G; a bare number is MiB", size()),
        ("bios", "The firmware", words(&["seabios", "ovmf"])),
        ("machine", "The machine type, such as q35", text()),
        ("disk", "The boot disk's size, as in 20G; a bare number is GiB", size()),
        ("storage", "Where disks live", text()),
        ("disk_options", "Options of the boot disk", defined("disk_options")),
        ("data_disks", "Further disks", list(defined("data_disk"))),
        ("networks", "Keys of networks, one NIC each", list(text())),
        ("pci", "Devices to pass through", list(defined("pci"))),
        ("nodes", "The nodes it may run on", list(text())),
        ("cloud_init", "First-boot settings", defined("cloud_init")),
        ("start", "Start it once it is made", flag()),
        ("onboot", "Start it when its node boots", flag()),
        ("tags", "Proxmox tags", list(text())),
        ("pool", "An existing Proxmox pool", text()),
        ("description", "The VM's notes", text()),
        ("ha", "Make it an HA resource; needs shared storage", flag()),
        (
            "ready",
            "When it counts as ready",
            any([words(&["started", "agent", "cloud-init"]), defined("ready")]),
        ),
        ("protect", "Refuse to restart, replace or destroy it", flag()),
        ("stop_timeout", "How long a shutdown may take, as in 3m", text()),
        ("options", "Other options of qm set", map_of(any([text(), json!({ "type": "null" })]))),
        (
            "replace_on",
            "Which changes replace existing VMs",
            list(words(&["image", "template", "cloud_init"])),
        ),
        ("rollout", "How many VMs restart at once", any([words(&["all"]), defined("rollout")])),
        ("adopted", "The VMs exist already, under their VMIDs", flag()),
    ]
}

fn group_keys() -> [Key; 6] {
    [
        ("count", "How many VMs", number(0, limits::VMS)),
        ("cluster", "The cluster, if not the fleet's", text()),
        ("spread", "Evenly, or strictly one per node", words(&["even", "node"])),
        ("apart_from", "Groups never to share a node with", list(text())),
        ("after", "Groups that must be ready before this one starts", list(text())),
        ("overrides", "What single VMs have differently, by VM name", map_of(defined("override"))),
    ]
}

fn override_keys() -> [Key; 3] {
    [
        ("node", "The node it runs on", text()),
        ("ip", "Its static addresses, without prefix length", list(text())),
        ("mac", "The MAC address of its first NIC", text()),
    ]
}

fn image() -> Value {
    object([
        ("url", "Downloaded once by the coordinator", text()),
        ("file", "A path relative to the fleet file; uploaded once", text()),
        ("volume", "A file already on a node, as in local:iso/x.img", text()),
        ("checksum", "sha256:HEX, sha512:HEX or the URL of a checksum list", text()),
    ])
}

fn network() -> Value {
    let keys = [
        ("bridge", "A bridge or VNet", text()),
        ("vlan", "The VLAN tag", number(1, 4094)),
        ("mtu", "The MTU; 1 takes the bridge's", number(1, 65_520)),
        ("firewall", "Use Proxmox's firewall", flag()),
        ("subnet", "As in 192.0.2.0/24; without one, DHCP", text()),
        ("gateway", "The router in subnet", text()),
        ("range", "Addresses to give out, as FIRST-LAST", text()),
        ("subnet6", "An IPv6 subnet beside the IPv4 one", text()),
        ("gateway6", "The router for subnet6", text()),
        ("range6", "Addresses of subnet6 to give out", text()),
        ("exclude", "Addresses, ranges and subnets never to give out", list(text())),
        ("dns", "Name servers", list(text())),
        ("search", "Search domains", list(text())),
    ];
    requiring(&["bridge"], object(keys))
}

fn cloud_init() -> Value {
    object([
        ("user", "The user to create", text()),
        ("password", "That user's password, or its hash", secret()),
        ("ssh_keys", "Public keys, or files of them", list(secret())),
        ("packages", "Installed at first boot", list(text())),
        ("upgrade", "Upgrade all packages at first boot", flag()),
        ("user_data", "A cloud-config or script, or a file with one", secret()),
        ("storage", "Where snippets go", text()),
        ("mode", "Add to Proxmox's user data, or replace it", words(&["merge", "raw"])),
        ("render", "Fill in {{variables}} in user_data", flag()),
    ])
}

fn ready() -> Value {
    object([
        ("started", "Ready once it runs", flag()),
        ("agent", "Ready once the guest agent answers", flag()),
        ("cloud-init", "Ready once cloud-init has finished", flag()),
        ("tcp", "Ready once this port accepts a connection", number(1, 65_535)),
        ("http", "Ready once this URL answers; {ip} is the guest's address", text()),
        ("timeout", "How long to wait, as in 10m", text()),
    ])
}

/// Any key may be `null`, which takes back what is inherited.
fn object(keys: impl IntoIterator<Item = Key>) -> Value {
    let property = |(name, description, shape): Key| {
        let mut shape = nullable(shape);
        shape["description"] = description.into();
        (name.to_owned(), shape)
    };
    let properties: serde_json::Map<_, _> = keys.into_iter().map(property).collect();
    json!({ "type": ["object", "null"], "properties": properties, "additionalProperties": false })
}

/// Avoids `anyOf` around a map, or an editor would mark all of it for one bad key inside.
fn nullable(mut shape: Value) -> Value {
    if shape.get("$ref").is_some() {
        return json!({ "allOf": [shape] });
    }
    match shape.get_mut("type") {
        Some(Value::Array(types)) => types.push("null".into()),
        Some(single) if single != "null" => *single = json!([single, "null"]),
        Some(_) => {}
        None => return any([shape, json!({ "type": "null" })]),
    }
    shape
}

fn requiring(keys: &[&str], mut object: Value) -> Value {
    object["required"] = json!(keys);
    object
}

fn defined(name: &str) -> Value {
    json!({ "$ref": format!("#/definitions/{name}") })
}

fn any<const N: usize>(shapes: [Value; N]) -> Value {
    json!({ "anyOf": shapes.as_slice() })
}

fn map_of(shape: Value) -> Value {
    json!({ "type": "object", "additionalProperties": shape })
}

fn list(item: Value) -> Value {
    any([json!({ "type": "array", "items": item }), item])
}

/// An editor takes `007` for a number and `no` for a boolean; drover keeps their text.
fn text() -> Value {
    json!({ "type": ["string", "number", "boolean"] })
}

fn secret() -> Value {
    any([text(), defined("reference")])
}

fn size() -> Value {
    json!({ "type": ["string", "number"], "pattern": "^[0-9]+(\\.[0-9]+)? *([KMGTPkmgtp][Ii]?)?[Bb]?$" })
}

fn number(least: u32, most: u32) -> Value {
    json!({ "type": ["integer", "string"], "minimum": least, "maximum": most, "pattern": "^[0-9]+$" })
}

fn any_case(words: &[&str]) -> Value {
    let letter = |c: char| match c {
        '-' => "[-_]".to_owned(),
        _ => format!("[{c}{}]", c.to_ascii_uppercase()),
    };
    let words: Vec<String> = words.iter().map(|word| word.chars().map(letter).collect()).collect();
    json!({ "type": "string", "pattern": format!("^({})$", words.join("|")) })
}

fn words(words: &[&str]) -> Value {
    any([json!({ "enum": words }), any_case(words)])
}

fn flag() -> Value {
    let spelt = any_case(&["true", "false", "yes", "no", "on", "off", "y", "n", "1", "0"]);
    any([
        json!({ "type": "boolean" }),
        json!({ "type": "integer", "minimum": 0, "maximum": 1 }),
        spelt,
    ])
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::super::keys;

    #[test]
    fn the_schema_has_the_keys_the_parser_has() {
        let schema = super::schema();
        let (group, single) =
            ([keys::VM, keys::GROUP_ONLY].concat(), [keys::VM, keys::OVERRIDE_ONLY].concat());
        let maps = [
            ("group", &group[..]),
            ("override", &single[..]),
            ("image", keys::IMAGE),
            ("network", keys::NETWORK),
            ("cloud_init", keys::CLOUD_INIT),
            ("ready", keys::READY),
            ("disk_options", keys::DISK_OPTIONS),
            ("data_disk", keys::DATA_DISK),
            ("pci", keys::PCI),
            ("rollout", keys::ROLLOUT),
            ("reference", keys::REFERENCE),
        ];
        assert_eq!(schema["definitions"].as_object().unwrap().len(), maps.len());
        let objects = maps.map(|(name, keys)| (&schema["definitions"][name], keys));
        for (object, keys) in objects.into_iter().chain([(&schema, keys::TOP)]) {
            let listed = object["properties"].as_object().unwrap().keys().map(String::as_str);
            assert_eq!(listed.collect::<BTreeSet<_>>(), keys.iter().copied().collect());
        }
    }

    #[test]
    fn the_manual_names_every_key() {
        let manual = include_str!("../../../docs/fleet-file.md");
        #[rustfmt::skip]
        let maps = [
            keys::TOP, keys::VM, keys::GROUP_ONLY, keys::OVERRIDE_ONLY, keys::IMAGE, keys::NETWORK,
            keys::CLOUD_INIT, keys::READY, keys::DISK_OPTIONS, keys::DATA_DISK, keys::PCI, keys::ROLLOUT,
        ];
        for key in maps.concat() {
            assert!(manual.contains(&format!("`{key}`")), "{key}");
        }
    }
}
