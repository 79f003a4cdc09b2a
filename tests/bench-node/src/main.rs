//! Gives drover and the other ways to fill a Proxmox VE node the same work, and compares the times.

mod agree;
mod ansible;
mod api;
mod calls;
mod contest;
mod qm;
mod replay;
mod report;
mod rig;
mod site;
mod sweep;
mod work;

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, value_parser};
use drover_acceptance::tally::{catch_signals, interrupted};
use drover_proto::VmidRange;

use contest::{Contestant, Scenario};
use report::Report;
use site::Site;

/// Times drover, the API, Ansible and qm at the same work on this Proxmox VE node. Run it as root
#[derive(Parser)]
#[command(name = "drover-bench-node", version)]
pub struct Args {
    /// This node's API, such as https://127.0.0.1:8006
    #[arg(long, value_name = "URL")]
    api: reqwest::Url,
    /// A file with an API token, as USER@REALM!NAME=SECRET [default: $PROXMOX_VE_API_TOKEN]
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// The certificates that vouch for the API
    #[arg(long, value_name = "FILE", default_value = "/etc/pve/pve-root-ca.pem")]
    ca: PathBuf,
    /// The storage to put disks on; it must have linked clones
    #[arg(long)]
    storage: String,
    /// Unused VMIDs, 4 more than --vms, such as 9900-9929; nothing outside them is touched
    #[arg(long, value_name = "FIRST-LAST")]
    vmids: VmidRange,
    /// The work to do
    #[arg(long, value_delimiter = ',', default_value = "clones,image")]
    scenarios: Vec<Scenario>,
    /// Who does it
    #[arg(
        long,
        value_delimiter = ',',
        default_value = "drover,drover-cold,drover-volume,drover-base,replay,api,ansible,qm4"
    )]
    contestants: Vec<Contestant>,
    /// How many VMs each makes
    #[arg(long, default_value_t = 20, value_parser = value_parser!(u8).range(1..=200))]
    vms: u8,
    /// A smaller number for Ansible and qm, whose times are then scaled up
    #[arg(long, value_name = "VMS", value_parser = value_parser!(u8).range(1..=200))]
    slow_vms: Option<u8>,
    /// How often each is timed; the median is shown
    #[arg(long, default_value_t = 1, value_parser = value_parser!(u8).range(1..))]
    repeats: u8,
    /// How much data the image holds
    #[arg(long, value_name = "MIB", default_value_t = 1024, value_parser = value_parser!(u16).range(1..=4000))]
    image_mib: u16,
    /// A storage with the content type `import`, to hold the image
    #[arg(long, value_name = "STORAGE", default_value = "local")]
    import_storage: String,
    /// The bridge for the VMs' NICs
    #[arg(long, default_value = "vmbr0")]
    bridge: String,
    /// The folder with drover and drover-agent [default: this program's]
    #[arg(long, value_name = "DIR")]
    programs: Option<PathBuf>,
    /// From an environment with the PyPI packages ansible, proxmoxer and requests
    #[arg(long, value_name = "PROGRAM", default_value = "ansible-playbook")]
    ansible_playbook: PathBuf,
    /// Where to keep passing files, among them two copies of the image
    #[arg(long, value_name = "DIR", default_value = "/var/tmp")]
    work_dir: PathBuf,
    /// Print one JSON document instead of the table
    #[arg(long)]
    json: bool,
}

/// A closed stderr must not stop the cleaning up.
pub fn note(line: &str) {
    let _ = writeln!(std::io::stderr(), "{line}");
}

async fn run(args: Args) -> ExitCode {
    let site = match Site::survey(args).await {
        Ok(site) => site,
        Err(error) => {
            note(&format!("error: {error:#}\nNothing was changed."));
            return ExitCode::from(2);
        }
    };
    let mut report = Report::new(&site);
    let measured = contest::run(&site, &mut report).await;
    let swept = sweep::everything(&site).await;
    let printed = report.print(site.args.json);
    let errors = Vec::from_iter([measured, swept, printed].into_iter().filter_map(Result::err));
    errors.iter().for_each(|error| note(&format!("error: {error:#}")));
    ExitCode::from(if interrupted() {
        130
    } else {
        u8::from(!errors.is_empty() || report.has_failures())
    })
}

fn main() -> Result<ExitCode> {
    let args = Args::parse();
    catch_signals()?;
    Ok(tokio::runtime::Runtime::new()?.block_on(run(args)))
}
