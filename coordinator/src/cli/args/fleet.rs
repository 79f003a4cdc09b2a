//! The options of the commands that work on fleets and VMs.

use std::ffi::OsString;
use std::ops::RangeInclusive;
use std::path::PathBuf;

use clap::builder::NonEmptyStringValueParser;
use clap::{Args, ValueEnum};
use drover_proto::{Allow, FleetName};

use super::values::{allow, count, fingerprint, target, vmids};

#[derive(Args)]
pub struct FleetFiles {
    /// The fleet file, or several, each merged over those before it; - is stdin
    #[arg(value_name = "FILE", required = true)]
    pub files: Vec<PathBuf>,
    #[command(flatten)]
    pub values: FleetValues,
}

#[derive(Args)]
pub struct FleetValues {
    /// Use this count instead of the file's
    #[arg(long = "count", value_name = "GROUP=N", value_parser = count)]
    pub counts: Vec<(String, u32)>,
    /// Give one of the file's `params` this value; may be repeated
    // Split later, since clap would quote a mistyped one, which may be a secret.
    #[arg(long, value_name = "NAME=VALUE")]
    pub set: Vec<OsString>,
}

#[derive(Args)]
pub struct PlanArgs {
    #[command(flatten)]
    pub fleet: FleetFiles,
    /// Exit 3 if anything would change
    #[arg(long)]
    pub check: bool,
    /// Save the plan for review and `apply --plan`; it holds no secret
    #[arg(long, value_name = "PLAN")]
    pub out: Option<PathBuf>,
    /// Only the actions of this group or VM, in which * and ? are wildcards; may be repeated
    #[arg(long = "target", value_name = "GROUP", value_delimiter = ',', value_parser = target)]
    pub targets: Vec<String>,
    /// Plan as `apply` would with these consents; only `delete-snapshots` changes the plan
    #[arg(long, value_name = "ACTIONS", value_delimiter = ',', value_parser = allow())]
    pub allow: Vec<Allow>,
}

#[derive(Args)]
pub struct ApplyArgs {
    /// The fleet file, or several, each merged over those before it; - is stdin
    #[arg(value_name = "FILE", required_unless_present = "plan")]
    pub files: Vec<PathBuf>,
    #[command(flatten)]
    pub values: FleetValues,
    #[command(flatten)]
    pub run: RunOptions,
    /// Apply exactly what `plan --out` saved, or nothing; FILE is then only for files that have moved, and --set for secrets
    #[arg(long, conflicts_with = "counts")]
    pub plan: Option<PathBuf>,
    /// Only the actions of this group or VM, in which * and ? are wildcards; may be repeated
    #[arg(long = "target", value_name = "GROUP", value_delimiter = ',', value_parser = target, conflicts_with = "plan")]
    pub targets: Vec<String>,
}

#[derive(Args)]
pub struct RunOptions {
    /// Do not ask
    #[arg(long, short)]
    pub yes: bool,
    /// Return once the coordinator has taken the work
    #[arg(long)]
    pub detach: bool,
    /// Consent to disruptive actions, separated by commas
    #[arg(long, value_name = "ACTIONS", value_delimiter = ',', value_parser = allow())]
    pub allow: Vec<Allow>,
}

#[derive(Args)]
pub struct OperationArgs {
    /// FLEET, FLEET/GROUP or FLEET/VM, in which * and ? are wildcards
    // An empty target means everything, which an unset shell variable must not ask for.
    #[arg(value_parser = target)]
    pub target: String,
    #[command(flatten)]
    pub run: RunOptions,
}

#[derive(Args)]
pub struct AdoptArgs {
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
pub enum InventoryFormat {
    Ansible,
    Ssh,
    Csv,
    Json,
}

#[derive(Args)]
pub struct RecoverArgs {
    #[command(flatten)]
    pub fleet: FleetFiles,
    /// Also recover the VMs of the lost coordinator with this CA fingerprint; may be repeated
    #[arg(long, value_name = "CA", value_parser = fingerprint)]
    pub from: Vec<String>,
    /// Only show what would be recovered
    #[arg(long)]
    pub dry_run: bool,
    /// Do not ask
    #[arg(long, short)]
    pub yes: bool,
}
