//! What can be typed.

use std::net::SocketAddr;
use std::ops::RangeInclusive;
use std::path::PathBuf;

use clap::builder::NonEmptyStringValueParser;
use clap::{Args, Parser, Subcommand, ValueEnum, value_parser};
use drover_proto::{FleetName, Vmid};

pub const STATE_DIR: &str = "/var/lib/drover";

const EXIT_CODES: &str = "Exit codes: 0 done; 1 a VM or the operation failed; 2 bad usage or a refused \
file; 3 `plan --check` found changes; 4 coordinator unreachable; 5 consent missing or the fleet is busy.";

/// Provisions fleets of VMs on Proxmox VE from one file
#[derive(Parser)]
#[command(name = "drover", version, after_help = EXIT_CODES)]
pub struct Cli {
    /// The coordinator's address and your certificate [default: ~/.config/drover/config.toml]
    #[arg(long, global = true, value_name = "FILE", help_heading = "Common options")]
    pub config: Option<PathBuf>,
    /// Print JSON on stdout, errors too
    #[arg(long, global = true, help_heading = "Common options")]
    pub json: bool,
    /// List every VM instead of folding long lists by group
    #[arg(long, global = true, help_heading = "Common options")]
    pub all: bool,
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Check a fleet file without a coordinator
    Validate(FleetFile),
    /// Check a fleet file against the clusters and show what would change
    Plan {
        #[command(flatten)]
        file: FleetFile,
        /// Exit 3 if anything would change
        #[arg(long)]
        check: bool,
        /// Save the plan for review and `apply --plan`; it holds no secret
        #[arg(long, value_name = "PLAN")]
        out: Option<PathBuf>,
        /// Plan as `apply` would with these consents; only `delete-snapshots` changes the plan
        #[arg(long, value_name = "ACTIONS", value_delimiter = ',', value_parser = CONSENTS)]
        allow: Vec<String>,
    },
    /// Bring the clusters to what a fleet file says, with live progress
    Apply {
        /// The fleet file
        #[arg(required_unless_present = "plan")]
        file: Option<PathBuf>,
        /// Use this count instead of the file's
        #[arg(long = "count", value_name = "GROUP=N", value_parser = count)]
        counts: Vec<(String, u32)>,
        #[command(flatten)]
        consent: Consent,
        /// Apply exactly what `plan --out` saved, or nothing; FILE is then only for one that has moved
        #[arg(long, conflicts_with = "counts")]
        plan: Option<PathBuf>,
    },
    /// Show the state of VMs
    Status {
        /// FLEET, FLEET/GROUP or FLEET/VM [default: everything]
        target: Option<String>,
    },
    /// Follow work until it ends
    Watch {
        /// FLEET, FLEET/GROUP or FLEET/VM [default: everything]
        target: Option<String>,
    },
    /// Print the Proxmox task logs of a VM
    Logs {
        /// FLEET/VM, or a name or VMID that only one VM has
        #[arg(value_parser = NonEmptyStringValueParser::new())]
        vm: String,
    },
    /// Say why a VM is on its node, what it waits for, or why it failed
    Explain {
        /// FLEET/VM, or a name or VMID that only one VM has
        #[arg(value_parser = NonEmptyStringValueParser::new())]
        vm: String,
    },
    /// Carry on with VMs that failed
    Retry(Act),
    /// End work on VMs and undo what is half made
    Cancel(Act),
    /// Delete VMs and their disks
    Destroy(Act),
    /// Give VMs fresh system disks, keeping VMID, node, name, address and kept data disks
    Replace(Act),
    /// Start VMs
    Start(Act),
    /// Shut VMs down, until `start`
    Stop(Act),
    /// Take existing VMs under management, untouched, and print their fleet file
    Adopt(Adopt),
    /// Stop managing VMs and leave them running
    Release(Act),
    /// List VMs for Ansible, ssh, a spreadsheet or a script
    Inventory {
        /// FLEET, FLEET/GROUP or FLEET/VM [default: everything]
        #[arg(value_parser = target)]
        target: Option<String>,
        #[arg(long, value_enum, default_value = "ansible")]
        format: Format,
    },
    /// Serve a live, read-only page of the fleets to your browser
    Ui(super::ui::Options),
    /// Show who did what, and when
    History {
        /// One fleet, which may be gone [default: all]
        fleet: Option<String>,
        /// How many of the latest commands
        #[arg(long, default_value_t = 50, value_parser = value_parser!(u32).range(1..=1000))]
        limit: u32,
    },
    /// Show each node's capacity, storages and templates
    Nodes,
    /// Cordon, uncordon or remove a node
    #[command(subcommand)]
    Node(NodeCommand),
    /// List, prune or update images, base templates and replicas
    #[command(subcommand)]
    Image(ImageCommand),
    /// Check certificates, clocks, quorum and storages; list stale locks and orphan disks
    Doctor {
        /// Clear what drover itself left behind
        #[arg(long)]
        fix: bool,
    },
    /// Print the JSON Schema of fleet files
    Schema,
    /// Make the coordinator's CA and the first operator, and start it
    Init(Init),
    /// Run the coordinator
    Serve {
        /// The coordinator's state
        #[arg(long, default_value = STATE_DIR)]
        dir: PathBuf,
        /// A postgres:// URL, or `sqlite` [default: DROVER_STORE, then `store` in coordinator.toml]
        #[arg(long, value_name = "URL")]
        store: Option<String>,
    },
    /// Move the coordinator's store between SQLite and PostgreSQL
    #[command(subcommand)]
    Store(super::standby::StoreCommand),
    /// List standby coordinators, or set one up
    #[command(subcommand)]
    Standby(super::standby::StandbyCommand),
    /// Make a token that lets nodes join, and show the line to paste there
    Token(super::admin::Token),
    /// Add, list or revoke operators, and renew or rescue your own access
    #[command(subcommand)]
    Operator(super::operator::OperatorCommand),
    /// Save the coordinator's store, CA, secrets and settings in one file, while it runs
    Backup(super::backup::Backup),
    /// Bring a coordinator back from a backup
    Restore(super::backup::Restore),
    /// Take a fleet's VMs up again from their markers, after the store is lost or set back
    Recover(super::recover::Recover),
}

