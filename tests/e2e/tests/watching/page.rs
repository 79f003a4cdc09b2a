//! `drover ui`, in a browser and without one.

use drover_e2e::{Bed, eventually};
use nix::sys::signal::{Signal, kill};

use crate::browser::Browser;
use crate::ui::{HOST, Ui};
use crate::{drover, find, fleet, http};

const HOSTILE: &str = "<img src=//127.0.0.1:1/x onerror=document.title=42>";

#[test]
fn a_browser_follows_a_fleet_through_an_import_a_failure_and_an_outage() {
    let bed = Bed::up(&["--nodes", "2", "--memory", "64G"]);
    let (ui, mut browser) = (Ui::start(&bed, &[]), Browser::start(&bed.path("profile")));
    browser.open(&ui.url);
    browser.sees("main", &["No VMs yet", "2 of 2 nodes connected", "0B of 64G"]);
    browser.eval("window.neverReloaded = true");

    bed.image("a.qcow2", 64);
    bed.fault(&["pause", "create", "begin"]);
    bed.fault(&["fail", "start", HOSTILE, "--vmid", "702"]);
    let web = "web: { count: 3, vmid: 700, image: ./a.qcow2, storage: nfs, nodes: [pve1] }";
    bed.apply(&fleet("f", web), &["--detach"]).ok();
    browser.sees("#imports", &["a.qcow2", "importing to nfs"]);
    browser.sees("#fleets", &["f / web", "3 pending"]);
    bed.fault(&["resume", "create", "begin"]);
    browser.sees("#fleets", &["1 failed", "2 ready"]);
    browser.sees("#attention", &["TaskFailed", HOSTILE]);
    browser.sees("#nodes", &["3 VMs", "6G of 64G"]);

    bed.sandbox("kill", &["coordinator"]).ok();
    browser.sees("#outage", &["Not live since"]);
    browser.sees("#fleets", &["f / web"]);
    bed.sandbox("start", &["coordinator"]).ok();
    let live = "document.getElementById('outage').textContent == ''";
    eventually("the outage to end", || (browser.eval(live) == true).then_some(()));
    browser.sees("main", &["2 ready", "2 of 2 nodes connected"]);
    assert_eq!(browser.eval("window.neverReloaded"), true);

    // This coordinator has the timeline only from its store.
    browser.follow("apply f");
    browser.sees("#split", &["image", "clone", "configure", "start"]);
    browser.sees("#lanes tbody tr", &["web-3", "failed"]);
    browser.follow("web-3");

    browser.sees(
        "#failure",
        &["TaskFailed", HOSTILE, "Hint: drover logs f/web-3 shows the whole task"],
    );
    browser.sees("#tasks pre", &["qmstart", &format!("TASK ERROR: {HOSTILE}")]);
    assert_eq!(browser.eval("document.querySelectorAll('main img').length"), 0);
    assert_eq!(browser.eval("document.title"), "web-3 · drover");

    browser.follow("VMs");
    browser.sees("tbody", &["web-1", "web-2", "web-3"]);
    ["/", "b", "-", "2"].into_iter().for_each(|key| browser.press(key));
    assert!(!browser.sees("main", &["1 of 3 VMs", "web-2"]).contains("web-1"));

    let origin = format!("http://{}/", ui.address);
    drop(ui);
    browser.sees("#outage", &["`drover ui` has ended"]);
    assert!(browser.requests.iter().any(|url| url.ends_with("live.js")));
    browser.requests.retain(|url| !url.starts_with(&origin));
    assert_eq!((&browser.requests[..], &browser.errors[..]), (&[][..], &[][..]));
}

