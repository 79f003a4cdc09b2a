//! From one file to a running fleet, and back to nothing.

#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]

mod acceptance;
mod access;
mod certificates;
mod client;
mod fleets;
mod looking;
mod setup;
mod sources;
mod systemd;
mod templates;
mod text;
mod trust;

use drover_e2e::Bed;

/// A fleet named `f` of these groups.
fn fleet(groups: &str) -> String {
    format!("version: 1\nfleet: f\ngroups:\n  {groups}\n")
}

/// Every command run on any node so far, and whether it was preloaded.
fn commands(bed: &Bed) -> Vec<(Vec<String>, bool)> {
    let calls = bed.nodes().into_iter().flat_map(|node| bed.calls(&node));
    calls
        .map(|mut call| {
            (serde_json::from_value(call["argv"].take()).unwrap(), call["preloaded"] == true)
        })
        .collect()
}

/// Those that may change something.
fn writes(bed: &Bed) -> Vec<(Vec<String>, bool)> {
    let mut commands = commands(bed);
    commands.retain(|(argv, _)| {
        argv.get(1).is_some_and(|verb| !["list", "status", "config", "path"].contains(&&**verb))
    });
    commands
}
