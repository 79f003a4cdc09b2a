//! What a reader of the page relies on. The checks share one sandbox and one browser, and each leaves
//! the fleet as the next needs it.

use std::time::{Duration, Instant};

use drover_e2e::Bed;
use nix::sys::signal::{Signal, kill};

use crate::browser::Browser;
use crate::ui::Ui;
use crate::{drover, fleet};

/// Its name is wider than a phone.
const LONG: &str = "web-1-with-a-name-that-goes-on-and-on-for-longer-than-most-do";

struct Reader {
    browser: Browser,
    ui: Ui,
    bed: Bed,
}

#[test]
fn the_page_keeps_a_readers_place_and_tells_what_matters_first() {
    let bed = Bed::with_template(&["--nodes", "9", "--memory", "16G"]);
    let (ui, mut browser) = (Ui::start(&bed, &[]), Browser::start(&bed.path("profile")));
    bed.fault(&["fail", "start", "it would not start", "--vmid", "702", "--count", "2"]);
    // In the order of the list, the exact match for `web-1` comes last.
    let groups = format!(
        "a: {{ name: {LONG}, vmid: 700, template: 900, nodes: [pve3], start: false, networks: [tens] }}
  b: {{ vmid: 701, template: 900, nodes: [pve9], start: false, memory: 8G }}
  web: {{ vmid: 702, template: 900, nodes: [pve2], memory: 2G, networks: [ones] }}
networks:
  ones: {{ bridge: vmbr0, subnet: 127.51.100.0/24, range: 127.51.100.1-127.51.100.9 }}
  tens: {{ bridge: vmbr0, subnet: 127.51.100.0/24, range: 127.51.100.10-127.51.100.19 }}"
    );
    bed.apply(&fleet("f", &groups), &[]).exits(1).says("`drover retry f/web-1`");
    browser.visit(&ui.url);

    let mut reader = Reader { browser, ui, bed };
    reader.finds_exact_matches_and_the_fullest_nodes_first();
    reader.sees_phases_and_outcomes_on_a_phone();
    reader.keeps_a_filter_and_the_focus_while_rows_and_choices_are_added();
    reader.pastes_a_hint_and_keeps_a_log_open();
    reader.sees_each_outcome_stay_as_it_was();
    reader.is_told_of_each_agent_quorum_and_storage();
    reader.is_told_when_drover_ui_is_suspended();
    assert_eq!(reader.browser.errors, [""; 0]);
}

impl Reader {
    fn visit(&mut self, page: &str) {
        self.browser.visit(&self.ui.page(page));
    }

    fn finds_exact_matches_and_the_fullest_nodes_first(&mut self) {
        self.browser.sees("#nodes", &["8G of 16G", "1 more nodes"]);
        assert_eq!(self.browser.texts("#nodes h3 a")[..3], ["pve9", "pve2", "pve3"]);
        for search in ["web-1", "127.51.100.1"] {
            self.visit(&format!("vms?q={search}"));
            assert_eq!(self.browser.texts("tbody a"), ["web-1", LONG], "{search}");
        }
        self.visit("vms?page=abc");
        self.browser.sees("main", &["There is no page “abc”. Pages have numbers, from 1."]);
    }

    fn sees_phases_and_outcomes_on_a_phone(&mut self) {
        self.browser.resize(375);
        let off_screen = "[...document.querySelectorAll('main .badge, main td, main a')]\
            .filter(it => it.getBoundingClientRect().right > 375).map(it => it.innerText).join()";
        for page in ["", "vms", "applies", "apply", "vm?fleet=f&name=web-1"] {
            self.visit(page);
            self.browser.sees("td .badge", &[]);
            assert_eq!(self.browser.eval(off_screen), "", "{page}");
            assert_eq!(
                self.browser.eval("document.documentElement.scrollWidth <= 375"),
                true,
                "{page}"
            );
        }
        self.browser.resize(1200);
    }

