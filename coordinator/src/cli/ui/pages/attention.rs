//! "Needs attention": all that an operator should act on, each cause once and by its own name.

use std::collections::BTreeSet;

use askama::Template;
use askama::filters::HtmlSafe;
use drover_client::Health;
use drover_proto::pb::{self, Phase};

use super::marks::Mark;
use super::nodes::{Node, NodeState};
use super::widgets::{Badge, Hint, Link, Prose, key, link};
use crate::cli::render::failures;
use crate::cli::render::text::{counted, grouped, printable};
use crate::cli::ui::mirror::State;

/// Of each kind of cause.
const MAX_CAUSES: usize = 10;
const MAX_VMS: usize = 3;
const MAX_NODES: usize = 8;

#[derive(Template)]
#[template(path = "attention.html")]
pub struct Attention {
    kinds: Vec<Kind>,
}

impl HtmlSafe for Attention {}

struct Kind {
    /// In the plural.
    what: &'static str,
    causes: Vec<Cause>,
    /// To those that are left out.
    more: Option<Link>,
}

struct Cause {
    id: String,
    badge: Badge,
    /// The VMs or nodes that it concerns.
    subjects: Vec<Link>,
    message: String,
    output: Vec<String>,
    hint: String,
}

impl Cause {
    fn new(id: String, badge: Badge, subjects: Vec<Link>, message: String) -> Self {
        Self { id, badge, subjects, message, output: Vec::new(), hint: String::new() }
    }

    fn hint(self, hint: impl Into<String>) -> Self {
        Self { hint: hint.into(), ..self }
    }
}

impl Kind {
    fn of(
        mut causes: impl ExactSizeIterator<Item = Cause>,
        what: &'static str,
        href: &str,
    ) -> Self {
        let shown = causes.by_ref().take(MAX_CAUSES).collect();
        let more =
            (causes.len() > 0).then(|| Link::new(href, format!("More {what}: {}", causes.len())));
        Self { what, causes: shown, more }
    }
}

impl Attention {
    pub fn new(state: &State, vms: &[&pb::VmStatus], nodes: &[Node]) -> Self {
        let halts = &state.watch.halts;
        let mut kinds = vec![
            Kind::of(lost_quorums(nodes), "clusters without quorum", "nodes"),
            Kind::of(
                Vec::from_iter(nodes.iter().filter_map(agent)).into_iter(),
                "nodes in trouble",
                "nodes",
            ),
            Kind::of(broken_storages(nodes), "storages in trouble", "nodes"),
            Kind::of(halts.iter().map(halt), "halted rollouts and bakes", "applies"),
            Kind::of(failed_vms(vms, nodes), "kinds of failure", "vms"),
            Kind::of(refusing_hooks(vms, halts), "hooks that failed", &Mark::Hook.link()),
            Kind::of(broken_rules(vms), "broken rules", &Mark::BrokenRule.link()),
            Kind::of(suspended_expiries(vms), "suspended expiries", &Mark::Expiry.link()),
        ];
        kinds.retain(|kind| !kind.causes.is_empty());
        Self { kinds }
    }
}

fn first_of(links: impl ExactSizeIterator<Item = Link>, max: usize, rest: &str) -> Vec<Link> {
    let more = links.len().saturating_sub(max);
    let more = (more > 0).then(|| Link::new(rest, format!("and {more} more")));
    links.take(max).chain(more).collect()
}

fn node_links(nodes: &[&Node]) -> Vec<Link> {
    first_of(nodes.iter().map(|node| node.link()), MAX_NODES, "nodes")
}

fn vm_links(vms: &[&pb::VmStatus], rest: &str) -> Vec<Link> {
    first_of(vms.iter().map(|vm| Link::to_vm(vm)), MAX_VMS, rest)
}

fn lost_quorums(nodes: &[Node]) -> impl ExactSizeIterator<Item = Cause> {
    let without = nodes.iter().filter(|node| node.state == NodeState::NoQuorum);
    grouped(without, |node| node.cluster).into_iter().map(|(cluster, nodes)| {
        let message =
            format!("Cluster {cluster} has no quorum there, so Proxmox takes no changes.");
        Cause::new(key("quorum", cluster), NodeState::NoQuorum.badge(), node_links(&nodes), message)
            .hint(format!("see `pvecm status` on {}", nodes[0].name))
    })
}

fn agent(node: &Node) -> Option<Cause> {
    let Node { cluster, name, .. } = node;
    let journal = || format!("see `journalctl -u drover-agent` on {name}");
    let (what, hint) = match node.state {
        NodeState::Disconnected => {
            ("is not connected".into(), format!("see `systemctl status drover-agent` on {name}"))
        }
        NodeState::Revoked => ("is revoked".into(), "`drover token` lets it join again".into()),
        // A lost node that holds nothing is known to be off, and harms nobody.
        NodeState::Lost if node.vms.here > node.vms.leaving => (
            "is gone with its node, which was declared lost".into(),
            format!("`drover node lost {cluster}/{name} --dry-run` shows what can be recovered"),
        ),
        NodeState::NotAnswering => ("is connected, but gives no inventory".into(), journal()),
        NodeState::AgentError => {
            (format!("takes no work: {}", node.inventory()?.trouble), journal())
        }
        _ => return None,
    };
    let mut message = format!("The agent on {name} {what}.");
    if !node.is_connected && node.vms.here > 0 {
        message += &format!(" The state of {} there is unknown.", counted(node.vms.here, "VM"));
    }
    Some(
        Cause::new(key("agent", (cluster, name)), node.state.badge(), vec![node.link()], message)
            .hint(hint),
    )
}

