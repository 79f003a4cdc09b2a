//! Checks of a spec against its source and cluster, whichever node it lands on.

use drover_proto::{NodeName, Size, pb};

use super::problems::Problems;
use super::source::{Origin, Template};
use super::view::Cluster;
use super::words::{list, typo_or};
use super::{recipe, site};
use crate::fleet::{At, CloneMode, Group, Place, VmSpec};

pub fn no_quorum(who: &str) -> pb::Problem {
    Place::default()
        .problem(format!("{who} has no quorum, so Proxmox would refuse every change"))
        .because(pb::Reason::NoQuorum)
        .hint("see `pvecm status`, and apply again once enough nodes are back")
}

pub fn mac_without_nic(mac: &At<String>) -> pb::Problem {
    let problem = mac.place.problem("`mac` is that of the first of `networks`, and there is none");
    problem.hint("set `networks` too")
}

/// Whether all are nodes of the cluster.
pub fn node_names<'n>(
    cluster: &Cluster,
    names: impl Iterator<Item = &'n At<NodeName>>,
    problems: &mut Problems,
) -> bool {
    let mut known = true;
    for name in
        names.filter(|n| cluster.node(n).is_none() && !cluster.unreachable.contains_key(n.as_str()))
    {
        let message = format!(
            "no node `{}` in cluster {}; it has {}",
            name.value,
            cluster.name,
            list(cluster.node_names())
        );
        let hint = typo_or(name, cluster.node_names(), "`drover nodes` lists them");
        problems.errors.add(name.place.problem(message).hint(hint));
        known = false;
    }
    known
}

pub fn spec(
    cluster: &Cluster,
    group: &Group,
    spec: &VmSpec,
    origin: Option<&Origin>,
    problems: &mut Problems,
) {
    pool(cluster, spec, problems);
    match origin {
        None => {}
        Some(Origin::Image(image)) => {
            if let Some(size) = image.size {
                shrink(spec, &format!("image {}", image.name), size, problems);
            }
            probe(spec, None, problems);
        }
        Some(Origin::Templates(templates)) => {
            let used = |t: &&Template| !t.has_namesakes || site::allows(spec, t.home.name());
            for template in templates.iter().filter(used) {
                cloning(spec, template, problems);
                disks(spec, template, problems);
                custom_cloud_init(spec, template, problems);
                drive_format(spec, template, problems);
                inherited_address(group, spec, template, problems);
                probe(spec, Some(template.guest), problems);
            }
        }
    }
}

pub fn pool(cluster: &Cluster, spec: &VmSpec, problems: &mut Problems) {
    let (Some(pool), Some(node)) = (&spec.pool, cluster.nodes.first()) else { return };
    if !cluster.nodes.iter().any(|node| node.inventory.pools.contains(pool)) {
        let known = || node.inventory.pools.iter().map(String::as_str);
        let message = format!(
            "no pool `{}` on cluster {}; it has {}",
            pool.value,
            cluster.name,
            list(known())
        );
        let create = format!("create it with `pveum pool add {}`", pool.value);
        problems.errors.add(pool.place.problem(message).hint(typo_or(pool, known(), &create)));
    }
}

fn shrink(spec: &VmSpec, source: &str, needed: Size, problems: &mut Problems) {
    if let Some(disk) = spec.disk.as_ref().filter(|disk| disk.value < needed) {
        let message = format!("{} is {}, but {source} needs {needed}", disk.place.path, disk.value);
        let enough = Size::from_gib(needed.0.div_ceil(Size::GIB.0)).exact();
        problems.errors.add(
            disk.place.problem(message).hint(format!("disks cannot shrink; use {enough} or more")),
        );
    }
}

fn cloning(spec: &VmSpec, template: &Template, problems: &mut Problems) {
    let (guest, label) = (template.guest, template.label());
    let mut obstacles = guest.clone_obstacles.clone();
    if obstacles.is_empty() && !guest.lock.is_empty() {
        obstacles.push(format!("it is locked ({})", guest.lock));
    }
    for disk in &guest.disks {
        match template.home.storage(&disk.storage).map(|storage| storage.trouble.as_str()) {
            _ if !guest.clone_obstacles.is_empty() => {}
            Some("") => {}
            Some(trouble) => {
                obstacles.push(format!("storage `{}` cannot be used: {trouble}", disk.storage))
            }
            None => obstacles.push(format!("{} has no storage `{}`", guest.node, disk.storage)),
        }
    }
    obstacles.dedup();
    if !obstacles.is_empty() {
        let message = format!("{label} cannot be cloned: {}", obstacles.join("; "));
        let hint = format!(
            "see `qm config {}` on {}; drover never changes your template",
            guest.vmid, guest.node
        );
        problems.errors.add(spec.source.place.problem(message).hint(hint));
        return;
    }
    if *spec.clone != CloneMode::Linked {
        return;
    }
    if let Some(disk) = template.unlinkable_disk() {
        let message =
            format!("{label} cannot have linked clones, because of {} ({})", disk.key, disk.volume);
        let hint = if template.home.storage(&disk.storage).is_some_and(|s| s.linked_clones) {
            format!(
                "use `clone: full`, or make it a base volume with `qm template {} --disk {}`",
                guest.vmid, disk.key
            )
        } else {
            format!("use `clone: full`; storage `{}` has no linked clones", disk.storage)
        };
        problems.errors.add(spec.clone.place.problem(message).hint(hint));
    } else if let Some(storage) = spec.storage.as_ref().filter(|_| template.is_moved_by(spec)) {
        let message = format!(
            "a linked clone stays on the storage of {label}, so it cannot go to `{}`",
            storage.value
        );
        problems
            .errors
            .add(storage.place.problem(message).hint("use `clone: full`, or leave `storage` out"));
    }
}

