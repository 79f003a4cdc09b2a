//! drover's calls without drover: no plan, journal, checks or reports.

use anyhow::{Context, Result};
use drover_agent::pve::call::Call;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;

use crate::calls::{Calls, Logged};
use crate::site::Site;
use crate::work::go_on;

/// Each call begins as soon as those it needs have ended, with as many at once as drover had at most.
pub async fn run(site: &Site, calls: &Calls) -> Result<()> {
    let (at_once, Calls(calls)) = (calls.most_at_once(), calls);
    let needs = calls.iter().enumerate().map(|(index, call)| {
        (index, Vec::from_iter((0..index).filter(|&earlier| call.needs(&calls[earlier]))))
    });
    let (mut waiting, mut done) = (Vec::from_iter(needs), vec![false; calls.len()]);
    let (mut running, mut outcome) = (FuturesUnordered::new(), Ok(()));
    loop {
        outcome = outcome.and_then(|()| go_on());
        while outcome.is_ok()
            && running.len() < at_once
            && let Some(ready) =
                waiting.iter().position(|(_, needs)| needs.iter().all(|&it| done[it]))
        {
            let (index, _) = waiting.remove(ready);
            running.push(async move { (index, repeat(site, &calls[index]).await) });
        }
        let Some((index, result)) = running.next().await else { return outcome };
        done[index] = true;
        outcome = outcome.and(result);
    }
}

async fn repeat(site: &Site, logged: &Logged) -> Result<()> {
    let mut args = logged.args.clone();
    // This time the VM has another UUID, and so its config another digest.
    if let Some(digest) = args.iter_mut().skip_while(|arg| *arg != "--digest").nth(1) {
        let vmid = logged.subject().context("a call has a digest but no VM")?;
        *digest = site.node.config(vmid)?.with_context(|| format!("VM {vmid} is gone"))?.digest;
    }
    let (program, ssh_keys) = (logged.program.clone().leak(), logged.ssh_keys.clone());
    site.preloaded.run(&Call { program, args, ssh_keys, ..Call::default() }).await.map(drop)
}
