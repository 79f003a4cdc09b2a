//! Applies a fleet file with another count for one group, and waits for the VMs.
//!
//! ```sh
//! cargo run --example scale -- FILE GROUP COUNT [CONSENT...]
//! ```
//!
//! The fleet file must refer to no local image, file or variable. Shrinking needs `delete`.

use std::process::ExitCode;

use anyhow::{Context, bail};
use drover_client::{
    Client, Consent, Consents, Health, Plan, Scope, Watch, WatchEvent, default_config_path, pb,
};

#[tokio::main]
async fn main() -> anyhow::Result<ExitCode> {
    let args = Vec::from_iter(std::env::args().skip(1));
    let [file, group, count, allow @ ..] = args.as_slice() else {
        bail!("usage: scale FILE GROUP COUNT [CONSENT...]");
    };
    let allow: Consents = allow
        .iter()
        .map(|name| name.parse().map(Consent::Known))
        .collect::<Result<_, _>>()
        .context("CONSENT is one of those that `drover apply --allow` takes")?;
    let source = pb::FleetSource {
        file_name: file.clone(),
        text: std::fs::read_to_string(file).with_context(|| format!("cannot read {file}"))?,
        counts: [(group.clone(), count.parse().context("COUNT must be a whole number")?)].into(),
        ..Default::default()
    };

    let client = Client::connect(&default_config_path().context("set DROVER_CONFIG")?).await?;
    let plan = Plan::new(&client, source).await?;
    // On a task of its own, as a service that scales several fleets would run it.
    let apply =
        async move { plan.apply(&allow, Scope::ThisPlan, |path| path.into(), |_| ()).await };
    let applied = tokio::spawn(apply).await??;

    let mut watch = Watch::new(&client, &applied.fleet);
    while let Some(event) = watch.next().await? {
        match event {
            WatchEvent::Updated(changes) => {
                changes.removed.iter().for_each(|vm| eprintln!("{} is gone", vm.name));
            }
            WatchEvent::Disconnected => eprintln!("lost the coordinator; trying again"),
            WatchEvent::Reconnected(_) | WatchEvent::Tick => {}
        }
    }

    let vms = watch.state().vms();
    for vm in &vms {
        println!("{} {}", vm.name, vm.phase());
    }
    let is_done = vms.iter().all(|vm| Health::of(vm) == Health::Healthy);
    Ok(if is_done { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