#[derive(Args)]
pub struct FleetFile {
    /// The fleet file
    pub file: PathBuf,
    /// Use this count instead of the file's
    #[arg(long = "count", value_name = "GROUP=N", value_parser = count)]
    pub counts: Vec<(String, u32)>,
}

const CONSENTS: [&str; 5] = ["restart", "replace", "delete", "delete-data", "delete-snapshots"];

#[derive(Args, Default)]
pub struct Consent {
    /// Do not ask
    #[arg(long, short)]
    pub yes: bool,
    /// Return once the coordinator has taken the work
    #[arg(long)]
    pub detach: bool,
    /// Consent to disruptive actions, separated by commas
    #[arg(
        long,
        value_name = "ACTIONS",
        value_delimiter = ',',
        value_parser = CONSENTS
    )]
    pub allow: Vec<String>,
}

#[derive(Args)]
pub struct Act {
    /// FLEET, FLEET/GROUP or FLEET/VM
    // An empty target means everything, which an unset shell variable must not ask for.
    #[arg(value_parser = target)]
    pub target: String,
    #[command(flatten)]
    pub consent: Consent,
}

#[derive(Args)]
pub struct Adopt {
    /// The name of the new fleet
    #[arg(long, value_name = "NAME")]
    pub fleet: FleetName,
    #[command(flatten)]
    pub selectors: Selectors,
    /// Needed only when several clusters have joined
    #[arg(long)]
    pub cluster: Option<String>,
    /// Write the fleet file here instead of to stdout; it must not exist
    #[arg(long, value_name = "FILE")]
    pub out: Option<PathBuf>,
    /// Only give the fleet file and show its plan
    #[arg(long)]
    pub dry_run: bool,
    /// Do not ask
    #[arg(long, short)]
    pub yes: bool,
    /// Return once the coordinator has taken the work
    #[arg(long)]
    pub detach: bool,
}

