//! Checks a fleet's firewalls against the datacenter's, and against its own readiness probes.

use std::net::IpAddr;

use drover_proto::pb;

use super::cluster::Cluster;
use super::model::{Problems, list, typo_or};
use super::placement::allowed_nodes;
use crate::fleet::firewall::{Firewall, Peer, Rule};
use crate::fleet::{Group, Probe, Spanned, VmSpec};

pub fn check_firewalls<'a>(cluster: &'a Cluster<'a>, group: &Group, problems: &mut Problems) {
    // A node without quorum may have an old copy of the file.
    let informed = cluster.nodes.iter().filter(|node| node.inventory.quorate);
    let Some(datacenter) =
        informed.filter_map(|it| it.inventory.host.as_ref()?.firewall.as_ref()).next()
    else {
        return;
    };
    for spec in group.specs() {
        let Some(firewall) = &spec.firewall else { continue };
        if !datacenter.enabled {
            let message = format!(
                "Proxmox would ignore {}, as the firewall of cluster {} is off",
                firewall.place.path, cluster.name
            );
            let hint = "turn it on under Datacenter > Firewall > Options. drover never does: it also filters the nodes themselves, \
                        so first allow your own way in, and the coordinator's port if that runs on a node";
            problems.errors.add(firewall.place.problem(message).hint(hint));
        }
        check_names(firewall, datacenter, problems);
        check_probe(cluster, spec, firewall, problems);
    }
}

fn check_names(firewall: &Firewall, datacenter: &pb::ClusterFirewall, problems: &mut Problems) {
    let groups = firewall
        .groups
        .iter()
        .map(|it| ("security group", &it.value, &it.place, &datacenter.groups));
    let peers = firewall.peers().filter_map(|peer| match &peer.value {
        Peer::IpSet(name) => Some(("IP set", name, &peer.place, &datacenter.ip_sets)),
        Peer::Alias(name) => Some(("alias", name, &peer.place, &datacenter.aliases)),
        Peer::Addresses(..) | Peer::Group(_) => None,
    });
    for (kind, name, place, known) in
        groups.chain(peers).filter(|(_, name, _, known)| !known.contains(name))
    {
        let hint =
            typo_or(name, known.iter().map(String::as_str), "add it under Datacenter > Firewall");
        let message = format!("the datacenter has no {kind} `{name}`; it has {}", list(known));
        problems.errors.add(place.problem(message).hint(hint));
    }
}

/// A probe comes from the VM's node. Only what the file itself says is judged.
fn check_probe<'a>(
    cluster: &'a Cluster<'a>,
    spec: &VmSpec,
    firewall: &Firewall,
    problems: &mut Problems,
) {
    let is_open =
        spec.networks.iter().flatten().next().is_some_and(|it| it.firewall == Some(false));
    let Some(Spanned { value: probe, place }) =
        spec.ready.as_ref().filter(|_| spec.start && !is_open)
    else {
        return;
    };
    let port = match probe {
        Probe::Tcp(port) => Some(*port),
        Probe::Http(url) if url.expose().contains("{ip}") => {
            let url = reqwest::Url::parse(&url.expose().replace("{ip}", "192.0.2.1"));
            url.ok().and_then(|url| url.port_or_known_default())
        }
        _ => None,
    };
    let Some(port) = port.filter(|_| firewall.groups.is_empty()) else { return };
    let nodes = allowed_nodes(cluster, spec).into_iter().filter(|node| {
        let addresses = node.inventory.host.iter().flat_map(|host| &host.addresses);
        !may_pass(firewall, port, &Vec::from_iter(addresses.filter_map(|it| it.parse().ok())))
    });
    let blocked = Vec::from_iter(nodes.map(|node| node.name()));
    if !blocked.is_empty() {
        let message = format!(
            "the firewall blocks the probe of port {port} from {}, so the VM would never be ready",
            list(blocked)
        );
        let hint = format!(
            "add `{{allow: in, proto: tcp, port: {port}, from: THE NODES' SUBNET}}`, or use `ready: agent`"
        );
        problems.warnings.add(place.problem(message).hint(hint));
    }
}

/// `sources` are the addresses that the probe may come from; none if they are not known.
fn may_pass(firewall: &Firewall, port: u16, sources: &[IpAddr]) -> bool {
    let concerns = |rule: &&Spanned<Rule>| {
        rule.incoming
            && rule.proto.as_deref().is_none_or(|proto| proto == "tcp" || proto == "6")
            && (rule.ports.is_empty() || rule.ports.iter().any(|ports| ports.contains(&port)))
    };
    for rule in firewall.rules.iter().filter(concerns) {
        let (may_match, must_match) = match rule.from.as_deref() {
            None => (true, true),
            Some(Peer::Group(_)) => (false, false),
            Some(Peer::Addresses(..)) if sources.is_empty() => (true, false),
            Some(Peer::Addresses(range, _)) => (
                sources.iter().any(|it| range.contains(it)),
                sources.iter().all(|it| range.contains(it)),
            ),
            Some(Peer::IpSet(_) | Peer::Alias(_)) => (true, false),
        };
        let is_narrower =
            rule.to.is_some() || rule.network.is_some() || !rule.source_ports.is_empty();
        match rule.action {
            "ACCEPT" if may_match => return true,
            _ if must_match && !is_narrower => return false,
            _ => {}
        }
    }
    firewall.options.get("policy_in").is_some_and(|policy| policy == "ACCEPT")
}
