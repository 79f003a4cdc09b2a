//! Removes what the run made, and only that.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use drover_agent::pve::config::Config;
use drover_agent::pve::process;
use drover_proto::Vmid;

use crate::qm::call;
use crate::site::Site;

const PATIENCE: Duration = Duration::from_secs(600);

/// Waits for what a contestant that worked in `folder` has left running.
pub async fn settle(site: &Site, folder: &Path) -> Result<()> {
    let (folder, deadline) = (folder.canonicalize()?, Instant::now() + PATIENCE);
    let works_there = |pid: i32| {
        std::fs::read_link(format!("/proc/{pid}/fd/2")).is_ok_and(|file| file.starts_with(&folder))
            || process::arguments(pid).iter().any(|arg| Path::new(arg).starts_with(&folder))
    };
    let has_task = || {
        site.node.active_tasks().iter().any(|task| {
            ["qmclone", "qmcreate", "resize"].contains(&task.kind.as_str())
                && task.id.parse().is_ok_and(|vmid| site.args.vmids.contains(vmid))
                && task.worker().is_alive()
        })
    };
    while process::all().any(|it| works_there(it.id.pid)) || has_task() {
        ensure!(Instant::now() < deadline, "work on VMIDs {} does not end", site.args.vmids);
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    Ok(())
}

/// Someone else may have taken a VMID since the range was found free, even for a clone of one of ours.
fn is_ours(run: &str, authorities: &[String], vmid: Vmid, config: &Config) -> bool {
    let marks = |line: &str| {
        let has = |field: String| line.split(' ').any(|it| it == field);
        has(format!("vmid={vmid}")) && authorities.iter().any(|ca| has(format!("ca={ca}")))
    };
    config.get("name").is_some_and(|name| name.starts_with(&format!("{run}-")))
        || config.description.lines().any(marks)
}

pub async fn all_but_the_template(site: &Site) -> Result<()> {
    sweep(site, Some(site.work.template)).await
}

pub async fn everything(site: &Site) -> Result<()> {
    sweep(site, None).await
}

async fn sweep(site: &Site, spared: Option<Vmid>) -> Result<()> {
    let mut ours = Vec::new();
    for vmid in site.node.own_vmids() {
        if site.args.vmids.contains(vmid)
            && Some(vmid) != spared
            && let Some(config) = site.node.config(vmid)?
            && is_ours(&site.run, &site.authorities.borrow(), vmid, &config)
        {
            ours.push((config.is_template(), std::cmp::Reverse(vmid)));
        }
    }
    // Clones go before their templates, and of those the later ones first.
    ours.sort();
    let mut troubles = String::new();
    for (_, std::cmp::Reverse(vmid)) in ours {
        if let Err(error) = site.preloaded.run(&call("qm", &[&"destroy", &vmid])).await {
            troubles += &format!("\nVM {vmid}: {error:#}");
        }
    }
    let left = site.occupants().await?.into_iter();
    let left = left.filter(|(vmid, _)| Some(*vmid) != spared.map(Vmid::get));
    let left = Vec::from_iter(left.map(|(_, what)| what));
    ensure!(
        left.is_empty(),
        "{} still holds {}: not known to be this run's, or not removable{troubles}",
        site.args.vmids,
        left.join(", ")
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_this_run_s_name_or_marker_makes_a_vm_ours() {
        let ours = |text: &str| {
            let config = Config::parse(text.as_bytes());
            is_ours("bench-1", &["c0ffee".into()], 104.try_into().unwrap(), &config)
        };
        assert!(ours("name: bench-1-3\n"));
        assert!(ours("#drover%3Av1 ca=c0ffee fleet= name=b vmid=104 id=1\nname: drover-base\n"));
        for stranger in [
            "name: bench-12-3\n",
            "name: Copy-of-VM-bench-1-template\n",
            "lock: create\n",
            "#drover%3Av1 ca=decade fleet=f name=b vmid=104 id=1\n",
            "#drover%3Av1 ca=c0ffee fleet=f name=b vmid=1040 id=1\n",
        ] {
            assert!(!ours(stranger), "{stranger}");
        }
    }
}
