//! Runs drover's main job on a joined cluster, inside a spare range of VMIDs, and checks the result
//! with Proxmox's own tools.

mod bake;
mod clones;
mod devices;
mod erasing;
mod image;
mod life;
mod preset;
mod site;
mod starts;
mod teardown;

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use drover_acceptance::{config, drover, proxmox, samples, tally};
use drover_proto::VmidRange;

use site::Site;
use tally::Tally;
use teardown::Made;

type Story = fn(&Site, &mut Tally, &mut Made);

const STORIES: [(&str, Story); 8] = [
    // First, while the node has most room.
    ("presets", preset::run),
    ("baking", bake::run),
    ("images", image::run),
    ("a VM's life", life::run),
    ("templates", clones::run),
    ("erasing", erasing::run),
    ("devices", devices::run),
    ("starts", starts::run),
];

/// Runs drover's main job on a joined cluster, checks it with qm and pvesm, and cleans up
#[derive(Parser)]
#[command(name = "drover-acceptance", version)]
pub struct Args {
    /// The storage to put disks on
    #[arg(long)]
    storage: String,
    /// At least 16 unused VMIDs, and 36 to check presets, such as 9900-9939; nothing outside them is touched
    #[arg(long, value_name = "FIRST-LAST")]
    vmids: VmidRange,
    /// drover's config file [default: as for drover]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Needed when several clusters have joined
    #[arg(long)]
    cluster: Option<String>,
    /// The bridge for the VMs' NICs
    #[arg(long, default_value = "vmbr0")]
    bridge: String,
    /// A Linux cloud image of under 16G to use instead of a small made-up one, and to bake from
    #[arg(long, value_name = "FILE")]
    image: Option<PathBuf>,
    /// Start no VM
    #[arg(long)]
    no_start: bool,
    /// A second storage, to move one small VM's disks to and back
    #[arg(long, value_name = "ID")]
    other_storage: Option<String>,
    /// Put one VM under HA for a moment, with a rule. It needs shared storage, and arms the nodes' watchdogs
    #[arg(long)]
    ha: bool,
    /// Also compare what a plan refuses with what `qm` does, on 30 configs of one VM that is never started
    #[arg(long)]
    starts: bool,
    /// Check only these subjects, separated by commas
    #[arg(long, value_name = "SUBJECTS", value_delimiter = ',', value_parser = STORIES.map(|it| it.0))]
    only: Vec<String>,
    /// What runs a command as root on {node}, without prompting [default: nothing for this machine,
    /// and SSH as Proxmox itself uses it for others]
    #[arg(long, value_name = "PREFIX")]
    run: Option<String>,
}

fn main() -> ExitCode {
    if let Some(exit) = drover_proto::manual::write_if_asked::<Args>() {
        return exit;
    }
    let site = match Site::survey(Args::parse()).and_then(|site| {
        tally::catch_signals()?;
        Ok(site)
    }) {
        Ok(site) => site,
        Err(error) => {
            let _ = writeln!(std::io::stderr(), "error: {error:#}\nNothing was changed.");
            return ExitCode::from(2);
        }
    };
    let (mut tally, mut made) = (Tally::default(), Made::default());
    tally::say(&format!(
        "Run {} on cluster {} ({}), storage {}, VMIDs {}",
        site.run,
        site.cluster,
        site.nodes.join(", "),
        site.args.storage,
        site.args.vmids
    ));
    tally.begin("bystander");
    if tally.check("a bystander VM is made with qm", clones::bystander(&site, &mut made)).is_some()
    {
        let only = &site.args.only;
        let chosen = STORIES
            .into_iter()
            .filter(|it| only.is_empty() || only.iter().any(|name| name == it.0));
        for (subject, story) in chosen.take_while(|_| !tally::interrupted()) {
            tally.begin(subject);
            story(&site, &mut tally, &mut made);
            // The next story has its VMIDs and its share of the node.
            teardown::fleets(&site, &mut tally, &mut made);
        }
    }
    tally.begin("cleaning up");
    teardown::run(&site, &mut tally, &mut made);
    tally::say("");
    tally::say("For a bug report; it has no names or addresses:");
    site.facts().into_iter().chain(tally.results()).for_each(|it| tally::say(&format!("  {it}")));
    tally.close()
}