fn disks(spec: &VmSpec, template: &Template, problems: &mut Problems) {
    let label = template.label();
    if let Some(boot) = template.boot_disk() {
        return shrink(spec, &label, Size(boot.bytes), problems);
    }
    let sized = spec.disk.as_ref().map(|disk| &disk.place);
    for place in sized.into_iter().chain(spec.disk_options.as_ref().map(|options| &options.place)) {
        let problem =
            place.problem(format!("{label} has no boot disk for {} to apply to", place.path));
        problems.errors.add(problem.hint("leave it out; `data_disks` adds empty disks"));
    }
}

/// A template's `cicustom` part takes the place of what Proxmox would generate from the file.
fn custom_cloud_init(spec: &VmSpec, template: &Template, problems: &mut Problems) {
    let label = template.label();
    let custom = |part: &str| {
        Some(format!("`cicustom {part}={}` of {label}", template.guest.snippets.get(part)?))
    };
    if let Some(init) = &spec.cloud_init {
        let written = if init.raw { "user" } else { "vendor" };
        if let Some(custom) = custom(written).filter(|_| init.needs_snippet()) {
            let problem = init
                .place
                .problem(format!("{} replaces the {custom} in its clones", init.place.path));
            problems
                .warnings
                .add(problem.hint("copy what you need of that snippet into `user_data`"));
        }
        let set = [
            ("`user`", init.user.is_some()),
            ("`password`", init.password.is_some()),
            ("`ssh_keys`", !init.ssh_keys.is_empty()),
            ("`upgrade`", init.upgrade.is_some()),
        ];
        let swallowed: Vec<_> =
            set.into_iter().filter_map(|(key, set)| set.then_some(key)).collect();
        if let Some(custom) = custom("user").filter(|_| !init.raw && !swallowed.is_empty()) {
            let message = format!(
                "the guest would never see {}: the {custom} is used instead",
                list(swallowed)
            );
            let hint = "put them in that snippet, or change the template's `user=` to `vendor=`";
            problems.errors.add(init.place.problem(message).hint(hint));
        }
    }
    if let Some(custom) = custom("network")
        && let Some(network) = spec.networks.iter().flatten().find(|n| recipe::configures_guest(n))
    {
        let message = format!(
            "the guest would never see the settings of network {}: the {custom} is used instead",
            network.name
        );
        let hint = "remove `network=` from the template's `cicustom`, or use a network with no `subnet` and `dns`";
        problems.errors.add(network.place.problem(message).hint(hint));
    }
}

/// Only the NoCloud format carries vendor data, and Windows guests get another by default.
fn drive_format(spec: &VmSpec, template: &Template, problems: &mut Problems) {
    let Some(init) = spec.cloud_init.as_ref().filter(|init| init.needs_snippet() && !init.raw)
    else {
        return;
    };
    let (what, hint) = match template.guest.citype.as_str() {
        // The parser has judged the file's own choice.
        _ if spec.options.contains_key("citype") => return,
        "" if template.guest.windows => (
            "is a Windows template".to_owned(),
            "set `mode: raw`, and write `user_data` for Cloudbase-Init",
        ),
        "" | "nocloud" => return,
        other => (
            format!("has `citype: {other}`"),
            "set `options: {citype: nocloud}`, or `mode: raw` in `cloud_init`",
        ),
    };
    let message = format!(
        "`packages` and merged `user_data` would miss the guest: {} {what}",
        template.label()
    );
    problems.errors.add(init.place.problem(message).hint(hint));
}

fn inherited_address(group: &Group, spec: &VmSpec, template: &Template, problems: &mut Problems) {
    let addresses = &template.guest.addresses;
    if spec.networks.is_none()
        && !spec.is_broken(&["networks"])
        && !addresses.is_empty()
        && group.vms.len() > 1
    {
        let message = format!(
            "every VM of group {} inherits the address {} from {}",
            group.name.value,
            list(addresses),
            template.label()
        );
        problems.warnings.add(
            spec.source.place.problem(message).hint("set `networks`, so that each gets its own"),
        );
    }
}

fn probe(spec: &VmSpec, template: Option<&pb::Guest>, problems: &mut Problems) {
    let Some(ready) = &spec.ready else { return };
    if spec.start
        && !spec.is_broken(&["networks"])
        && recipe::probes_unknown_address(spec, template)
        && !recipe::has_guest_agent(spec, template)
    {
        let message = "with DHCP only the guest agent can tell which address to probe, and nothing says the guest has one";
        let hint = "add qemu-guest-agent to `cloud_init.packages`, or use a network with a `subnet` and `range`";
        problems.warnings.add(ready.place.problem(message).hint(hint));
    }
}
