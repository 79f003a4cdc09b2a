//! The options of the commands that set up and run coordinators, nodes, images and operators.

use std::net::SocketAddr;
use std::path::PathBuf;

use clap::{Args, Subcommand, value_parser};

use super::fleet::{FleetValues, RunOptions};
use super::moves::{DrainArgs, LostArgs, UncordonArgs};
use super::values::{address, operator_name, seconds};

pub const STATE_DIR: &str = "/var/lib/drover";

#[derive(Args)]
pub struct StateDir {
    /// The coordinator's state
    #[arg(long, default_value = STATE_DIR)]
    pub dir: PathBuf,
}

#[derive(Args)]
pub struct InitArgs {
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
    /// Also enrol this Proxmox VE node: all that a single host needs. May be run again
    #[arg(long)]
    pub local: bool,
    /// With --local: the node's file system [default: /]
    #[arg(long, value_name = "DIR", requires = "local")]
    pub root: Option<PathBuf>,
    /// Do not enable and start the systemd units
    #[arg(long)]
    pub no_start: bool,
}

#[derive(Args)]
pub struct NodeArg {
    /// NODE or CLUSTER/NODE
    pub node: String,
}

#[derive(Subcommand)]
pub enum NodeCommand {
    /// Place no new VMs on a node
    Cordon(NodeArg),
    /// Cordon a node, and move drover's VMs off it
    Drain(DrainArgs),
    /// Place new VMs on a node again
    Uncordon(UncordonArgs),
    /// Recover the VMs of a node that is gone for good
    Lost(LostArgs),
    /// Revoke a node's certificate at once, and keep its VMs on record
    Revoke(NodeArg),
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
    /// Bake an image of a fleet file now; no VM of the fleet is touched
    Bake(BakeArgs),
    /// Remove those that nothing uses
    Prune {
        /// Only those with these names or ids
        #[arg(value_name = "NAME")]
        names: Vec<String>,
        /// Do not ask
        #[arg(long, short)]
        yes: bool,
        /// Only show what would be removed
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

#[derive(Args)]
pub struct BakeArgs {
    /// The fleet file, or several, each merged over those before it; - is stdin
    #[arg(value_name = "FILE", required = true)]
    pub files: Vec<PathBuf>,
    /// The image's key under `images`
    #[arg(value_name = "NAME")]
    pub image: String,
    /// Although its recipe has been baked; the next apply offers to replace the VMs
    #[arg(long)]
    pub again: bool,
    /// Bake nothing, and go back to the bake before the last --again
    #[arg(long, conflicts_with = "again")]
    pub previous: bool,
    #[command(flatten)]
    pub values: FleetValues,
    #[command(flatten)]
    pub run: RunOptions,
}

#[derive(Args)]
pub struct TokenArgs {
    /// For all nodes of one cluster, which the first node to use it decides
    #[arg(long)]
    pub cluster: bool,
    /// How many nodes may join with it [default: 1, or with --cluster any number]
    #[arg(long, value_parser = value_parser!(u32).range(1..))]
    pub uses: Option<u32>,
    /// How long it lasts, such as 30m, 1h or 2d
    #[arg(long, default_value = "1h", value_parser = seconds)]
    pub ttl: u32,
}

#[derive(Args)]
pub struct BackupArgs {
    /// The file to write
    pub file: PathBuf,
    #[command(flatten)]
    pub state: StateDir,
    /// `sqlite` or a postgres:// URL [default: DROVER_STORE, then the settings']
    #[arg(long, value_name = "STORE")]
    pub store: Option<String>,
    /// Replace FILE if it exists
    #[arg(long)]
    pub force: bool,
}

#[derive(Args)]
pub struct RestoreArgs {
    /// What `drover backup` wrote
    #[arg(required_unless_present = "empty")]
    pub file: Option<PathBuf>,
    /// The coordinator's state; it must have no store
    #[arg(long, default_value = STATE_DIR)]
    pub dir: PathBuf,
    /// Fill this store and name it in the settings: `sqlite` or a postgres:// URL
    #[arg(long, value_name = "STORE")]
    pub store: Option<String>,
    /// Restore only the keys and settings, for a store that has survived in PostgreSQL
    #[arg(long, conflicts_with_all = ["empty", "check"])]
    pub keep_store: bool,
    /// Only verify FILE and say what it holds
    #[arg(long, conflicts_with = "empty")]
    pub check: bool,
    /// With no backup: keep the CA and start an empty store, for `drover recover` to fill
    #[arg(long, conflicts_with = "file")]
    pub empty: bool,
}

#[derive(Subcommand)]
pub enum OperatorCommand {
    /// Make the config file of a new operator or viewer
    Add(AddOperatorArgs),
    /// Show who has access, and until when
    List,
    /// End an operator's access, and its running commands, at once
    Revoke {
        /// As `drover operator list` shows it
        name: String,
    },
    /// Renew the certificate in your config file now; earlier copies work until they expire
    Renew,
    /// On the coordinator's machine: get a new config file when no operator's works
    Rescue {
        /// The operator's name; its earlier certificates are revoked
        #[arg(default_value = "admin")]
        name: String,
        #[command(flatten)]
        state: StateDir,
    },
}

#[derive(Args)]
pub struct AddOperatorArgs {
    /// Shown in the history
    #[arg(value_parser = operator_name)]
    pub name: String,
    /// May only read and plan
    #[arg(long)]
    pub viewer: bool,
    /// May see and change only fleets with such names, as in 'ci-*,lab', and may not administer
    #[arg(long, value_name = "PATTERNS", value_delimiter = ',')]
    pub fleets: Vec<String>,
    /// The most VMs that its fleets may have together
    #[arg(long, value_name = "N", conflicts_with = "viewer")]
    pub max_vms: Option<u64>,
    /// The most memory that their VMs may have together, such as 128G
    #[arg(long, value_name = "SIZE", value_parser = super::values::size, conflicts_with = "viewer")]
    pub max_memory: Option<drover_proto::Size>,
    /// The most that their disks may hold together, such as 2T
    #[arg(long, value_name = "SIZE", value_parser = super::values::size, conflicts_with = "viewer")]
    pub max_disk: Option<drover_proto::Size>,
    /// The only bridges that it may give a VM, separated by commas
    #[arg(long, value_delimiter = ',', value_parser = clap::builder::NonEmptyStringValueParser::new(), conflicts_with = "viewer")]
    pub bridges: Vec<String>,
    /// Where its config goes, which must not exist; `-` for stdout [default: NAME.toml]
    #[arg(long, value_name = "FILE")]
    pub out: Option<PathBuf>,
    /// Replace an operator of that name, whose certificates are revoked
    #[arg(long)]
    pub replace: bool,
}

#[derive(Subcommand)]
pub enum StoreCommand {
    /// Move all records to an empty store, with every coordinator stopped
    Move {
        /// A postgres:// URL, `sqlite`, or - to read the URL from stdin
        to: String,
        #[command(flatten)]
        state: StateDir,
    },
}

#[derive(Subcommand)]
pub enum StandbyCommand {
    /// Show the coordinators and which one leads
    List,
    /// Write the keys and settings that a standby needs; keep the file secret
    Export {
        /// A new file
        file: PathBuf,
        #[command(flatten)]
        state: StateDir,
    },
    /// Set this machine up as a standby, from what `standby export` wrote
    Join {
        /// What `standby export` wrote
        file: PathBuf,
        /// Where nodes and operators reach this machine; may be repeated
        #[arg(long = "address", value_name = "HOST[:PORT]", required = true)]
        addresses: Vec<String>,
        /// Where this coordinator listens
        #[arg(long, default_value = "0.0.0.0:7443", value_name = "IP:PORT")]
        listen: SocketAddr,
        #[command(flatten)]
        state: StateDir,
    },
}
