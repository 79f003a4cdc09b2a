//! `inventory`: the VMs in the formats of Ansible, ssh and spreadsheets.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use drover_proto::pb;
use serde_json::{Value, json};

use crate::cli::args::InventoryFormat;
use crate::cli::render::text::{counted, is_unsafe, joined, printable, some_of};
use crate::cli::{Reply, Result, Session, json};

/// Ansible or ssh would take a host of such a name for something else.
const RESERVED: [&str; 3] = ["all", "ungrouped", "localhost"];

/// The columns of the CSV, which are the fields of a VM in the JSON.
const COLUMNS: &str = "host,fleet,group,name,address,user,cluster,node,vmid,phase,ips,tags";

/// The fields that Ansible gets as `drover_*`.
const VARIABLES: [&str; 9] =
    ["fleet", "group", "name", "cluster", "node", "vmid", "phase", "ips", "tags"];

struct Host<'a> {
    vm: &'a pb::VmStatus,
    /// The VM's name, or `NAME_FLEET` where that would be ambiguous.
    alias: String,
    /// Guests report their own addresses, so only those that parse are kept.
    ips: Vec<IpAddr>,
}

pub async fn run(session: &Session, target: &str, format: InventoryFormat) -> Result<Reply> {
    let mut vms = session.connect().await?.status(target).await?.vms;
    vms.retain(|vm| !vm.bakes);
    let hosts = hosts(&vms);
    let document =
        json!({"vms": Value::from_iter(hosts.iter().map(Host::fields)), "groups": groups(&hosts)});
    let text = match format {
        InventoryFormat::Ansible => ansible(&hosts),
        InventoryFormat::Ssh => ssh(&hosts),
        InventoryFormat::Csv => csv(&hosts),
        InventoryFormat::Json => json::text(&document, false),
    };
    let reply = Reply::new(text, document);
    let unaddressed =
        Vec::from_iter(hosts.iter().filter(|it| it.ips.is_empty()).map(|it| &it.alias));
    if unaddressed.is_empty() {
        return Ok(reply);
    }
    Ok(reply.note(format!(
        "warning: no address is known for {} ({})\n\
         hint: an address from DHCP is learnt from the guest agent, while the VM runs",
        counted(unaddressed.len(), "VM"),
        some_of(&unaddressed)
    )))
}

/// `NAME_FLEET`, which is unique and never a VM's name, because no VM name has an underscore.
fn qualified(vm: &pb::VmStatus) -> String {
    format!("{}_{}", vm.name, vm.fleet)
}

fn hosts(vms: &[pb::VmStatus]) -> Vec<Host<'_>> {
    let mut seen = BTreeSet::from(RESERVED.map(str::to_owned));
    let names = vms.iter().map(|vm| vm.name.to_lowercase());
    let ambiguous: BTreeSet<_> = names.filter(|name| !seen.insert(name.clone())).collect();
    let hosts = vms.iter().map(|vm| {
        let is_ambiguous = ambiguous.contains(&vm.name.to_lowercase());
        let alias = if is_ambiguous { qualified(vm) } else { vm.name.clone() };
        Host { vm, alias, ips: vm.ips.iter().filter_map(|ip| ip.parse().ok()).collect() }
    });
    hosts.collect()
}

impl Host<'_> {
    fn fields(&self) -> Value {
        let Self { vm, alias, ips } = self;
        json!({
            "host": alias, "fleet": vm.fleet, "group": vm.group, "name": vm.name,
            "address": ips.first(), "user": json::non_empty(&vm.user), "cluster": vm.cluster,
            "node": vm.node, "vmid": vm.vmid, "phase": vm.phase().name(), "ips": ips, "tags": vm.tags,
        })
    }

    fn groups(&self) -> impl Iterator<Item = String> {
        let tags = self.vm.tags.iter().map(|tag| ("tag", tag));
        let all = [("fleet", &self.vm.fleet), ("group", &self.vm.group)].into_iter().chain(tags);
        all.map(|(kind, name)| format!("{kind}_{}", identifier(name)))
            .chain(self.ips.is_empty().then(|| "no_address".to_owned()))
    }
}

/// Ansible's group names have only letters, digits and `_`. A hyphen before a letter or digit becomes
/// `_` and any other byte `__` and its hex, so two names never collide, whatever else is exported.
fn identifier(name: &str) -> String {
    let next = name.bytes().skip(1).map(Some).chain([None]);
    let spell = |(byte, next): (u8, Option<u8>)| match byte {
        b'-' if next.is_some_and(|next| next.is_ascii_alphanumeric()) => "_".to_owned(),
        _ if byte.is_ascii_alphanumeric() => char::from(byte).to_string(),
        _ => format!("__{byte:02x}"),
    };
    name.bytes().zip(next).map(spell).collect()
}

fn groups<'a>(hosts: &'a [Host<'_>]) -> BTreeMap<String, Vec<&'a str>> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for host in hosts {
        for group in BTreeSet::from_iter(host.groups()) {
            groups.entry(group).or_default().push(host.alias.as_str());
        }
    }
    groups
}

