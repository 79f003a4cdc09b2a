//! Moves, drains, broken rules, hooks, bakes, expiry and quotas on the page.

use drover_e2e::Bed;

use crate::browser::Browser;
use crate::ui::Ui;
use crate::{drover, fleet};

const SHOP: &str = "web: { count: 2, vmid: 700, template: 900, nodes: [pve1, pve2], spread: node }
  job: { vmid: 710, template: 900, nodes: [pve3], expires: 4h, hooks: { before_stop: gate } }";

const BAKE: &str = "version: 1
fleet: oven
images:
  plain: ./a.qcow2
  baked: { from: plain, bake: { run: ['echo burnt', 'exit 3'] } }
groups:
  web: { image: baked, nodes: [pve3] }
";

#[test]
fn the_page_shows_all_that_goes_on_in_a_fleet() {
    let bed = Bed::with_template(&["--nodes", "3"]);
    // The hook fails once the test lets it end.
    let script = r#"echo draining; until [ -e "$0" ]; do sleep 0.05; done; exit 1"#;
    let command = format!("['/bin/sh', '-c', '{script}', {:?}]", bed.path("go"));
    bed.without_coordinator(|| {
        bed.add_settings(&format!("[hooks.gate]\ncommand = {command}\nfleets = ['*']"))
    });
    drover(&bed, "operator add ci --fleets shop --max-vms 3 --max-memory 12G --out ci.toml").ok();
    bed.apply(&fleet("shop", SHOP), &["--allow", "delete"]).ok();
    let (ui, mut browser) = (Ui::start(&bed, &[]), Browser::start(&bed.path("profile")));

    bed.image("a.qcow2", 64);
    bed.write("oven.yaml", BAKE);
    bed.fault(&["pause", "start", "begin", "--node", "pve3"]);
    drover(&bed, "image bake oven.yaml baked --yes --detach").ok();
    bed.fault(&["pause", "migrate", "begin"]);
    drover(&bed, "node drain pve1 --relax --yes --detach").ok();
    drover(&bed, "stop shop/job --yes --detach").ok();

    browser.visit(&ui.url);
    browser.sees("#moves", &["1 under way, 0 queued", "shop/web-1", "pve1 → pve"]);
    browser.sees("#nodes .node", &["pve1", "draining", "1 leaving"]);
    browser.sees("#hooks", &["shop/job-1", "running hook gate (before_stop)"]);
    browser.sees("#bakes", &["oven/", "starting"]);
    browser.sees("#expiry", &["1 VM", "shop/job-1"]);
    browser.sees("#quotas", &["ci", "fleets shop", "! 3 of 3", "3G of 12G"]);
    browser.sees("#commands", &["drain shop", "1 of 1 to go"]);

    bed.fault(&["resume", "migrate", "begin"]);
    bed.fault(&["resume", "start", "begin"]);
    bed.write("go", "");
    let troubles = [
        "broken rule",
        "drover rebalance",
        "job-1 is untouched",
        "baking baked on pve3 failed",
        "burnt",
    ];
    browser.sees("#attention", &troubles);
    browser.sees("#nodes .node", &["pve1", "cordoned", "1 away"]);
    let rows = [
        ("stop shop", "1 of 1 failed"),
        ("drain shop", "done"),
        ("image bake oven", "1 of 1 failed"),
    ];
    for (position, (command, outcome)) in (1..).zip(rows) {
        browser.sees(&format!("#commands tbody tr:nth-child({position})"), &[command, outcome]);
    }
    assert_eq!(browser.texts("#moves .row, #hooks .row, #bakes .row"), [""; 0]);

    browser.visit(&ui.page("vms?with=home+elsewhere"));
    browser.sees("main", &["1 of 3 VMs", "web-1", "away from pve1"]);
    browser.follow("web-1");
    browser.sees("#facts", &["drover node uncordon main/pve1 --return"]);
    drover(&bed, "node uncordon main/pve1 --return --dry-run").ok().says("web-1");
    browser.visit(&ui.page("vm?fleet=shop&name=job-1"));
    browser.sees("#hook-runs", &["gate (before_stop)", "draining"]);
    browser.sees("#facts", &["Expires", "left as it is, because hook gate"]);
    assert_eq!(browser.errors, [""; 0]);
}
