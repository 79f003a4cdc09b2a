//! `drover scale` by one VM on a real agent's node, while the coordinator also carries the crowd's fleet.

use std::collections::HashMap;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::Options;
use crate::crowd::Crowd;
use crate::figures::Figure::Time;
use crate::figures::{Figures, median, timed};
use crate::programs::{Sandbox, count};

const RUNS: usize = 15;
/// Lets the coordinator and the node finish with the last command.
const BETWEEN_RUNS: Duration = Duration::from_millis(500);

const FLEET: &str = "version: 1
fleet: ci
cluster: main
networks: { lan: { bridge: vmbr0, subnet: 192.0.2.0/24, range: 192.0.2.10-192.0.2.99 } }
groups:
  runner: { count: { min: 1, max: 80 }, image: ./disk.qcow2, storage: local-lvm, memory: 1G, networks: [lan] }
";

/// How long the `qm` commands in this part of the agent's log ran. Those of one VM follow each other.
fn time_in_qm(log: &str) -> Result<Duration> {
    let (mut began, mut total) = (HashMap::new(), 0);
    for (_, entry) in log.lines().filter_map(|line| line.split_once("call ")) {
        let Some((what @ ("began" | "ended"), json)) = entry.split_once(' ') else { continue };
        let call: Value = serde_json::from_str(json)?;
        let (id, us) = (call["id"].to_string(), call["us"].as_u64().context("a call has no time")?);
        if what == "ended" {
            total += began.remove(&id).map_or(0, |began| us.saturating_sub(began));
        } else if call["program"] == "qm" {
            began.insert(id, us);
        }
    }
    ensure!(total > 0, "the agent's log shows no `qm` command");
    Ok(Duration::from_micros(total))
}

pub fn measure(options: &Options, dir: &Path, figures: &mut Figures) -> Result<()> {
    let Options { vms, nodes, .. } = options;
    figures.heading(&format!(
        "`drover scale` by one VM, beside {vms} VMs on {nodes} nodes; medians of {RUNS}"
    ));
    let (crowd, sandbox) = (Crowd::new(options)?, Sandbox::up(dir, &[])?);
    let operator = &sandbox.operator;
    operator.make_small_image()?;
    operator.apply(FLEET, "Ready")?;
    // The whole command, and what of it was not `qm`.
    let grow = || {
        let (mut wholes, mut rests) = (Vec::new(), Vec::new());
        for size in 2..=RUNS + 1 {
            std::thread::sleep(BETWEEN_RUNS);
            let logged = sandbox.agent_log()?.len();
            let (reply, took) =
                timed(|| operator.json(&["scale", "ci/runner", &size.to_string(), "--yes"]))?;
            ensure!(
                count(&reply["vms"], "phase", "Ready") == size,
                "the group has not grown to {size}"
            );
            rests.push(took.saturating_sub(time_in_qm(&sandbox.agent_log()?[logged..])?));
            wholes.push(took);
        }
        // The node's survey grows with its VMs, so both rounds begin with one.
        operator.json(&["scale", "ci/runner", "1", "--allow", "delete", "--yes"])?;
        Ok((wholes, rests))
    };
    figures.note("beyond its qm calls, with no other VMs", Time(median(grow()?.1)));

    crowd.join(operator)?;
    figures.all("other VMs Ready", operator.apply(&crowd.fleet(), "Ready")?, vms.get().try_into()?);
    let (wholes, rests) = grow()?;
    figures.note("the command, from start to exit", Time(median(wholes)));
    figures.at_most(
        "beyond its qm calls",
        Time(median(rests.clone())),
        Time(Duration::from_millis(100)),
    );
    figures.note("  slowest", Time(rests.into_iter().max().unwrap_or_default()));
    Ok(())
}
