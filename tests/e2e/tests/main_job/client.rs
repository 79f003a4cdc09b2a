//! The client library's example, and what the command logs without a terminal.

use std::process::{Command, Stdio};

use drover_e2e::{Bed, Ran};

use crate::fleet;

fn with_template() -> Bed {
    let bed = Bed::up(&["--nodes", "1"]);
    bed.qm("pve1", &["create", "9000", "--name", "base", "--scsi0", "local-lvm:1"]).ok();
    bed.qm("pve1", &["template", "9000"]).ok();
    bed.write("fleet.yaml", fleet("web: { template: base, ready: started }"));
    bed
}

fn scale(bed: &Bed, args: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_drover-client-example"));
    command.arg(bed.path("fleet.yaml")).args(args);
    command.env("DROVER_CONFIG", bed.dir().join("drover.toml"));
    command
}

#[test]
fn the_example_grows_a_group_and_shrinks_it_only_with_consent() {
    let bed = with_template();
    let run = |args| Ran::of(&mut scale(&bed, args));
    let grown = run(&["web", "2"]).ok();
    assert_eq!((&*grown.stdout, &*grown.stderr), ("web-1 Ready\nweb-2 Ready\n", ""));

    run(&["web", "1"]).exits(1).says("this needs consent to delete");
    run(&["db", "1"]).exits(1).says("the fleet file was refused");
    assert_eq!(bed.status().len(), 2);

    assert_eq!(run(&["web", "1", "delete"]).ok().stdout, "web-1 Ready\n");
    assert_eq!(bed.guests().len(), 2, "the template and web-1");
}

#[test]
fn the_example_waits_across_a_restart_of_the_coordinator() {
    let bed = with_template();
    bed.fault(&["pause", "clone", "end"]);
    let mut example = scale(&bed, &["web", "1"]);
    let example = example.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    bed.fault(&["wait", "clone", "end"]);
    bed.sandbox("kill", &["coordinator"]).ok();
    bed.fault(&["resume", "clone", "end"]);
    bed.sandbox("start", &["coordinator"]).ok();
    let ran = Ran::from(example.wait_with_output().unwrap()).ok().says("lost the coordinator");
    assert_eq!(ran.stdout, "web-1 Ready\n");
}

#[test]
fn an_apply_logs_summaries_and_with_all_every_vm() {
    let bed = with_template();
    let apply = |more: &[&str]| {
        let ran = bed.drover(&[&["apply", "fleet.yaml", "--yes"], more].concat()).ok();
        Vec::from_iter(ran.stderr.lines().filter(|line| line.starts_with('[')).map(str::to_owned))
    };
    let began = std::time::Instant::now();
    let summaries = apply(&["--count", "web=6"]);
    assert!(summaries.len() as u64 <= 1 + began.elapsed().as_secs() / 5, "{summaries:#?}");

    let events = apply(&["--count", "web=8", "--all"]);
    for ready in ["web-7 on pve1: Ready", "web-8 on pve1: Ready"] {
        assert!(events.iter().any(|line| line.contains(ready)), "{events:#?}");
    }
}
