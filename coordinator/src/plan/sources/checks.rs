//! Checks a spec against its source and cluster, whichever node it is placed on.

use drover_proto::{NodeName, Size, pb};

use super::lookup::{ResolvedSource, Template};
use crate::fleet::{CloneMode, Group, Spanned, VmSpec};
use crate::plan::cluster::{Cluster, boot_disk};
use crate::plan::guest_spec::{check_delivery, configures_guest, has_guest_agent};
use crate::plan::guest_spec::{probes_unknown_address, snippet_part};
use crate::plan::model::{Problems, list, typo_or};

pub fn allows_node(spec: &VmSpec, node: &str) -> bool {
    spec.nodes.as_ref().is_none_or(|nodes| nodes.iter().any(|name| name.as_str() == node))
}

pub fn mac_without_nic(mac: &Spanned<String>) -> pb::Problem {
    let problem = mac.place.problem("`mac` is that of the first of `networks`, and there is none");
    problem.hint("set `networks` too")
}

/// Reports each name that is no node of the cluster. True if there is none.
pub fn check_node_names<'n>(
    cluster: &Cluster,
    names: impl IntoIterator<Item = &'n Spanned<NodeName>>,
    problems: &mut Problems,
) -> bool {
    let is_known =
        |name: &str| cluster.node(name).is_some() || cluster.unreachable.contains_key(name);
    let unknown: Vec<_> = names.into_iter().filter(|name| !is_known(name)).collect();
    for name in &unknown {
        let nodes = list(cluster.node_names());
        let message =
            format!("no node `{}` in cluster {}; it has {nodes}", name.value, cluster.name);
        let hint = typo_or(name, cluster.node_names(), "`drover nodes` lists them");
        problems.errors.add(name.place.problem(message).hint(hint));
    }
    unknown.is_empty()
}

pub fn check_spec(
    cluster: &Cluster,
    group: &Group,
    spec: &VmSpec,
    source: Option<&ResolvedSource>,
    problems: &mut Problems,
) {
    check_pool(cluster, spec, problems);
    match source {
        None => {}
        Some(ResolvedSource::Image(image)) => {
            if let Some(size) = image.size {
                check_disk_size(spec, &format!("image {}", image.name), size, problems);
            }
            check_delivery(group, spec, (None, &format!("image {}", image.name)), problems);
            check_probe(spec, None, problems);
        }
        Some(ResolvedSource::Templates(templates)) => {
            let used = |t: &&Template| !t.is_ambiguous || allows_node(spec, t.home.name());
            for template in templates.iter().filter(used) {
                check_clonable(spec, template, problems);
                check_boot_disk(spec, template, problems);
                check_cicustom(spec, template, problems);
                check_delivery(group, spec, (Some(template.guest), &template.label()), problems);
                check_inherited_address(group, spec, template, problems);
                check_probe(spec, Some(template.guest), problems);
            }
        }
    }
}

pub fn check_pool(cluster: &Cluster, spec: &VmSpec, problems: &mut Problems) {
    let (Some(pool), Some(node)) = (&spec.pool, cluster.nodes.first()) else { return };
    if !cluster.nodes.iter().any(|node| node.inventory.pools.contains(pool)) {
        let known = || node.inventory.pools.iter().map(String::as_str);
        let message =
            format!("no pool `{}` on cluster {}; it has {}", **pool, cluster.name, list(known()));
        let create = format!("create it with `pveum pool add {}`", pool.value);
        problems.errors.add(pool.place.problem(message).hint(typo_or(pool, known(), &create)));
    }
}

fn check_disk_size(spec: &VmSpec, source: &str, needed: Size, problems: &mut Problems) {
    if let Some(disk) = spec.disk.as_ref().filter(|disk| disk.value < needed) {
        let message = format!("{} is {}, but {source} needs {needed}", disk.place.path, disk.value);
        let enough = Size::from_gib(needed.0.div_ceil(Size::GIB.0)).exact();
        let hint = format!("disks cannot shrink; use {enough} or more");
        problems.errors.add(disk.place.problem(message).hint(hint));
    }
}

