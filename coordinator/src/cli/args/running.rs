//! The options of the commands that run a fleet from day to day, without its file.

use std::net::IpAddr;
use std::path::PathBuf;

use clap::Args;
use clap::builder::NonEmptyStringValueParser;
use drover_proto::VmName;
use ipnet::IpNet;

use super::values::{group, target};
use super::{OperationArgs, RunOptions};
use crate::period::Period;

#[derive(Args)]
pub struct ReplaceArgs {
    #[command(flatten)]
    pub operation: OperationArgs,
    /// Take them in turn, by their group's `rollout`, and not all at once
    #[arg(long)]
    pub rolling: bool,
}

#[derive(Args)]
pub struct ExtendArgs {
    #[command(flatten)]
    pub operation: OperationArgs,
    /// By how long, such as 4h or 2d
    #[arg(value_name = "TIME")]
    pub by: Period,
}

#[derive(Args)]
pub struct ScaleArgs {
    #[arg(value_name = "FLEET/GROUP", value_parser = group)]
    pub group: (String, String),
    /// How many VMs it is to have [default: only show its size]
    #[arg(value_name = "N")]
    pub size: Option<u32>,
    /// Delete this VM before any other; may be repeated
    #[arg(long, value_name = "VM", requires = "size", value_delimiter = ',', value_parser = target)]
    pub remove: Vec<String>,
    /// Only show what would be done
    #[arg(long)]
    pub dry_run: bool,
    #[command(flatten)]
    pub run: RunOptions,
}

#[derive(Args)]
pub struct RunArgs {
    /// A cloud image: a URL, a file, or a volume such as local:import/debian.qcow2
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    pub image: String,
    /// The name of the VM, and of its fleet [default: vm- and four random characters]
    #[arg(long)]
    pub name: Option<VmName>,
    #[arg(long, value_name = "SIZE", default_value = "2G")]
    pub memory: String,
    #[arg(long, default_value_t = 1)]
    pub cores: u32,
    /// The disk's size [default: the image's]
    #[arg(long, value_name = "SIZE")]
    pub disk: Option<String>,
    /// Where its disk goes [default: the storage with the most room]
    #[arg(long, value_name = "ID")]
    pub storage: Option<String>,
    /// Needed only when several clusters have joined
    #[arg(long)]
    pub cluster: Option<String>,
    #[arg(long, default_value = "vmbr0")]
    pub bridge: String,
    /// A static address, such as 192.0.2.50/24 [default: DHCP, and the guest agent is installed to tell the address]
    #[arg(long, value_name = "ADDRESS/PREFIX")]
    pub ip: Option<IpNet>,
    #[arg(long, value_name = "ADDRESS", requires = "ip")]
    pub gateway: Option<IpAddr>,
    /// The user to make
    #[arg(long, default_value = "drover")]
    pub user: String,
    /// A file of public keys; may be repeated [default: ~/.ssh/id_*.pub]
    #[arg(long = "ssh-key", value_name = "FILE")]
    pub ssh_keys: Vec<PathBuf>,
    /// Delete it after this long, such as 4h or 2d
    #[arg(long, value_name = "TIME")]
    pub expires: Option<Period>,
    /// Log in once it is ready
    #[arg(long, conflicts_with = "detach")]
    pub ssh: bool,
    #[command(flatten)]
    pub run: RunOptions,
}

#[derive(Args)]
pub struct SshArgs {
    /// FLEET/VM, or a name or VMID that only one VM has
    #[arg(value_parser = target)]
    pub vm: String,
    /// Log in as this user [default: the `user` of its `cloud_init`]
    #[arg(long, short = 'l')]
    pub user: Option<String>,
    /// Run this there, instead of a shell
    #[arg(last = true)]
    pub command: Vec<String>,
}
