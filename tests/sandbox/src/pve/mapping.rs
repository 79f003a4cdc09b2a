//! Resource mappings: `mapping/pci.cfg` and `mapping/usb.cfg`.

use super::cfs;
use super::props::Props;
use crate::files;
use crate::node::Node;

fn lines(node: &Node, kind: &str, name: &str) -> Vec<String> {
    let mappings = files::text(&cfs::path(node, &format!("mapping/{kind}.cfg")));
    let section = mappings.lines().skip_while(|line| line.trim_end() != name).skip(1);
    let own = section.take_while(|line| line.starts_with(char::is_whitespace));
    own.map(|line| line.trim().to_owned()).collect()
}

/// Whether the mapping names a device of this node.
pub fn is_on(node: &Node, kind: &str, name: &str) -> bool {
    let is_here = |map: &str| Props::parse(map, &[]).get("node") == Some(&node.spec.name);
    lines(node, kind, name).iter().filter_map(|line| line.strip_prefix("map ")).any(is_here)
}

pub fn migrates_live(node: &Node, kind: &str, name: &str) -> bool {
    lines(node, kind, name).iter().any(|line| line == "live-migration-capable 1")
}
