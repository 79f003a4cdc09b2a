//! Simulated Proxmox VE nodes for trying and testing drover.
//!
//! One binary plays every part. Called through a link in a node's `usr/` it is that node's `qm`,
//! `pvesm`, guest and so on; under any other name it is the `drover-sandbox` command.

/// Prints a line without panicking on a closed pipe.
macro_rules! say {
    ($($text:tt)*) => { $crate::files::print_line(std::io::stdout(), format!($($text)*)) };
}

/// As `say!`, to stderr.
macro_rules! warn {
    ($($text:tt)*) => { $crate::files::print_line(std::io::stderr(), format!($($text)*)) };
}

mod block;
mod control;
mod daemon;
mod faults;
mod files;
mod guest;
mod ha_manager;
mod layout;
mod node;
mod process;
mod pve;
mod pvesm;
mod pvesr;
mod qm;
mod sys;
mod tools;
mod units;

use std::path::Path;
use std::process::ExitCode;

use anyhow::Result;

use crate::node::Node;

type Program = fn(&Node, &[String]) -> Result<()>;

/// The links on every node, and what each runs.
const PROGRAMS: [(&str, Program); 10] = [
    ("usr/sbin/qm", qm::main),
    ("usr/sbin/pvesm", pvesm::main),
    ("usr/sbin/pvesr", pvesr::main),
    ("usr/sbin/pvesh", tools::pvesh),
    ("usr/sbin/ha-manager", ha_manager::main),
    ("usr/sbin/pveversion", tools::pveversion),
    ("usr/sbin/lvs", block::lvs),
    ("usr/sbin/zfs", block::zfs),
    (guest::PROGRAM, guest::main),
    (pve::copier::PROGRAM, pve::copier::main),
];

/// The programs that are not Proxmox's own, and stay out of `calls.jsonl`.
const UNLOGGED: [&str; 2] = ["lvs", "zfs"];

fn main() -> ExitCode {
    let called_as = sys::executed_path();
    let Some((link, program)) =
        PROGRAMS.iter().find(|(link, _)| Path::new(link).file_name() == called_as.file_name())
    else {
        return control::main();
    };
    match stand_in(&called_as, link, *program) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            if !error.is::<pve::task::AlreadyReported>() {
                warn!("{error:#}");
            }
            ExitCode::from(255)
        }
    }
}

fn stand_in(called_as: &Path, link: &str, program: Program) -> Result<()> {
    let node = Node::of_program(called_as)?;
    let argv: Vec<String> =
        std::env::args_os().skip(1).map(|arg| arg.to_string_lossy().into_owned()).collect();
    let _registered = process::Registration::of_self(&node)?;
    if let Some(name) = link.strip_prefix("usr/sbin/").filter(|name| !UNLOGGED.contains(name)) {
        node.log_call(name, &argv)?;
    }
    program(&node, &argv)
}
