//! Runs `drover-agent join` on the cluster's other nodes, over the SSH that Proxmox has set up between them.

use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use drover_proto::NodeName;
use futures_util::future::join_all;
use tokio::io::AsyncWriteExt;
use tokio::process::Command;

use crate::Paths;
use crate::pve::cluster::{Member, Members};

const LIMIT: Duration = Duration::from_secs(180);
/// A shell's exit code for a command that it cannot find.
const NOT_FOUND: i32 = 127;

/// Prints the result for each node, and gives the names of those that failed. `arguments` must need no quoting.
pub async fn enrol(
    paths: &Paths,
    members: &Members,
    token: &str,
    arguments: &[&str],
) -> Vec<String> {
    let each = members.others().map(|(name, member)| async move {
        let outcome =
            tokio::time::timeout(LIMIT, enrol_one(paths, name, member, token, arguments)).await;
        let outcome = outcome.context("it did not answer").flatten();
        let output = outcome.as_ref().map_or_else(|error| format!("{error:#}"), String::clone);
        output.lines().for_each(|line| eprintln!("{name}: {line}"));
        outcome.is_err().then(|| name.to_owned())
    });
    join_all(each).await.into_iter().flatten().collect()
}

async fn enrol_one(
    paths: &Paths,
    name: &str,
    member: &Member,
    token: &str,
    arguments: &[&str],
) -> anyhow::Result<String> {
    let name: NodeName = name.parse()?;
    let ip = member.address().context("it is offline")?;
    let mut ssh = Command::new("ssh");
    ssh.args(["-e", "none", "-o", "BatchMode=yes", "-o", "ConnectTimeout=10"]);
    ssh.arg("-o").arg(format!("HostKeyAlias={name}"));
    // Since VE 8.2 each node publishes its host key there.
    let known_hosts = paths.root.join(format!("etc/pve/nodes/{name}/ssh_known_hosts"));
    if known_hosts.exists() {
        ssh.arg("-o").arg(format!("UserKnownHostsFile={}", known_hosts.display()));
        ssh.args(["-o", "GlobalKnownHostsFile=none"]);
    }
    ssh.arg(format!("root@{ip}")).args(["drover-agent", "join", "-"]).args(arguments);
    ssh.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped()).kill_on_drop(true);
    let mut child = ssh.spawn().context("cannot run ssh")?;
    if let Some(mut stdin) = child.stdin.take() {
        // If it has ended already, what it printed says why.
        _ = stdin.write_all(token.as_bytes()).await;
    }
    let ended = child.wait_with_output().await?;
    if ended.status.code() == Some(NOT_FOUND) {
        bail!("drover-agent is not installed there");
    }
    let output = String::from_utf8_lossy(ended.stderr.trim_ascii()).into_owned();
    ensure!(ended.status.success(), "{output}\nssh ended with {}", ended.status);
    Ok(output)
}
