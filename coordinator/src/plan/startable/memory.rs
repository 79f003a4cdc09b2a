//! The checks of vCPUs, memory and NUMA.

use drover_proto::tuning::value_in;

use super::{Finding, NextConfig};

/// With hot-plugged memory, so much is there from the start.
const STATIC_MIB: u64 = 1024;
/// Proxmox plugs in so many modules of one size before it doubles that.
const MODULES_PER_SIZE: u64 = 32;

pub fn check<'a>(config: &NextConfig<'a, '_>) -> Vec<Finding<'a>> {
    let mut found = Vec::new();
    let mut refuse =
        |keys: &[&str], what: String, hint: String| found.push(config.finding(keys, what, hint));
    let sockets = config.number("sockets").or(config.number("smp")).unwrap_or(1).max(1);
    let most = sockets.saturating_mul(config.number("cores").unwrap_or(1));
    if let Some(vcpus) = config.number("vcpus").filter(|vcpus| *vcpus > most) {
        let what = format!(
            "a VM cannot start with {vcpus} `vcpus` when `cores` times `sockets` is {most}"
        );
        refuse(
            &["vcpus", "cores", "sockets"],
            what,
            format!("raise `cores`, or set `options: {{vcpus: {most}}}`"),
        );
    }
    let memory =
        config.property("memory", "current", true).and_then(|it| it.parse().ok()).unwrap_or(512);
    // The agent lowers a balloon that is only inherited.
    let balloon = config.spec.options.get("balloon").and_then(|mib| mib.parse::<u64>().ok());
    if let Some(balloon) = balloon.filter(|mib| *mib > memory) {
        let what = format!(
            "Proxmox refuses a `balloon` of {balloon} MiB above the memory of {memory} MiB"
        );
        refuse(
            &["balloon", "memory"],
            what,
            "`balloon` is the least that the guest keeps; lower it".into(),
        );
    }

    let plugs = config
        .get("hotplug")
        .is_some_and(|list| list.split([',', ';', ' ']).any(|it| it == "memory"));
    let (pages, has_numa) = (config.get("hugepages"), config.is_on("numa") == Some(true));
    let (page, nodes) = (config.number("hugepages"), config.numbered("numa"));
    for (key, needs) in [("hotplug", plugs), ("hugepages", pages.is_some())] {
        if needs && !has_numa {
            let what = if key == "hotplug" { "memory hot-plug" } else { "`hugepages`" };
            refuse(
                &[key, "numa"],
                format!("a VM with {what} cannot start without NUMA"),
                "set `options: {numa: true}`".into(),
            );
        }
    }
    let (fixed, module) = if page == Some(1024) {
        (STATIC_MIB.saturating_mul(sockets), 1024)
    } else {
        (STATIC_MIB, 512)
    };
    if plugs {
        let fitting = next_pluggable(memory, fixed, module);
        if fitting != memory {
            let what = format!("a VM with memory hot-plug cannot start with {memory} MiB");
            refuse(
                &["memory", "hotplug"],
                what,
                format!("it takes {fixed} MiB and whole modules on top; use {fitting}M"),
            );
        }
        if let Some((key, _)) = nodes.iter().chain(&config.numbered("virtiofs")).next() {
            let what = format!("a VM with memory hot-plug cannot start with `{key}`");
            refuse(&[key, "hotplug"], what, "take `memory` out of `hotplug`".into());
        }
    } else if has_numa {
        let share = |(key, value): &(String, String)| {
            (key.clone(), value_in(value, "memory").and_then(|it| it.parse::<u64>().ok()))
        };
        let shares = Vec::from_iter(nodes.iter().map(share));
        let sum = shares.iter().try_fold(0_u64, |sum, (_, mib)| Some(sum.saturating_add((*mib)?)));
        if let Some((key, _)) = shares.first().filter(|_| sum != Some(memory)) {
            let what = format!(
                "a VM cannot start unless the `memory` of its NUMA nodes adds up to its {memory} MiB"
            );
            refuse(&["memory", key], what, "give each `numaN` its share".into());
        }
        for (key, value) in &nodes {
            let [hosts, policy] =
                ["hostnodes", "policy"].map(|name| value_in(value, name).is_some());
            if (hosts && !policy) || (!hosts && pages.is_some()) {
                let lacks = if hosts {
                    "a `policy` for its `hostnodes`"
                } else {
                    "`hostnodes`, which `hugepages` needs"
                };
                refuse(
                    &[key],
                    format!("a VM cannot start when `{key}` lacks {lacks}"),
                    "add that".into(),
                );
            }
        }
        // `any` takes the smallest page if it must.
        let step = sockets.saturating_mul(page.unwrap_or(2));
        if pages.is_some() && nodes.is_empty() && !memory.is_multiple_of(step) {
            let what = format!("a VM cannot start with {memory} MiB in such `hugepages`");
            refuse(&["memory", "hugepages", "sockets"], what, format!("use a multiple of {step}M"));
        }
    }
    found
}

/// The least size from `memory` on that the fixed part and whole modules add up to.
fn next_pluggable(memory: u64, fixed: u64, first_module: u64) -> u64 {
    let modules = (0..8 * MODULES_PER_SIZE).map(|index| first_module << (index / MODULES_PER_SIZE));
    let mut size = fixed;
    for module in modules {
        if size >= memory {
            break;
        }
        size += module;
    }
    size
}
