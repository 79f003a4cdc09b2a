//! Running a fleet from day to day: hooks, restarts, scaling, expiry, quotas, and one VM without a file.
#![cfg(test)]

mod expiry;
mod first_vm;
mod hooks;
mod quotas;
mod rolling;
mod scaling;

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use drover_e2e::{Bed, Ran, eventually};
use serde_json::Value;

fn named_fleet(name: &str, groups: &str) -> String {
    format!(
        "version: 1\nfleet: {name}\ndefaults: {{template: 900, clone: full}}\ngroups:\n  {groups}\n"
    )
}

fn fleet(groups: &str) -> String {
    named_fleet("lab", groups)
}

fn drover(bed: &Bed, line: &str) -> Ran {
    bed.drover(&Vec::from_iter(line.split(' ')))
}

fn names(bed: &Bed) -> String {
    Vec::from_iter(bed.status().into_iter().map(|vm| vm.name)).join(" ")
}

fn script(bed: &Bed, name: &str, text: &str) -> PathBuf {
    let path = bed.write(name, text);
    fs::set_permissions(&path, fs::Permissions::from_mode(0o755)).unwrap();
    path
}

/// Notes its input. It waits for as long as the file `hold`, and fails if the file `fail`, has a pattern for `EVENT VM`.
const RECORDER: &str = r#"#!/bin/sh
cd "$1" && read -r input
printf '%s\n' "$input" >>calls
call=$(printf %s "$input" | sed 's/.*"event":"\([a-z_]*\)".*"name":"\([^"]*\)".*/\1 \2/')
echo "seen $call"
while echo "$call" | grep -qsEf hold; do echo $$ >waiting; sleep 0.05; done
if echo "$call" | grep -qsEf fail; then echo "the budget forbids it" >&2; exit 3; fi
"#;

const ALL_HOOKS: &str =
    "hooks: {after_create: note, before_stop: note, after_ready: note, before_delete: note}";

/// A cluster whose coordinator has the hook `note`, with these further settings.
fn with_recorder(options: &[&str], more: &str) -> Bed {
    let bed = Bed::with_template(options);
    let (program, folder) = (script(&bed, "recorder", RECORDER), bed.path(""));
    bed.without_coordinator(|| {
        bed.add_settings(&format!(
            "[hooks.note]\ncommand = [{program:?}, {folder:?}]\nfleets = ['lab']\n{more}"
        ))
    });
    bed
}

fn calls(bed: &Bed) -> Vec<Value> {
    let text = fs::read_to_string(bed.path("calls")).unwrap_or_default();
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// `EVENT VM CAUSE` for each call since the last time.
fn take_calls(bed: &Bed) -> Vec<String> {
    let words = |call: &Value| {
        [&call["event"], &call["vm"]["name"], &call["cause"]]
            .map(|it| it.as_str().unwrap())
            .join(" ")
    };
    let taken = calls(bed).iter().map(words).collect();
    bed.write("calls", "");
    taken
}

/// Gives the command, and returns the pid of the hook that then waits.
fn hold(bed: &Bed, pattern: &str, command: &str) -> u32 {
    bed.write("hold", pattern);
    drover(bed, &format!("{command} --yes --detach")).ok();
    waiting_hook(bed)
}

fn waiting_hook(bed: &Bed) -> u32 {
    _ = fs::remove_file(bed.path("waiting"));
    eventually("a hook that waits", || {
        fs::read_to_string(bed.path("waiting")).ok()?.trim().parse().ok()
    })
}

fn await_end_of(pid: u32) {
    eventually("the hook's end", || {
        drover_e2e::Site::stat(pid, 3).is_none_or(|it| it == "Z").then_some(())
    });
}
