//! What `drover replace` costs the coordinator and the agent, for a fleet and for a tenth of it.

use std::path::Path;
use std::time::Duration;

use anyhow::{Result, ensure};

use crate::Options;
use crate::figures::Figure::{Ratio, Time};
use crate::figures::{Figures, timed};
use crate::programs::{Sandbox, count};

const PROGRAMS: [(&str, &str); 2] = [("coordinator", "the coordinator"), ("pve1", "the agent")];

/// The processor time of each of `PROGRAMS`, and how long the command took.
fn replace(vms: u32, dir: &Path) -> Result<(Vec<Duration>, Duration)> {
    let dir = tempfile::tempdir_in(dir)?;
    let memory = format!("{}G", vms.saturating_add(8));
    let sandbox = Sandbox::up(dir.path(), &["--cores", &vms.to_string(), "--memory", &memory])?;
    let operator = &sandbox.operator;
    operator.make_small_image()?;
    let group = format!(
        "count: {vms}, image: ./disk.qcow2, storage: local-lvm, cores: 1, start: false, memory: 1G"
    );
    operator
        .apply(&format!("version: 1\nfleet: many\ngroups:\n  vm: {{ {group} }}\n"), "Stopped")?;

    let used = || {
        PROGRAMS
            .iter()
            .map(|(name, _)| sandbox.process(name)?.cpu_time())
            .collect::<Result<Vec<_>>>()
    };
    let before = used()?;
    let (replaced, took) = timed(|| operator.json(&["replace", "many", "--yes"]))?;
    ensure!(count(&replaced["vms"], "phase", "Stopped") == vms as usize, "not all were replaced");
    Ok((
        used()?.iter().zip(before).map(|(after, before)| after.saturating_sub(before)).collect(),
        took,
    ))
}

pub fn measure(options: &Options, dir: &Path, figures: &mut Figures) -> Result<()> {
    let (many, few) = (options.replace_vms.get(), options.replace_vms.get().div_ceil(10));
    figures.heading(&format!(
        "`drover replace` of {many} stopped VMs on a sandbox node, against {few}"
    ));
    let ((of_few, few_took), (of_many, many_took)) = (replace(few, dir)?, replace(many, dir)?);
    figures.note(&format!("the command, {few} VMs"), Time(few_took));
    figures.note(&format!("the command, {many} VMs"), Time(many_took));
    for ((_, who), (of_few, of_many)) in PROGRAMS.iter().zip(of_few.into_iter().zip(of_many)) {
        figures.note(&format!("processor time of {who}, {few} VMs"), Time(of_few));
        figures.note(&format!("  {many} VMs"), Time(of_many));
        figures.at_most("  their ratio", Ratio(of_many.div_duration_f64(of_few)), Ratio(12.0));
    }
    Ok(())
}