/// A VM must match one value of each option that is given.
#[derive(Args, Default)]
#[group(required = true, multiple = true)]
pub struct Selectors {
    /// VMs with these VMIDs, such as 100,200-210
    #[arg(long = "vmid", value_name = "VMIDS", value_delimiter = ',', value_parser = vmids)]
    pub vmids: Vec<RangeInclusive<u32>>,
    /// VMs with such a name, in which * and ? are wildcards
    #[arg(long = "name", value_name = "PATTERN", value_parser = NonEmptyStringValueParser::new())]
    pub names: Vec<String>,
    /// VMs with this tag
    #[arg(long = "tag", value_name = "TAG", value_parser = NonEmptyStringValueParser::new())]
    pub tags: Vec<String>,
    /// VMs in this pool
    #[arg(long = "pool", value_name = "POOL", value_parser = NonEmptyStringValueParser::new())]
    pub pools: Vec<String>,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Format {
    Ansible,
    Ssh,
    Csv,
    Json,
}

#[derive(Args)]
pub struct Init {
    /// Where the coordinator keeps its state
    #[arg(long, default_value = STATE_DIR)]
    pub dir: PathBuf,
    /// Where the coordinator listens
    #[arg(long, default_value = "0.0.0.0:7443", value_name = "IP:PORT")]
    pub listen: SocketAddr,
    /// Where nodes and operators reach it; may be repeated [default: this machine's]
    #[arg(long = "address", value_name = "HOST:PORT", value_parser = address)]
    pub addresses: Vec<String>,
    /// The first operator's name
    #[arg(long, default_value = "admin", value_name = "NAME")]
    pub operator: String,
    #[command(flatten)]
    pub setup: super::setup::Setup,
}

#[derive(Subcommand)]
pub enum NodeCommand {
    /// Place no new VMs on a node
    Cordon {
        /// NODE or CLUSTER/NODE
        node: String,
    },
    /// Place new VMs on a node again
    Uncordon {
        /// NODE or CLUSTER/NODE
        node: String,
    },
    /// Shut a node's agent out at once, and keep its VMs on record
    Revoke {
        /// NODE or CLUSTER/NODE
        node: String,
    },
    /// Forget a node
    Remove {
        /// NODE or CLUSTER/NODE
        node: String,
        /// Also forget the VMs recorded there; they are not touched
        #[arg(long)]
        force: bool,
    },
}

#[derive(Subcommand)]
pub enum ImageCommand {
    /// Show stored images, base templates and replicas, and what uses them
    List,
    /// Remove those that nothing uses
    Prune {
        /// Only those with these names or ids
        #[arg(value_name = "NAME")]
        names: Vec<String>,
        /// Do not ask
        #[arg(long, short)]
        yes: bool,
        /// Only show what would go
        #[arg(long)]
        dry_run: bool,
    },
    /// Forget which bytes a URL gave, so the next apply downloads it again
    Update {
        /// Only these image names or URLs
        #[arg(value_name = "NAME")]
        names: Vec<String>,
    },
}

fn target(text: &str) -> Result<String, &'static str> {
    let whole = text.split('/').all(|part| !part.trim().is_empty());
    whole.then(|| text.to_owned()).ok_or("write FLEET, FLEET/GROUP or FLEET/VM")
}

fn vmids(text: &str) -> Result<RangeInclusive<u32>, &'static str> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    let vmid = |text: &str| Some(Vmid::try_from(text.trim().parse::<u32>().ok()?).ok()?.get());
    (vmid(first).zip(vmid(last)).map(|(first, last)| first..=last))
        .filter(|range| !range.is_empty())
        .ok_or("write VMIDs from 100 up and rising ranges, as in 100,200-210")
}

fn count(text: &str) -> Result<(String, u32), &'static str> {
    text.split_once('=')
        .filter(|(group, _)| !group.is_empty())
        .and_then(|(group, number)| Some((group.to_owned(), number.parse().ok()?)))
        .ok_or("write a group and a whole number, as in web=6")
}

fn address(text: &str) -> Result<String, &'static str> {
    let is_name = |host: &str| {
        !host.is_empty() && host.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c))
    };
    let named = text
        .rsplit_once(':')
        .is_some_and(|(host, port)| is_name(host) && port.parse::<u16>().is_ok());
    (named || text.parse::<SocketAddr>().is_ok())
        .then(|| text.to_owned())
        .ok_or("write a host and a port, as in drover.example.com:7443 or [2001:db8::1]:7443")
}

pub fn seconds(text: &str) -> Result<u32, &'static str> {
    let days_are_24_hours = jiff::SpanRelativeTo::days_are_24_hours();
    text.parse::<jiff::Span>()
        .and_then(|span| span.to_duration(days_are_24_hours))
        .ok()
        .and_then(|duration| u32::try_from(duration.as_secs()).ok())
        .filter(|seconds| *seconds > 0)
        .ok_or("write a number and a unit, such as 30m, 1h or 2d")
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    #[test]
    fn the_definitions_agree_with_each_other() {
        Cli::command().debug_assert();
    }

    #[test]
    fn a_lifetime_has_a_unit_and_is_positive() {
        assert_eq!(["90s", "1h30m", "2d"].map(seconds), [Ok(90), Ok(5400), Ok(172_800)]);
        for bad in ["", "60", "0s", "-1h", "999999d", "soon"] {
            assert!(seconds(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn a_target_with_an_empty_part_is_refused() {
        assert!(["", " ", "/", "prod/", "/web"].iter().all(|bad| target(bad).is_err()));
        assert_eq!(target("prod/web").as_deref(), Ok("prod/web"));
    }

    #[test]
    fn vmids_come_alone_or_as_rising_ranges() {
        assert_eq!(["100", " 200-210"].map(vmids), [Ok(100..=100), Ok(200..=210)]);
        for bad in ["", "99", "210-200", "100-", "-100", "100-200-300", "web", "4294967296"] {
            assert!(vmids(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn an_address_needs_its_port() {
        assert!(["pve1:7443", "127.0.0.1:1", "[::1]:7443"].iter().all(|ok| address(ok).is_ok()));
        for bad in ["pve1", "::1", ":7443", "https://pve1:7443", "pve1:70000"] {
            assert!(address(bad).is_err(), "{bad}");
        }
    }
}