fn check_clonable(spec: &VmSpec, template: &Template, problems: &mut Problems) {
    let (guest, label) = (template.guest, template.label());
    let pb::Guest { vmid, node, .. } = guest;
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
        let hint = format!("see `qm config {vmid}` on {node}; drover never changes your template");
        return problems.errors.add(spec.source.place.problem(message).hint(hint));
    }
    if *spec.clone != CloneMode::Linked {
        return;
    }
    if let Some(disk) = template.unlinkable_disk() {
        let message =
            format!("{label} cannot have linked clones, because of {} ({})", disk.key, disk.volume);
        let hint = if template.home.storage(&disk.storage).is_some_and(|s| s.linked_clones) {
            format!(
                "use `clone: full`, or make it a base volume with `qm template {vmid} --disk {}`",
                disk.key
            )
        } else {
            format!("use `clone: full`; storage `{}` has no linked clones", disk.storage)
        };
        problems.errors.add(spec.clone.place.problem(message).hint(hint));
    } else if let Some(storage) = spec.storage.as_ref().filter(|_| template.is_moved_by(spec)) {
        let id = &storage.value;
        let message =
            format!("a linked clone stays on the storage of {label}, so it cannot go to `{id}`");
        let hint = "use `clone: full`, or leave `storage` out";
        problems.errors.add(storage.place.problem(message).hint(hint));
    }
}

fn check_boot_disk(spec: &VmSpec, template: &Template, problems: &mut Problems) {
    let label = template.label();
    if let Some(boot) = boot_disk(template.guest) {
        return check_disk_size(spec, &label, Size(boot.bytes), problems);
    }
    let sized = spec.disk.as_ref().map(|disk| &disk.place);
    for place in sized.into_iter().chain(spec.disk_options.as_ref().map(|options| &options.place)) {
        let problem =
            place.problem(format!("{label} has no boot disk for {} to apply to", place.path));
        problems.errors.add(problem.hint("leave it out; `data_disks` adds empty disks"));
    }
}

/// A template's `cicustom` part takes the place of what Proxmox would generate from the file.
fn check_cicustom(spec: &VmSpec, template: &Template, problems: &mut Problems) {
    let label = template.label();
    let custom = |part: &str| {
        Some(format!("`cicustom {part}={}` of {label}", template.guest.snippets.get(part)?))
    };
    if let Some(init) = &spec.cloud_init {
        let written = snippet_part(spec, Some(template.guest));
        if let Some(custom) = written.and_then(custom) {
            let message = format!("{} replaces the {custom} in its clones", init.place.path);
            let hint = "copy what you need of that snippet into `user_data`";
            problems.warnings.add(init.place.problem(message).hint(hint));
        }
        let set = [
            ("`user`", init.user.is_some()),
            ("`password`", init.password.is_some()),
            ("`ssh_keys`", !init.ssh_keys.is_empty()),
            ("`upgrade`", init.upgrade.is_some()),
        ];
        let ignored: Vec<_> = set.into_iter().filter_map(|(key, set)| set.then_some(key)).collect();
        if let Some(custom) =
            custom("user").filter(|_| written != Some("user") && !ignored.is_empty())
        {
            let keys = list(ignored);
            let message = format!("the guest would never see {keys}: the {custom} is used instead");
            let hint = "put them in that snippet, or change the template's `user=` to `vendor=`";
            problems.errors.add(init.place.problem(message).hint(hint));
        }
    }
    if let Some(custom) = custom("network")
        && let Some(network) = spec.networks.iter().flatten().find(|n| configures_guest(n))
    {
        let message = format!(
            "the guest would never see the settings of network {}: the {custom} is used instead",
            network.name
        );
        let hint = "remove `network=` from the template's `cicustom`, or use a network with no `subnet` and `dns`";
        problems.errors.add(network.place.problem(message).hint(hint));
    }
}

fn check_inherited_address(
    group: &Group,
    spec: &VmSpec,
    template: &Template,
    problems: &mut Problems,
) {
    let addresses = &template.guest.addresses;
    let inherits = spec.networks.is_none() && !spec.is_broken(&["networks"]);
    if inherits && !addresses.is_empty() && group.vms.len() > 1 {
        let (name, addresses, label) = (&*group.name, list(addresses), template.label());
        let message =
            format!("every VM of group {name} inherits the address {addresses} from {label}");
        let hint = "set `networks`, so that each gets its own";
        problems.warnings.add(spec.source.place.problem(message).hint(hint));
    }
}

fn check_probe(spec: &VmSpec, template: Option<&pb::Guest>, problems: &mut Problems) {
    let Some(ready) = &spec.ready else { return };
    if spec.start
        && !spec.is_broken(&["networks"])
        && probes_unknown_address(spec, template)
        && !has_guest_agent(spec, template)
    {
        let message = "with DHCP only the guest agent can tell which address to probe, and nothing says the guest has one";
        let hint = "add qemu-guest-agent to `cloud_init.packages`, or use a network with a `subnet` and `range`";
        problems.warnings.add(ready.place.problem(message).hint(hint));
    }
}
