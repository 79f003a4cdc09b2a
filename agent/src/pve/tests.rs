//! What the node's files prove to be absent, and what they leave unknown.

use std::fs;

use drover_proto::Vmid;
use tempfile::TempDir;

use super::Node;
use super::volume_users::VolumeUsers;

/// Node `a`, on which pmxcfs runs and has no other file.
pub fn node() -> (TempDir, Node) {
    let root = tempfile::tempdir().unwrap();
    let node = Node::named(root.path(), "a".parse().unwrap()).unwrap();
    write(&node, ".members", r#"{"nodename": "a"}"#);
    (root, node)
}

fn write(node: &Node, name: &str, text: &str) {
    let path = node.path("/etc/pve").join(name);
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, text).unwrap();
}

#[test]
fn nothing_in_etc_pve_is_absent_while_pmxcfs_is_stopped() {
    let (_root, node) = node();
    let read_all = || {
        [
            node.config(Vmid::MIN).map(drop),
            node.container_config("a", Vmid::MIN).map(drop),
            node.storages().map(drop),
            node.pools().map(drop),
            node.is_ha_resource(Vmid::MIN).map(drop),
            node.ha_keeps_running(Vmid::MIN).map(drop),
            node.free_range().map(drop),
            node.pci_mappings().map(drop),
        ]
    };
    read_all().into_iter().for_each(Result::unwrap);
    fs::remove_file(node.path("/etc/pve/.members")).unwrap();
    for read in read_all() {
        assert!(read.unwrap_err().to_string().ends_with("is pve-cluster running?"));
    }
}

#[test]
fn a_volume_s_user_is_found_while_the_list_has_it_on_the_node_it_has_left() {
    let (_root, node) = node();
    let listed = r#"{"node": "b", "type": "qemu", "version": 1}"#;
    write(&node, ".vmlist", &format!(r#"{{"ids": {{"200": {listed}, "201": {listed}}}}}"#));
    let (volume, users) = ("local:100/vm-100-disk-0.raw".to_owned(), VolumeUsers::default());
    let user = || users.of(&node, Vmid::MIN, std::slice::from_ref(&volume)).unwrap();
    assert_eq!(user(), None);
    write(&node, "nodes/a/qemu-server/201.conf", &format!("scsi1: {volume}\n"));
    assert_eq!(user().map(|(_, vmid)| vmid.get()), Some(201));
}

#[test]
fn an_open_vswitch_bridge_may_have_any_name_and_its_ports_are_no_bridges() {
    let (_root, node) = node();
    for folder in ["lan", "mgmt", "eno1", "br0/bridge", "fwbr100i0/bridge"] {
        fs::create_dir_all(node.path("/sys/class/net").join(folder)).unwrap();
    }
    let interfaces = "iface mgmt inet static\n\tovs_type OVSIntPort\n\tovs_bridge lan\n\n\
                      iface lan inet manual\n\tovs_type OVSBridge\n\n\
                      iface down inet manual\n\tovs_type OVSBridge\n";
    fs::create_dir_all(node.path("/etc/network")).unwrap();
    fs::write(node.path("/etc/network/interfaces"), interfaces).unwrap();
    assert_eq!(node.bridges(), ["br0", "lan"]);
}