fn broken_storages(nodes: &[Node]) -> impl ExactSizeIterator<Item = Cause> {
    let broken = nodes.iter().flat_map(|node| node.broken_storages().map(move |it| (node, it)));
    grouped(broken, |(node, it)| (node.cluster, &it.id)).into_iter().map(|(id, alike)| {
        let (node, storage) = alike[0];
        let badge = Badge::styled(Phase::Failed, format!("storage {}", printable(&storage.id)));
        let nodes = Vec::from_iter(alike.iter().map(|(node, _)| *node));
        Cause::new(key("storage", id), badge, node_links(&nodes), storage.trouble.clone())
            .hint(format!("see `pvesm status` on {}", node.name))
    })
}

fn halt(halt: &pb::Failure) -> Cause {
    let badge = Badge::styled(Phase::Failed, format!("Halted ({})", halt.reason()));
    let cause = Cause::new(key("halt", &halt.message), badge, Vec::new(), halt.message.clone());
    Cause { output: halt.output.clone(), ..cause.hint(&halt.hint) }
}

fn failed_vms(vms: &[&pb::VmStatus], nodes: &[Node]) -> impl ExactSizeIterator<Item = Cause> {
    let away = nodes.iter().filter(|node| !node.is_connected && agent(node).is_some());
    let away = BTreeSet::from_iter(away.map(|node| (node.cluster, node.name)));
    let is_told = |vm: &pb::VmStatus| {
        vm.phase() == Phase::Unknown && away.contains(&(vm.cluster.as_str(), vm.node.as_str()))
    };
    let unhealthy =
        vms.iter().copied().filter(|vm| Health::of(vm) == Health::Unhealthy && !is_told(vm));
    grouped(unhealthy, |vm| failures::group_key(vm)).into_iter().map(|(id, alike)| {
        let first = alike[0];
        let badge = Badge::styled(first.phase(), failures::label(first));
        let subjects = vm_links(&alike, &link("vms", &[("phase", first.phase().name())]));
        let cause =
            Cause::new(key("failure", id), badge, subjects, failures::message(first).into());
        let output = first.failure.as_ref().map(|it| it.output.clone()).unwrap_or_default();
        Cause { output, ..cause.hint(failures::shared_hint(&alike).unwrap_or_default()) }
    })
}

/// One cause for the VMs of a fleet whose `warning` is alike.
fn warnings<'a>(
    vms: &[&'a pb::VmStatus],
    (mark, label): (Mark, &'static str),
    warning: impl Fn(&'a pb::VmStatus) -> Option<String>,
) -> impl ExactSizeIterator<Item = Cause> {
    let warned = vms.iter().filter_map(|vm| Some((*vm, warning(vm)?)));
    let pattern = |(vm, warning): &(&pb::VmStatus, String)| {
        (vm.fleet.clone(), failures::pattern(warning, &[&vm.name, &vm.node]))
    };
    grouped(warned, pattern).into_iter().map(move |(id, alike)| {
        let (vms, (first, warning)) = (Vec::from_iter(alike.iter().map(|(vm, _)| *vm)), &alike[0]);
        let (badge, subjects) =
            (Badge::styled(Phase::Unknown, label), vm_links(&vms, &mark.link()));
        Cause::new(
            key("warning", (label, id)),
            badge,
            subjects,
            format!("{}: {warning}", first.name),
        )
    })
}

fn refusing_hooks(
    vms: &[&pb::VmStatus],
    halts: &[pb::Failure],
) -> impl ExactSizeIterator<Item = Cause> {
    // A halt says the same, with a hint, but only until the fleet's next command.
    let is_told = |vm: &pb::VmStatus| {
        let logs = format!("`drover logs {}/{}`", vm.fleet, vm.name);
        halts.iter().any(|halt| halt.hint.contains(&logs))
    };
    warnings(vms, (Mark::Hook, "hook failed"), move |vm| {
        (!vm.hook_refusal.is_empty() && !is_told(vm)).then(|| vm.hook_refusal.clone())
    })
}

fn broken_rules(vms: &[&pb::VmStatus]) -> impl ExactSizeIterator<Item = Cause> {
    warnings(vms, (Mark::BrokenRule, "broken rule"), |vm| {
        // The coordinator adds one warning per broken rule, after all the others.
        let first = vm.warnings.len().checked_sub(vm.broken_rules.len())?;
        Some(vm.warnings.get(first..)?.join(". ")).filter(|all| !all.is_empty())
    })
}

fn suspended_expiries(vms: &[&pb::VmStatus]) -> impl ExactSizeIterator<Item = Cause> {
    let why =
        |vm: &pb::VmStatus| Some(vm.expiry.as_ref()?.suspended.clone()).filter(|it| !it.is_empty());
    warnings(vms, (Mark::Expiry, "expiry suspended"), why)
        .map(|cause| cause.hint("applying its file asks for consent again"))
}
