//! Operators' quotas, and what a limited operator may learn.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use crate::*;

const AS_CI: &[&str] = &["--config", "ci.toml"];

#[test]
fn a_quota_counts_all_its_fleets_and_there_is_no_way_round_it() {
    let bed = Bed::with_template(&["--nodes", "1"]);
    drover(&bed, "operator add ci --max-memory 128").exits(2).says("a number and a unit");
    drover(&bed, "operator add ci --max-vms 3 --max-memory 4G --max-disk 1G --bridges vmbr1").ok();
    let file = |name, keys: &str| {
        named_fleet(name, &format!("web: {{start: false, networks: [lan], {keys}}}"))
            + "networks: {lan: {bridge: vmbr1}}\n"
    };
    bed.apply(&file("a", "count: {min: 2, max: 9}"), AS_CI).ok();
    for (keys, words) in [
        ("count: 2", "quota of VMs is 3, with 2 in use, and this needs 2 more"),
        ("memory: 3G", "quota of memory is 4G, with 2G in use, and this needs 3G more"),
        ("data_disks: [{name: d, size: 1G}]", "quota of disk space is 1G, with 16M in use"),
    ] {
        let refused = bed.plan(&file("b", keys), AS_CI).exits(2).says(words);
        assert_eq!(refused.json()["errors"][0]["reason"], "QuotaExceeded");
    }
    bed.apply(&named_fleet("b", "web: {}"), AS_CI)
        .exits(2)
        .says("allows the bridges vmbr1, and this uses vmbr0");
    bed.apply(&file("a", "count: {min: 2, max: 9}, memory: 3G"), AS_CI)
        .exits(2)
        .says("quota of memory");
    drover(&bed, "scale a/web 4 --yes --config ci.toml").exits(1).says("quota of VMs");
    for command in ["release a --yes", "operator add more", "token"] {
        drover(&bed, &format!("{command} --config ci.toml")).exits(1).says("without a quota");
    }

    // Another operator has no such limit, and what is above it can still shrink.
    drover(&bed, "scale a/web 5 --yes").ok();
    drover(&bed, "operator list").says("5 of 3 VMs, 5G of 4G memory");
    drover(&bed, "scale a/web 4 --yes --allow delete --config ci.toml").ok();
}

#[test]
fn a_vm_counts_with_its_old_size_until_it_has_shrunk() {
    let bed = Bed::with_template(&["--nodes", "1"]);
    drover(&bed, "operator add ci --max-memory 4G").ok();
    let file = |name, memory| named_fleet(name, &format!("web: {{memory: {memory}}}"));
    bed.apply(&file("a", "4G"), AS_CI).ok();
    for command in ["shutdown", "stop"] {
        bed.fault(&["fail", command, "boom", "--count", "9"]);
    }
    bed.apply(&file("a", "1G"), &["--allow", "restart"]).exits(1);
    bed.plan(&file("b", "3G"), AS_CI).exits(2).says("with 4G in use");
    bed.fault(&["clear"]);
    bed.apply(&file("a", "1G"), &["--allow", "restart"]).ok();
    bed.plan(&file("b", "3G"), AS_CI).ok();
}

#[test]
fn twenty_pipelines_at_once_never_exceed_one_quota_and_leave_nothing() {
    const QUOTA: usize = 12;
    let bed = Bed::with_template(&["--nodes", "2"]);
    drover(&bed, &format!("operator add ci --fleets ci-* --max-vms {QUOTA}")).ok();
    let (is_over, refusals) = (AtomicBool::new(false), AtomicUsize::new(0));
    let pipeline = |number: usize| {
        let name = format!("ci-{number}");
        bed.write(&name, named_fleet(&name, "job: {count: 2, memory: 64M, expires: 1h}"));
        let apply = format!("apply {name} --yes --allow delete --json --config ci.toml");
        let vms = loop {
            let ran = drover(&bed, &apply);
            if ran.code != Some(2) {
                break ran.ok().vms();
            }
            ran.says("QuotaExceeded");
            refusals.fetch_add(1, Ordering::Relaxed);
            std::thread::sleep(Duration::from_secs(2));
        };
        assert!(vms.len() == 2 && vms.iter().all(|vm| bed.process_of(vm.vmid).is_some()));
        // Every other one is killed before its clean-up, and leaves that to expiry.
        if number.is_multiple_of(2) {
            drover(&bed, &format!("destroy {name} --yes --config ci.toml")).ok();
        } else {
            bed.write(&name, named_fleet(&name, "job: {count: 2, memory: 64M, expires: 1s}"));
            drover(&bed, &format!("{apply} --detach")).ok();
        }
    };
    let most = std::thread::scope(|scope| {
        let census = scope.spawn(|| {
            let mut most = 0;
            while !is_over.load(Ordering::Relaxed) {
                let list =
                    fs::read_to_string(bed.on("pve1", "etc/pve/.vmlist")).unwrap_or_default();
                most = most
                    .max(list.matches("\"qemu\"").count().saturating_sub(1))
                    .max(bed.status().len());
                std::thread::sleep(Duration::from_millis(100));
            }
            most
        });
        let pipelines = Vec::from_iter((0..20).map(|number| scope.spawn(move || pipeline(number))));
        let failed = pipelines.into_iter().filter_map(|it| it.join().err()).count();
        is_over.store(true, Ordering::Relaxed);
        assert_eq!(failed, 0);
        census.join().unwrap()
    });
    assert_eq!((most, refusals.into_inner() > 0), (QUOTA, true));
    eventually("the last expiry", || bed.status().is_empty().then_some(()));
    assert_eq!((bed.guests().len(), bed.leftovers(), bed.strays()), (1, Vec::new(), Vec::new()));
    drover(&bed, "operator list").says("0 of 12 VMs");
}

#[test]
fn no_error_or_warning_tells_a_limited_operator_the_name_of_another_vm() {
    let bed = Bed::with_template(&["--nodes", "1"]);
    bed.place(
        "pve1",
        300,
        "name: payroll\nipconfig0: ip=192.0.2.7/24\nnet0: virtio=BC:24:11:00:00:07,bridge=vmbr0\n",
    );
    bed.apply(&named_fleet("prod", "ledger: {vmid: 301, start: false}"), &[]).ok();
    drover(&bed, "operator add ci --fleets lab").ok();
    for (keys, tells_an_administrator) in [
        ("vmid: 300", true),
        ("vmid: 301", true),
        ("template: 300", true),
        ("template: 301", true),
        ("overrides: {web-1: {ip: 192.0.2.7}}", true),
        ("overrides: {web-1: {mac: 'BC:24:11:00:00:07'}}", true),
        ("template: payrol", false),
    ] {
        let network = "networks: {lan: {bridge: vmbr0, subnet: 192.0.2.0/24, range: 192.0.2.10-192.0.2.99}}\n";
        let file = fleet(&format!("web: {{networks: [lan], {keys}}}")) + network;
        let tells = |more| {
            ["payroll", "ledger"]
                .iter()
                .any(|name| bed.plan(&file, more).exits(2).stdout.contains(name))
        };
        assert_eq!([tells(&[]), tells(AS_CI)], [tells_an_administrator, false], "{keys}");
    }
    // Nor is a guess at a name confirmed.
    for keys in ["name: NAME", "template: NAME"] {
        let [right, wrong] = ["payroll", "payrolx"].map(|name| {
            let plan =
                bed.plan(&fleet(&format!("web: {{{}}}", keys.replace("NAME", name))), AS_CI).json();
            format!("{}{}", plan["errors"], plan["warnings"]).replace(name, "NAME")
        });
        assert_eq!(right, wrong);
    }
}