#[test]
fn the_link_works_once_and_only_for_reading_on_loopback() {
    let bed = Bed::up(&["--nodes", "1"]);
    let mut ui = Ui::start(&bed, &[]);
    let token = ui.token();
    for page in ["", "vms", "page.css", "nowhere", "?token=", "?token=00"] {
        assert_eq!(ui.get(page, &[HOST, "Cookie: drover="]).0, 403, "{page}");
    }
    // None of these spends the token.
    for host in [&["Host: drover.example"][..], &["Host: 127.0.0.1.example"], &[]] {
        assert_eq!(ui.get(&token, host).0, 421, "{host:?}");
    }
    assert_eq!(http(&ui.address, &format!("HEAD {}{token}", ui.base), &[HOST]).0, 405);

    let (status, welcome) = ui.get(&token, &[HOST]);
    assert_eq!(status, 200);
    assert!(welcome.contains(&format!("; Path={}; HttpOnly; SameSite=Strict", ui.base)));
    let cookie = format!("Cookie: a=b; {}", find("set-cookie: ([^;]+)", &welcome));
    let (status, again) = ui.get(&token, &[HOST]);
    assert!(status == 403 && again.contains("works once") && !again.contains("set-cookie"));

    let (status, page) = ui.get("", &["Host: localhost:9000", &cookie]);
    assert!(status == 200 && page.contains("content-security-policy: default-src 'none'"));
    assert_eq!(ui.get("", &["Host: drover.example", &cookie]).0, 421);
    assert_eq!(http(&ui.address, &format!("POST {}", ui.base), &[HOST, &cookie]).0, 405);
    for (page, says) in [
        ("vm?fleet=f&name=%3Cb%3E", "There is no VM f/&#60;b&#62;"),
        ("apply?fleet=f&at=-1&page=4294967295", "There is no timeline"),
        ("applies?fleet=f", "never been a fleet"),
        ("vms?page=x", "There is no page “x”"),
        ("apply?at=%3Cb%3E", "“&#60;b&#62;” is not the time of a command"),
        ("vm?name=a&name=b", "one of its parameters twice"),
    ] {
        let answer = ui.get(page, &[HOST, &cookie]).1;
        assert!(answer.contains(says), "{answer}");
    }

    // At rest there is nothing to send.
    eventually("a page that has not changed", || {
        let tag = find(r#"etag: ("\S+")"#, &ui.get("", &[HOST, &cookie]).1);
        (ui.get("", &[HOST, &cookie, &format!("If-None-Match: {tag}")]).0 == 304).then_some(())
    });

    let port = find(r":(\d+)", &ui.address);
    bed.drover(&["ui", "--port", &port]).exits(2).says("choose another --port");
    kill(ui.pid(), Signal::SIGINT).unwrap();
    assert_eq!(ui.process.0.wait().unwrap().code(), Some(0));
    bed.sandbox("kill", &["coordinator"]).ok();
    assert_eq!(bed.drover(&["ui", "--json"]).exits(4).json()["errors"][0]["reason"], "Unreachable");
}

#[test]
fn a_viewer_of_one_fleet_sees_nothing_of_another() {
    let bed = Bed::up(&["--nodes", "1"]);
    bed.image("a.qcow2", 64);
    for name in ["ours", "theirs"] {
        let group = format!("{name}: {{ image: ./a.qcow2, start: false, expires: 1d }}");
        bed.apply(&fleet(name, &group), &["--allow", "delete"]).ok();
    }
    drover(&bed, "operator add guest --viewer --fleets ours --out guest.toml").ok();
    drover(&bed, "operator add tenant --fleets ours --max-vms 7 --out tenant.toml").ok();
    drover(&bed, "operator add rival --fleets ours,theirs --max-vms 9 --out rival.toml").ok();
    let pages = ["", "vms", "apply", "apply?fleet=theirs", "vm?fleet=theirs&name=theirs-1"];
    let shown = |options: &[&str], vm: &str| {
        let ui = Ui::start(&bed, options);
        let cookie = ui.enter();
        pages.map(|page| ui.get(page, &[HOST, &cookie]).1.contains(&format!(">{vm}")))
    };
    assert_eq!(shown(&[], "theirs-1"), [true; 5]);
    assert_eq!(shown(&["--config", "guest.toml"], "theirs-1"), [false; 5]);
    assert_eq!(shown(&["--config", "guest.toml"], "ours-1"), [true, true, true, false, false]);

    let ui = Ui::start(&bed, &["--config", "tenant.toml"]);
    let cookie = ui.enter();
    eventually("its own quota", || ui.get("", &[HOST, &cookie]).1.contains("1 of 7").then_some(()));
    for page in ["", "vms", "nodes", "applies", "apply"] {
        let page = ui.get(page, &[HOST, &cookie]).1;
        assert!(!page.contains("theirs") && !page.contains("rival"), "{page}");
    }
}
