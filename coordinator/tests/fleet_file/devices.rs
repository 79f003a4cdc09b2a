//! The keys of NICs, drives, the firewall and replication.

use crate::{LAN, accepted, group, only, parse, spec};

fn network(keys: &str) -> drover::fleet::Parsed {
    parse(&format!("networks:\n  n: {{bridge: vmbr0, {keys}}}\n{}", group("networks: [n]")))
}

#[test]
fn a_gateway_may_lie_outside_a_single_address_or_where_the_file_says_so() {
    for keys in [
        "subnet: 203.0.113.7/32, gateway: 203.0.113.1",
        "subnet: 203.0.113.8/29, gateway: 10.0.0.1, on_link: true",
    ] {
        assert!(
            accepted(network(keys)).groups[0].spec.networks.as_ref().unwrap()[0].pools[0]
                .gateway
                .is_some()
        );
    }
    only(&network("subnet: 203.0.113.8/29, gateway: 10.0.0.1").errors, "add `on_link: true`");
    only(
        &network("subnet: 203.0.113.7/32, gateway: 203.0.113.7").errors,
        "not a host of the subnet",
    );
}

#[test]
fn addresses_may_come_from_slaac_or_dhcp_or_not_at_all() {
    let modes = |keys| {
        let it = accepted(network(keys)).groups[0].spec.networks.clone().unwrap().remove(0);
        (it.mode4, it.mode6)
    };
    assert_eq!(modes("subnet6: Auto"), (None, Some("auto")));
    assert_eq!(modes("subnet: none, subnet6: dhcp"), (Some("none"), Some("dhcp")));
    assert_eq!(modes("subnet: dhcp, subnet6: 'fd00::/64'"), (Some("dhcp"), None));
    assert_eq!(modes("subnet: dhcp"), (None, None));
    only(&network("subnet6: slaac").errors, "`auto` for SLAAC");
    only(&network("subnet6: auto, gateway6: 'fe80::1'").errors, "needs a `subnet6`");
}

#[test]
fn rates_are_bytes_and_data_disks_share_the_options_that_they_do_not_name() {
    let spec = spec(
        "disk_options: {mbps: 1.5G, mbps_max: 512K, ssd: yes, wwn: 0x5000C500AABBCCDD}\n\
                     data_disks: [{name: a, size: 1}, {name: b, size: 1, options: {mbps_max: null, ssd: null, ro: on}}]",
    );
    assert_eq!(spec.boot_disk_options.to_string(), "mbps=1536,mbps_max=0.5,wwn=0x5000c500aabbccdd");
    let options = Vec::from_iter(spec.data_disks.iter().map(|it| it.options.to_string()));
    assert_eq!(options, ["mbps=1536,mbps_max=0.5", "mbps=1536,ro=1,ssd=0"]);
    only(&network("rate: 100Mbit").errors, "not bits");
}

#[test]
fn what_would_reach_the_host_or_mean_something_else_is_refused() {
    for (keys, words) in [
        ("disk_options: {file: /dev/sda}", "drover chooses a disk's volume"),
        ("data_disks: [{name: a, size: 1, options: {import-from: /etc/shadow}}]", "cannot be set"),
        ("disk_options: {vendor: 'a,file=x'}", "not a name"),
        ("pci: [{mapping: gpu, options: {host: '01:00'}}]", "name a resource mapping"),
        ("pci: [{mapping: gpu, options: {romfile: ../x}}]", "not a name"),
        ("disk_options: {snapshot: true}", "drop every write"),
        ("smbios: {uuid: x}", "tells a VM from its copies"),
        ("options: {balloon: true}", "shrink to 1 MiB"),
        ("options: {balloon: 1}", "shrink to 1 MiB"),
        ("options: {cpulimit: yes}", "the number 1"),
        ("options: {skipl: 1}", "unknown option"),
        ("replicate: {schedule: '*/15 * * * *'}", "not a schedule"),
        (
            "adopted: true\nvmid: 100\ndata_disks: [{name: a, size: 1, slot: scsi1}]",
            "needs `keep: true`",
        ),
        ("overrides: {web-1: {mac: ['BC:24:11:00:00:01', 'BC:24:11:00:00:02']}}", "no NIC 2"),
    ] {
        only(&parse(&group(keys)).errors, words);
    }
    assert_eq!(spec("options: {balloon: false}").options["balloon"].value, "0");
}

#[test]
fn a_rule_is_written_as_proxmox_takes_it_once_for_each_pair_of_one_family() {
    let rules = "firewall:\n  groups: Base\n  rules:\n\
        \x20 - {allow: in, proto: TCP, port: [22, 8000-8099], from: [192.0.2.0/24, 'fd00::1', {group: web}], network: lan}\n\
        \x20 - {drop: out, proto: icmpv6, to: [192.0.2.1-192.0.2.9, {alias: dns}], log: info, comment: 'no # way'}";
    let fleet = accepted(parse(&format!("{LAN}{}", group(&format!("networks: [lan]\n{rules}")))));
    let firewall = fleet.groups[0].spec.firewall.as_ref().unwrap().for_agent(&["lan"]);
    assert_eq!(
        Vec::from_iter(firewall.rules.iter().map(|rule| rule.line(rule.nic.map(|_| "net0")))),
        [
            "GROUP base # drover",
            "IN ACCEPT -i net0 -source 192.0.2.0/24 -p tcp -dport 22,8000:8099 # drover",
            "IN ACCEPT -i net0 -source fd00::1 -p tcp -dport 22,8000:8099 # drover",
            "IN ACCEPT -i net0 -source +guest/drover-web -p tcp -dport 22,8000:8099 # drover",
            "OUT DROP -dest dc/dns -p ipv6-icmp -log info # drover: no # way",
        ]
    );
}

#[test]
fn a_rule_that_would_match_more_or_less_than_it_says_is_refused() {
    for (rule, words) in [
        ("allow: in, port: 22", "needs a protocol"),
        ("allow: in, proto: tcp, port: []", "names no port"),
        ("drop: in, proto: 99", "/etc/protocols"),
        ("allow: in, from: []", "names nobody"),
        ("allow: in, from: null", "has no value"),
        ("allow: in, form: 192.0.2.1", "did you mean `from`"),
        ("allow: in, from: web", "{group: NAME}"),
        ("allow: in, from: {group: wbe}", "no group"),
        ("allow: in, from: {group: web}", "has no static address"),
        ("allow: in, from: 192.0.2.1, to: 'fd00::1'", "mixes IPv4 and IPv6"),
        ("allow: in, network: lan", "has no NIC on"),
        ("allow: in, drop: out", "exactly one"),
        ("allow: in, comment: \"a\\nIN ACCEPT\"", "one line"),
    ] {
        only(&parse(&group(&format!("firewall: {{rules: [{{{rule}}}]}}"))).errors, words);
    }
}
