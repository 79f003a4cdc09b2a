//! A real agent with nothing to do but watch its running VMs.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Result;
use drover_proto::Size;

use crate::Options;
use crate::figures::Figure::{Memory, Percent};
use crate::figures::Figures;
use crate::programs::{Sandbox, count};

pub fn measure(options: &Options, dir: &Path, figures: &mut Figures) -> Result<()> {
    let Options { idle_vms: vms, idle_seconds: seconds, .. } = options;
    figures.heading(&format!(
        "An idle agent with {vms} running VMs, over {seconds} s, launcher aside"
    ));
    let memory = format!("{}G", vms.get().saturating_add(8));
    let sandbox = Sandbox::up(dir, &["--cores", &vms.to_string(), "--memory", &memory])?;
    let operator = &sandbox.operator;
    operator.make_small_image()?;
    let group =
        format!("count: {vms}, image: ./disk.qcow2, storage: local-lvm, cores: 1, memory: 1G");
    operator.apply(&format!("version: 1\nfleet: idle\ngroups:\n  vm: {{ {group} }}\n"), "Ready")?;

    let agent = sandbox.process("pve1")?;
    let (began, before) = (Instant::now(), agent.cpu_time()?);
    std::thread::sleep(Duration::from_secs(seconds.get().into()));
    let share = (agent.cpu_time()? - before).div_duration_f64(began.elapsed());
    figures.at_most("resident memory", Memory(agent.resident()?), Memory(Size::from_mib(30)));
    figures.at_most("share of one core", Percent(share * 100.0), Percent(0.5));
    let ready = count(&operator.json(&["status"])?["vms"], "phase", "Ready");
    figures.all("VMs still Ready", ready, vms.get().try_into()?);
    Ok(())
}
