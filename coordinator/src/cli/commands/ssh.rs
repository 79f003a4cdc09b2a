//! `ssh`: hands the terminal to OpenSSH, with a VM's address and user.

use std::net::IpAddr;
use std::os::unix::process::CommandExt;
use std::process::Command;

use drover_proto::pb::{self, Phase};

use crate::cli::args::SshArgs;
use crate::cli::render::text::{counted, some_of};
use crate::cli::{Error, Reason, Reply, Result, Session, json};

/// For a VM that has just been made: nobody can know its host key yet, and it may still be booting.
pub const FIRST_LOGIN: &[&str] =
    &["StrictHostKeyChecking=accept-new", "ConnectionAttempts=180", "ConnectTimeout=10"];

pub async fn run(session: &Session, SshArgs { vm, user, command }: SshArgs) -> Result<Reply> {
    let vms = session.connect().await?.status(&vm).await?.vms;
    let [vm] = &vms[..] else {
        let names = some_of(vms.iter().map(|it| format!("{}/{}", it.fleet, it.name)));
        let hint = if vms.is_empty() { String::new() } else { format!("name one: {names}") };
        return Err(Error::usage(format!("{vm} has {}", counted(vms.len(), "VM")), hint));
    };
    Err(exec(vm, user.as_deref(), &[], &command))
}

/// Returns only if ssh could not take this process's place.
pub fn exec(vm: &pb::VmStatus, user: Option<&str>, options: &[&str], command: &[String]) -> Error {
    let target = format!("{}/{}", vm.fleet, vm.name);
    // The address of a VM that is off may be another's by now.
    if matches!(vm.phase(), Phase::Stopped | Phase::Missing | Phase::Pending) {
        let hint = if vm.phase() == Phase::Stopped { "start" } else { "explain" };
        return Error::new(
            Reason::FAILED,
            format!("{target} is not running"),
            format!("run `drover {hint} {target}`"),
        );
    }
    // A guest reports its own addresses, so only one that parses is passed on.
    let Some(address) = vm.ips.iter().find_map(|ip| ip.parse::<IpAddr>().ok()) else {
        let hint = "an address from DHCP is learnt from the guest agent; add `qemu-guest-agent` to `packages`";
        return Error::new(Reason::FAILED, format!("no address is known for {target}"), hint);
    };
    let user =
        user.or(json::non_empty(&vm.user)).map(|user| format!("{user}@")).unwrap_or_default();
    // Short-lived VMs share addresses, so a host key is remembered for the VM.
    let alias = format!("HostKeyAlias=drover-{}", vm.uid);
    let options = options.iter().copied().chain([alias.as_str()]).flat_map(|option| ["-o", option]);
    let error = Command::new("ssh")
        .args(options)
        .arg("--")
        .arg(format!("{user}{address}"))
        .args(command)
        .exec();
    Error::new(Reason::FAILED, format!("cannot run ssh: {error}"), "install openssh-client")
}
