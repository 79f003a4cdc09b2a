//! Default routes, address modes, and what a change of a device's options takes.

use drover_proto::pb;
use drover_proto::pb::action::Kind;

use super::testbed::*;

fn two(of_a: &str, of_b: &str) -> String {
    format!(
        "networks:\n  a: {{bridge: vmbr0, subnet: 192.0.2.0/24, gateway: 192.0.2.1, range: 192.0.2.0/25, {of_a}}}\n  \
         b: {{bridge: vmbr1, subnet: 198.51.100.0/24, gateway: 198.51.100.1, range: 198.51.100.0/25, \
         subnet6: 'fd00::/64', gateway6: 'fe80::1', range6: 'fd00::/100', {of_b}}}\n{}",
        cloud("networks: [a, b]")
    )
}

fn gateways(settings: &pb::Settings) -> String {
    let nics = &settings.nics.as_ref().unwrap().list;
    Vec::from_iter(nics.iter().flat_map(|it| [&it.gateway4, &it.gateway6]).flatten().cloned())
        .join(" ")
}

#[test]
fn a_new_vm_gets_one_default_route_per_family() {
    let of = |a, b| gateways(Testbed::new(1).plan(&two(a, b)).settings());
    assert_eq!(of("", ""), "192.0.2.1 fe80::1");
    assert_eq!(of("", "default_route: true"), "198.51.100.1 fe80::1");
    assert_eq!(of("default_route: false", ""), "198.51.100.1 fe80::1");
    assert_eq!(of("default_route: false", "default_route: false"), "");
    says(&parse(&two("default_route: true", "default_route: true")).errors[0].message, "both have");
}

#[test]
fn a_vm_that_has_two_default_routes_keeps_them_until_the_file_chooses() {
    let mut bed = Testbed::new(1);
    bed.apply(&two("", ""));
    let settings = bed.record("web-1").recipe.settings.as_mut().unwrap();
    settings.nics.as_mut().unwrap().list[1].gateway4 = Some("198.51.100.1".into());
    let unchanged = bed.plan(&two("", ""));
    assert_eq!(unchanged.kinds(), []);
    says(&unchanged.warning().message, "keeps a default route on both a and b");

    let retagged = bed.plan(&two("vlan: 5", ""));
    assert_eq!(
        (retagged.kinds(), gateways(retagged.settings())),
        (vec![Kind::Change], "192.0.2.1 198.51.100.1 fe80::1".into())
    );
    let chosen = bed.plan(&two("default_route: true", ""));
    assert_eq!(chosen.kinds(), [Kind::Restart]);
    assert_eq!(
        gateways(chosen.queued().version.recipe.settings.as_ref().unwrap()),
        "192.0.2.1 fe80::1"
    );
}

#[test]
fn each_option_is_live_or_takes_a_restart_as_in_proxmox() {
    let file = |network: &str, keys: &str| {
        format!(
            "networks: {{n: {{bridge: vmbr0, {network}}}}}\n{}",
            cloud(&format!("networks: [n], {keys}"))
        )
    };
    let disk =
        |options: &str| format!("data_disks: [{{name: d, size: 1, options: {{{options}}}}}]");
    for (before, after, kind) in [
        (file("", ""), file("rate: 10M, trunks: [5, 7-9], link_down: true", ""), Kind::Change),
        (file("", ""), file("queues: 4", ""), Kind::Restart),
        (file("", ""), file("model: e1000", ""), Kind::Restart),
        (file("", ""), file("subnet6: auto", ""), Kind::Restart),
        (file("rate: 10M", ""), file("", ""), Kind::Amend),
        (file("", ""), file("", "disk_options: {mbps_rd: 5, backup: false}"), Kind::Change),
        (file("", ""), file("", "disk_options: {cache: unsafe}"), Kind::Restart),
        (file("", &disk("")), file("", &disk("iops: 5")), Kind::Change),
        (file("", &disk("")), file("", &disk("rerror: stop")), Kind::Restart),
        (file("", ""), file("", "smbios: {serial: x}"), Kind::Restart),
        (
            file("", "pci: [{mapping: gpu}]"),
            file("", "pci: [{mapping: gpu, options: {rombar: false}}]"),
            Kind::Restart,
        ),
    ] {
        let mut bed = Testbed::new(1);
        bed.node("pve1").pci.push(pb::PciMapping { id: "gpu".into(), devices: 1, mdev: false });
        bed.apply(&before);
        assert_eq!(bed.plan(&after).kinds(), [kind], "{after}");
    }
}

#[test]
fn an_agent_that_would_skip_an_option_is_not_given_it() {
    let mut bed = Testbed::new(1);
    bed.node("pve1").host = None;
    bed.plan(&cloud("disk_options: {ssd: true}"));
    for keys in ["disk_options: {cache: none}", "firewall: true", "smbios: {sku: a}"] {
        says(&bed.error(&cloud(keys)).message, "needs a newer drover-agent");
    }
}

#[test]
fn a_template_is_chosen_by_its_tags_only_if_no_other_has_them() {
    let tagged = |vmid, name: &str, tags: &str| pb::Guest {
        vmid,
        name: name.into(),
        tags: tags.split(';').map(Into::into).collect(),
        ..template("nfs")
    };
    let bed = Testbed::new(1)
        .with("pve1", tagged(9000, "old", "debian"))
        .with("pve1", tagged(9001, "new", "Debian;stable"));
    assert_eq!(bed.plan(&web("template: {tags: [stable, debian]}")).origin().vmid, 9001);
    says(
        &bed.error(&web("template: {tags: debian}")).message,
        "more than one template is tagged debian: old (9000), new (9001)",
    );
    says(&bed.error(&web("template: {tags: arch}")).message, "new [Debian;stable]");
}