/// Quotes strings, so that `no` and `1e3` stay text; `!unsafe` keeps Ansible from expanding one.
fn yaml(value: &Value) -> String {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_.:+@ ".contains(c);
    match value {
        Value::Array(items) => format!("[{}]", joined(items.iter().map(yaml))),
        Value::String(text) if !text.chars().all(is_plain) => {
            format!("!unsafe {}", json::text(value, true))
        }
        _ => json::text(value, true),
    }
}

fn ansible(hosts: &[Host<'_>]) -> String {
    if hosts.is_empty() {
        return "all:\n  hosts: {}\n".into();
    }
    let mut text = "all:\n  hosts:\n".to_owned();
    for fields in hosts.iter().map(Host::fields) {
        text += &format!("    {}:\n", yaml(&fields["host"]));
        let login = [("host", &fields["address"]), ("user", &fields["user"])];
        let known = login.into_iter().filter(|(_, value)| !value.is_null());
        text.extend(known.map(|(key, value)| format!("      ansible_{key}: {}\n", yaml(value))));
        text.extend(VARIABLES.map(|key| format!("      drover_{key}: {}\n", yaml(&fields[key]))));
    }
    text += "  children:\n";
    for (group, members) in groups(hosts) {
        text += &format!("    {group}:\n      hosts:\n");
        text.extend(members.iter().map(|alias| format!("        {}:\n", yaml(&json!(alias)))));
    }
    text
}

fn ssh(hosts: &[Host<'_>]) -> String {
    let entry = |host: &Host<'_>| {
        let pb::VmStatus { fleet, name, vmid, node, .. } = host.vm;
        let about = printable(&format!("# {fleet}/{name} is VM {vmid} on {node}"));
        let Some(address) = host.ips.first() else {
            return format!("{about}; no address is known\n");
        };
        // Fleet and VM names hold no wildcard, space or quote.
        let mut aliases = vec![host.alias.clone(), qualified(host.vm)];
        aliases.dedup();
        let user = json::non_empty(&host.vm.user).map(ssh_user).unwrap_or_default();
        format!("{about}\nHost {}\n  HostName {address}\n{user}", aliases.join(" "))
    };
    Vec::from_iter(hosts.iter().map(entry)).join("\n")
}

fn ssh_user(user: &str) -> String {
    // Newer releases of ssh expand these and older ones do not, so no spelling suits both.
    if user.contains('%') || user.contains("${") || user.contains(is_unsafe) {
        return format!("  # ssh_config cannot name the user {}; pass -l\n", printable(user));
    }
    format!("  User \"{}\"\n", user.replace('\\', "\\\\").replace('"', "\\\""))
}

fn csv(hosts: &[Host<'_>]) -> String {
    let lines = hosts.iter().map(Host::fields).map(|fields| {
        let cells = COLUMNS.split(',').map(|column| csv_cell(&plain_text(&fields[column])));
        Vec::from_iter(cells).join(",") + "\n"
    });
    format!("{COLUMNS}\n{}", String::from_iter(lines))
}

fn plain_text(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        Value::Array(items) => Vec::from_iter(items.iter().map(plain_text)).join(" "),
        number => number.to_string(),
    }
}

fn csv_cell(text: &str) -> String {
    let mut cell = printable(text);
    // A spreadsheet would run it as a formula.
    if cell.trim_start().starts_with(['=', '+', '-', '@']) {
        cell.insert(0, '\'');
    }
    if cell.contains([',', ';', '"']) { format!("\"{}\"", cell.replace('"', "\"\"")) } else { cell }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_two_names_give_one_ansible_group() {
        let mut names = vec![String::new()];
        for _ in 0..5 {
            let longer =
                names.iter().flat_map(|name| "-_.5f".chars().map(move |c| format!("{name}{c}")));
            names = Vec::from_iter(BTreeSet::from_iter(longer.chain(names.clone())));
        }
        let groups = BTreeSet::from_iter(names.iter().map(|name| identifier(name)));
        assert_eq!(groups.len(), names.len());
        assert!(
            groups.iter().flat_map(|it| it.chars()).all(|c| c.is_ascii_alphanumeric() || c == '_')
        );
        assert_eq!(identifier("k8s-control"), "k8s_control");
    }

    #[test]
    fn a_guest_cannot_write_into_an_export() {
        let ips = vec!["x\n  ProxyCommand id".into(), "{{ 7 * 7 }}".into(), "192.0.2.7".into()];
        let vms = [pb::VmStatus { name: "web".into(), ips, ..Default::default() }];
        for text in [ansible, ssh, csv].map(|format| format(&hosts(&vms))) {
            assert!(text.contains("192.0.2.7"), "{text}");
            assert!(!text.contains("Proxy") && !text.contains("{{"), "{text}");
        }
    }

    #[test]
    fn no_cell_is_a_formula_or_two_cells() {
        assert_eq!(
            ["=1+1", " @x", "\t-1", "a,\"b\"", "a\nb", "web-1"].map(csv_cell),
            ["'=1+1", "' @x", "' -1", "\"a,\"\"b\"\"\"", "a b", "web-1"]
        );
    }

    #[test]
    fn a_user_that_ssh_might_expand_is_left_out() {
        assert!(["%u", "${HOME}", "a\nb"].map(ssh_user).iter().all(|it| it.starts_with("  #")));
    }
}