    fn keeps_a_filter_and_the_focus_while_rows_and_choices_are_added(&mut self) {
        self.visit("vms");
        for (node, vm) in [("main/pve3", LONG), ("main/pve2", "web-1")] {
            self.browser.eval(&format!(
                "var list = document.querySelector('[name=node]'); list.value = {node:?}; \
                 list.dispatchEvent(new Event('input', {{ bubbles: true }}))"
            ));
            self.browser.awaits(&format!(
                "[...document.querySelectorAll('tbody a')].map(it => it.innerText).join() == {vm:?}"
            ));
        }
        self.browser.eval("var link = document.querySelector('tbody a'); link.focus()");
        let groups = "x: { vmid: 710, template: 900, nodes: [pve1], start: false }
  y: { vmid: 711, template: 900, nodes: [pve2], start: false }";
        self.bed.apply(&fleet("earlier", groups), &[]).ok();
        self.browser.sees("main", &["2 of 5 VMs"]);
        assert_eq!(self.browser.texts("[name=node] option")[1..3], ["main/pve1", "main/pve2"]);
        assert_eq!(self.browser.eval("document.querySelector('[name=node]').value"), "main/pve2");
        assert_eq!(self.browser.texts("tbody a"), ["y-1", "web-1"]);
        assert_eq!(self.browser.eval("document.activeElement == link && link.innerText"), "web-1");
    }

    fn pastes_a_hint_and_keeps_a_log_open(&mut self) {
        self.visit("vm?fleet=f&name=web-1");
        let open =
            "[...document.querySelectorAll('details[open] pre .muted')].map(it => it.innerText)";
        self.browser.eval(
            "[...document.querySelectorAll('summary')].slice(0, 2).forEach(it => it.click())",
        );
        let (chosen, tasks) = (self.browser.eval(open), self.browser.texts("summary").len());

        let commands = self.browser.texts("#failure .hint code");
        assert_eq!(commands, ["drover logs f/web-1", "drover retry f/web-1"]);
        let pasted = |command: &str| drover(&self.bed, command.strip_prefix("drover ").unwrap());
        pasted(&commands[0]).ok().says("it would not start");
        // The start fails once more, and so adds a log above the others. In a terminal it would ask first.
        pasted(&format!("{} --yes", commands[1])).exits(1).says("it would not start");

        self.browser
            .awaits(&format!("document.querySelectorAll('summary').length == {}", tasks + 1));
        assert_eq!(self.browser.eval(&format!("{open}.slice(1)")), chosen);
        assert_eq!(chosen.as_array().unwrap().len(), 1);
    }

    fn sees_each_outcome_stay_as_it_was(&mut self) {
        self.visit("applies?fleet=f");
        self.browser.sees("tbody", &["1 of 1 failed", "1 of 3 failed"]);
        let before = self.browser.texts("tbody tr");
        drover(&self.bed, "destroy f --yes").ok();
        self.browser.sees("tbody tr", &["destroy f", "done"]);
        let after = self.browser.texts("tbody tr");
        assert_eq!(after[1..], before);

        self.bed.without_coordinator(|| ());
        self.browser.awaits("document.getElementById('outage').textContent == ''");
        let history = drover(&self.bed, "history f --json").ok().json();
        assert_eq!(history["history"][0]["outcome"]["failed_names"][0], "web-1");
        drover(&self.bed, "history f").says("1 of 3 failed");
        // A page that was rendered before `drover ui` had reconnected has no rows.
        drover_e2e::eventually("the history", || {
            self.visit("applies?fleet=f");
            Some(self.browser.texts("tbody tr")).filter(|rows| !rows.is_empty())
        });
        assert_eq!(self.browser.texts("tbody tr"), after);
        self.browser.follow("apply f");
        self.browser
            .sees("main", &["1 of 3 failed", "web-1", "Where the time went", "since: 3 VMs"]);
    }

    fn is_told_of_each_agent_quorum_and_storage(&mut self) {
        self.visit("");
        self.browser.sees("#nodes", &["of 16G"]);
        let began = Instant::now();
        self.bed.fault(&["quorum", "lost"]);
        self.bed.fault(&["storage", "thick", "offline"]);
        self.browser.sees("#attention", &["Cluster main has no quorum", "storage thick"]);
        ["pve1", "pve2"].into_iter().for_each(|node| _ = self.bed.sandbox("kill", &[node]).ok());
        let agents = ["pve1", "pve2"].map(|node| format!("The agent on {node} is not connected"));
        self.browser
            .sees("#attention", &[&agents[0], &agents[1], "The state of 1 VM there is unknown"]);
        assert!(began.elapsed() < Duration::from_secs(25), "{:?}", began.elapsed());
    }

    fn is_told_when_drover_ui_is_suspended(&mut self) {
        kill(self.ui.pid(), Signal::SIGSTOP).unwrap();
        let began = Instant::now();
        self.browser.sees("#outage", &["Not live: `drover ui` does not answer"]);
        assert!(began.elapsed() < Duration::from_secs(10), "{:?}", began.elapsed());
        kill(self.ui.pid(), Signal::SIGCONT).unwrap();
        self.browser.awaits("document.getElementById('outage').textContent == ''");
    }
}
