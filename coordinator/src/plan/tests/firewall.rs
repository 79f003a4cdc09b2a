//! A firewall against the datacenter's and the VM's own probe, and what a change of it takes.

use drover_proto::pb;
use drover_proto::pb::action::Kind;

use super::testbed::*;

fn filtering() -> Testbed {
    let mut bed = Testbed::new(1);
    let host = bed.node("pve1").host.as_mut().unwrap();
    host.firewall = Some(pb::ClusterFirewall {
        enabled: true,
        groups: vec!["base".into()],
        ..Default::default()
    });
    host.addresses = vec!["192.0.2.2".into()];
    bed
}

fn file(keys: &str) -> String {
    let lan =
        "networks: {lan: {bridge: vmbr0, subnet: 192.0.2.0/24, range: 192.0.2.50-192.0.2.99}}";
    format!("{lan}\n{}", cloud(&format!("networks: [lan], {keys}")))
}

#[test]
fn a_name_that_the_datacenter_lacks_is_an_error_since_proxmox_would_skip_the_rule() {
    let bed = filtering();
    assert_eq!(bed.error(&file("firewall: {groups: [Base, bsae]}")).hint, "did you mean `base`?");
    says(
        &bed.error(&file("firewall: {rules: [{drop: in, from: {ipset: foes}}]}")).message,
        "no IP set `foes`",
    );
}

#[test]
fn a_probe_that_the_rules_block_gets_a_warning() {
    for (firewall, is_blocked) in [
        ("true", true),
        ("{policy_in: accept}", false),
        ("{groups: base}", false),
        ("{rules: [{allow: in, proto: tcp, port: 20-25}]}", false),
        ("{rules: [{allow: in, proto: udp, port: 22}, {allow: out}]}", true),
        ("{rules: [{allow: in, from: 192.0.2.0/24}]}", false),
        ("{rules: [{allow: in, from: [198.51.100.0/24, {group: web}]}]}", true),
        ("{policy_in: accept, rules: [{reject: in, proto: tcp, port: 22}, {allow: in}]}", true),
    ] {
        let warnings =
            filtering().plan(&file(&format!("ready: {{tcp: 22}}, firewall: {firewall}"))).warnings;
        let blocks =
            warnings.iter().any(|it| it.message.contains("blocks the probe of port 22 from pve1"));
        assert_eq!(blocks, is_blocked, "{firewall}");
    }
}

#[test]
fn rules_change_live_and_only_dropping_the_key_withdraws_them() {
    let mut bed = filtering();
    bed.apply(&file("firewall: {policy_in: drop, rules: [{allow: in, proto: tcp, port: 22}]}"));
    let withdraws = |keys: &str| {
        let plan = bed.plan(&file(keys));
        assert_eq!(plan.kinds(), [Kind::Change]);
        plan.vm("web-1").errand.remove.as_ref().is_some_and(|it| it.firewall)
    };
    assert_eq!([withdraws("firewall: true"), withdraws("")], [false, true]);
}
