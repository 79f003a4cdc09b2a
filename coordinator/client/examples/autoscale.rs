//! Brings a group that has `count: {min, max}` as near to a wanted size as its bounds allow, as an
//! autoscaler would, and waits for the VMs. It needs no fleet file.
//!
//! ```sh
//! cargo run --example autoscale -- FLEET GROUP SIZE [IDLE_VM...]
//! ```

use std::process::ExitCode;

use anyhow::{Context, bail};
use drover_client::{Allow, Client, Consent, Health, Scale, Watch, default_config_path, pb};

#[tokio::main]
async fn main() -> anyhow::Result<ExitCode> {
    let args = Vec::from_iter(std::env::args().skip(1));
    let [fleet, group, wanted, idle @ ..] = args.as_slice() else {
        bail!("usage: autoscale FLEET GROUP SIZE [IDLE_VM...]");
    };
    let wanted: u32 = wanted.parse().context("SIZE must be a whole number")?;
    let client = Client::connect(&default_config_path().context("set DROVER_CONFIG")?).await?;

    let request =
        pb::ScaleRequest { fleet: fleet.clone(), group: group.clone(), ..Default::default() };
    let now = Scale::plan(&client, request.clone()).await?.reply;
    let size = wanted.clamp(now.min, now.max);
    let surplus = now.vms_before.saturating_sub(size) as usize;
    let remove = idle.iter().take(surplus).cloned().collect();
    let scale =
        Scale::start(&client, pb::ScaleRequest { size: Some(size), remove, ..request }).await?;
    // Without `delete-data`, a VM with a `keep` disk is refused.
    scale.apply(&[Consent::Known(Allow::Delete)].into()).await?;

    let state = Watch::new(&client, &format!("{fleet}/{group}")).until_settled().await?;
    let vms = state.vms();
    vms.iter().for_each(|vm| println!("{} {}", vm.name, vm.phase()));
    let is_done =
        vms.len() == size as usize && vms.iter().all(|vm| Health::of(vm) == Health::Healthy);
    Ok(if is_done { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
