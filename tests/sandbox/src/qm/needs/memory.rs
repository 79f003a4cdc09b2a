//! Memory: hot-plugged modules, NUMA nodes and huge pages. Sizes are in MiB.

use anyhow::{Context, Result, bail};

use super::numbered;
use crate::node::Node;
use crate::pve::config::Config;
use crate::pve::props::Props;

/// The physical address bits of every node's CPU.
const HOST_BITS: u32 = 46;

pub fn check(node: &Node, config: &Config) -> Result<()> {
    let plugs = config.hot_plugs("memory");
    let fixed = if plugs { fixed_part(config)? } else { config.memory_mib() };
    if config.get("hugepages").is_some() && !config.flag("numa") {
        bail!("numa needs to be enabled to use hugepages");
    }
    if plugs && numbered(config, "virtiofs").next().is_some() {
        bail!("Memory hotplug does not work in combination with virtio-fs.");
    }
    if config.flag("numa") {
        check_nodes(node, config, fixed)?;
    }
    if plugs { check_modules(config, fixed) } else { Ok(()) }
}

fn sockets(config: &Config) -> u64 {
    config.number("sockets").unwrap_or(1).max(1)
}

fn has_gigantic_pages(config: &Config) -> bool {
    config.get("hugepages") == Some("1024")
}

/// The memory that is not in modules, when memory can be hot-plugged.
fn fixed_part(config: &Config) -> Result<u64> {
    if !config.flag("numa") {
        bail!("NUMA needs to be enabled for memory hotplug");
    }
    let cpu = Props::parse(config.get("cpu").unwrap_or_default(), &["cputype"]);
    let bits = match (cpu.get("phys-bits"), cpu.head.as_str()) {
        (Some(bits), _) => bits.parse().unwrap_or(HOST_BITS),
        (None, "host" | "max") => HOST_BITS,
        (None, _) => 40,
    };
    // Half of the address space, and 4 TiB at most.
    let most = 1u64 << (bits & !1).saturating_sub(21).min(22);
    if config.memory_mib() > most {
        bail!("Total memory is bigger than {most}MB");
    }
    if numbered(config, "numa").next().is_some() {
        bail!("cannot enable memory hotplugging with custom NUMA topology");
    }
    let fixed =
        if has_gigantic_pages(config) { sockets(config).saturating_mul(1024) } else { 1024 };
    if config.memory_mib() < fixed {
        bail!("minimum memory must be {fixed}MB");
    }
    Ok(fixed)
}

/// The modules double in size after every 32, and have to add up to the memory.
fn check_modules(config: &Config, fixed: u64) -> Result<()> {
    let (memory, mut total) = (config.memory_mib(), fixed);
    let smallest: u64 = if has_gigantic_pages(config) { 1024 } else { 512 };
    for size in (0..256).map(|module| smallest << (module / 32)) {
        if total == memory {
            break;
        }
        total += size;
        if total > memory {
            bail!("memory size ({memory}) must be aligned to {size} for hotplugging");
        }
    }
    Ok(())
}

/// Without `numaN`, each socket is a node with an equal share.
fn check_nodes(node: &Node, config: &Config, fixed: u64) -> Result<()> {
    let (mut total, has_pages) = (0u64, config.get("hugepages").is_some());
    for (key, value) in numbered(config, "numa") {
        let (guest, index) = (Props::parse(value, &[]), key.trim_start_matches("numa"));
        let size = guest.get("memory").and_then(|size| size.parse().ok()).filter(|size| *size > 0);
        let size: u64 = size.with_context(|| format!("missing NUMA node{index} memory value"))?;
        total = total.saturating_add(size);
        check_pages(node, config, size)?;
        let Some(hosts) = guest.get("hostnodes") else {
            anyhow::ensure!(!has_pages, "numa hostnodes need to be defined to use hugepages");
            continue;
        };
        hosts.split([';', '-']).try_for_each(|host| check_host_node(node, host))?;
        if guest.get("policy").is_none() {
            bail!("you need to define a policy for hostnode {}", hosts.replace(';', ","));
        }
    }
    if total > 0 && total != fixed {
        bail!("total memory for NUMA nodes must be equal to vm static memory");
    }
    if total == 0 && has_pages {
        (0..sockets(config)).try_for_each(|socket| check_host_node(node, &socket.to_string()))?;
        check_pages(node, config, fixed / sockets(config))?;
    }
    Ok(())
}

fn check_host_node(node: &Node, number: &str) -> Result<()> {
    if !node.path(&format!("sys/devices/system/node/node{number}")).exists() {
        bail!("host NUMA node{number} doesn't exist");
    }
    Ok(())
}

fn check_pages(node: &Node, config: &Config, size: u64) -> Result<()> {
    let Some(wanted) = config.get("hugepages") else { return Ok(()) };
    let has = |page: u64| {
        node.path(&format!("sys/kernel/mm/hugepages/hugepages-{}kB", page.saturating_mul(1024)))
            .exists()
    };
    if !size.is_multiple_of(2) {
        bail!("memory size '{size}' is not a positive even integer; cannot use for hugepages");
    }
    match wanted.parse() {
        _ if !has(2) && !has(1024) => bail!("your system doesn't support hugepages"),
        Ok(page) if !has(page) => bail!("your system doesn't support hugepages of {page} MB"),
        Ok(page) if !size.is_multiple_of(page) => {
            bail!("Memory size {size} is not a multiple of the requested hugepages size {page}")
        }
        _ => Ok(()),
    }
}
