//! The options of the commands that move VMs.

use clap::Args;
use clap::builder::NonEmptyStringValueParser;

use super::RunOptions;
use super::values::target;

#[derive(Args)]
pub struct MoveOptions {
    /// Only show the plan
    #[arg(long)]
    pub dry_run: bool,
    /// Break `node`, `nodes`, `spread` and `apart_from` where they cannot hold
    #[arg(long)]
    pub relax: bool,
    #[command(flatten)]
    pub run: RunOptions,
}

#[derive(Args)]
pub struct MoveArgs {
    /// FLEET, FLEET/GROUP or FLEET/VM
    #[arg(value_parser = target)]
    pub target: String,
    /// The node to move to [default: with --storage the same, else the best other one]
    #[arg(long, value_parser = NonEmptyStringValueParser::new())]
    pub node: Option<String>,
    /// The storage to move all attached disks to
    #[arg(long, value_name = "ID", value_parser = NonEmptyStringValueParser::new())]
    pub storage: Option<String>,
    #[command(flatten)]
    pub options: MoveOptions,
}

#[derive(Args)]
pub struct RebalanceArgs {
    /// Make no more moves than this
    #[arg(long, value_name = "N")]
    pub max_moves: Option<u32>,
    /// Only show the plan
    #[arg(long)]
    pub dry_run: bool,
    #[command(flatten)]
    pub run: RunOptions,
}

#[derive(Args)]
pub struct DrainArgs {
    /// NODE or CLUSTER/NODE
    pub node: String,
    #[command(flatten)]
    pub options: MoveOptions,
}

#[derive(Args)]
pub struct UncordonArgs {
    /// NODE or CLUSTER/NODE
    pub node: String,
    /// Also bring back the VMs that left it in a drain, or while it was lost
    #[arg(long = "return", required_if_eq_any = [("dry_run", "true"), ("relax", "true")])]
    pub bring_back: bool,
    #[command(flatten)]
    pub options: MoveOptions,
}

#[derive(Args)]
pub struct LostArgs {
    /// NODE or CLUSTER/NODE
    pub node: String,
    /// Your word that it is off and stays off. If it still runs its VMs, their shared disks are corrupted
    #[arg(long, required_unless_present = "dry_run")]
    pub powered_off: bool,
    #[command(flatten)]
    pub options: MoveOptions,
}
