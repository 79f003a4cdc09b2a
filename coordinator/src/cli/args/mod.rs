//! The command line's grammar. Doc comments here are the text of `--help` and the man pages.

mod admin;
mod fleet;
mod moves;
mod running;
mod values;

use std::path::PathBuf;

use clap::builder::NonEmptyStringValueParser;
use clap::{Parser, Subcommand, value_parser};

pub use self::admin::*;
pub use self::fleet::*;
pub use self::moves::*;
pub use self::running::*;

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
    /// List every VM instead of folding long lists by group, and log every event instead of summaries
    #[arg(long, global = true, help_heading = "Common options")]
    pub all: bool,
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Check a fleet file without a coordinator
    Validate(FleetFiles),
    /// Check a fleet file against the clusters and show what would change
    Plan(PlanArgs),
    /// Bring the clusters to what a fleet file says, with live progress
    Apply(ApplyArgs),
    /// Make one VM from an image, with your SSH key and no fleet file
    Run(RunArgs),
    /// Log in to a VM with ssh
    Ssh(SshArgs),
    /// Show the state of VMs
    Status {
        /// FLEET, FLEET/GROUP or FLEET/VM [default: everything]
        target: Option<String>,
        /// Only the VMs on this NODE or CLUSTER/NODE
        #[arg(long, value_parser = NonEmptyStringValueParser::new())]
        node: Option<String>,
    },
    /// Follow work until it ends
    Watch {
        /// FLEET, FLEET/GROUP or FLEET/VM [default: everything]
        target: Option<String>,
    },
    /// Print the Proxmox task logs of a VM, and its hooks' output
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
    /// Resume work on VMs that failed
    Retry(OperationArgs),
    /// Stop work on VMs and roll back what is unfinished
    Cancel(OperationArgs),
    /// Delete VMs and their disks
    Destroy(OperationArgs),
    /// Give VMs fresh system disks, keeping VMID, node, name, address and kept data disks
    Replace(ReplaceArgs),
    /// Shut running VMs down and start them again, in turn by their group's `rollout`
    Restart(OperationArgs),
    /// Set or show the size of a group that has `count: {min, max}`
    Scale(ScaleArgs),
    /// Postpone the expiry of VMs
    Extend(ExtendArgs),
    /// Start VMs
    Start(OperationArgs),
    /// Shut VMs down, until `start`
    Stop(OperationArgs),
    /// Move VMs to another node or their disks to another storage, live where Proxmox can
    Move(MoveArgs),
    /// Move few VMs to mend broken placement rules, and then to even out memory
    Rebalance(RebalanceArgs),
    /// Take existing VMs under management, untouched, and print their fleet file
    Adopt(AdoptArgs),
    /// Stop managing VMs and leave them running
    Release(OperationArgs),
    /// List VMs for Ansible, ssh, a spreadsheet or a script
    Inventory {
        /// FLEET, FLEET/GROUP or FLEET/VM [default: everything]
        #[arg(value_parser = values::target)]
        target: Option<String>,
        #[arg(long, value_enum, default_value = "ansible")]
        format: InventoryFormat,
    },
    /// Serve a live, read-only page of the fleets to your browser
    Ui {
        /// The port on 127.0.0.1 [default: any free one]
        #[arg(long)]
        port: Option<u16>,
    },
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
    /// Cordon, drain, uncordon or remove a node, or recover from its loss
    #[command(subcommand)]
    Node(NodeCommand),
    /// List, prune or update images, base templates and replicas
    #[command(subcommand)]
    Image(ImageCommand),
    /// Check certificates, clocks, quorum and storages; list stale locks and orphan disks
    Doctor {
        /// Remove what drover itself left behind
        #[arg(long)]
        fix: bool,
    },
    /// Print the JSON Schema of fleet files
    Schema,
    /// Make the coordinator's CA and the first operator, and start it
    Init(InitArgs),
    /// Run the coordinator
    Serve {
        #[command(flatten)]
        state: StateDir,
        /// A postgres:// URL, or `sqlite` [default: DROVER_STORE, then `store` in coordinator.toml]
        #[arg(long, value_name = "URL")]
        store: Option<String>,
    },
    /// Move the coordinator's store between SQLite and PostgreSQL
    #[command(subcommand)]
    Store(StoreCommand),
    /// List standby coordinators, or set one up
    #[command(subcommand)]
    Standby(StandbyCommand),
    /// Make a token that lets nodes join, and show the line to paste there
    Token(TokenArgs),
    /// Add, list or revoke operators, and renew or rescue your own access
    #[command(subcommand)]
    Operator(OperatorCommand),
    /// Save the coordinator's store, CA, secrets and settings in one file, while it runs
    Backup(BackupArgs),
    /// Restore a coordinator from a backup
    Restore(RestoreArgs),
    /// Rebuild a fleet's records from the markers on its VMs, after the store is lost or restored
    Recover(RecoverArgs),
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    #[test]
    fn the_definitions_agree_with_each_other() {
        Cli::command().debug_assert();
    }
}
