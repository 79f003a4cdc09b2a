//! `drover-agent join`.

use std::io::Read;
use std::path::Path;

use anyhow::{Context, ensure};
use drover_proto::{ClusterName, Credentials, units};

use super::{has_joined, identify, join, members, other_nodes};
use crate::Paths;

#[derive(clap::Args)]
pub struct Join {
    /// From `drover token`; `-` reads it from stdin, which keeps it out of the process list
    token: String,
    /// The name drover knows the cluster by [default: the one given before, else its Proxmox name]
    #[arg(long, value_name = "NAME")]
    cluster: Option<ClusterName>,
    /// Also enrol the other nodes of this cluster, over root's SSH; implies --if-needed
    #[arg(long, conflicts_with = "state")]
    all_nodes: bool,
    /// Keep a certificate that the coordinator still takes, and leave the token unused
    #[arg(long)]
    if_needed: bool,
    /// Do not enable and start the systemd unit
    #[arg(long)]
    no_start: bool,
}

impl Join {
    pub async fn run(self, paths: &Paths) -> anyhow::Result<()> {
        let mut token = self.token.clone();
        if token == "-" {
            token.clear();
            let read = std::io::stdin().take(64 << 10).read_to_string(&mut token);
            read.context("cannot read the token")?;
        }
        let node = identify(paths, &Credentials::from_token(&token)?, self.cluster.clone())?;
        if (self.if_needed || self.all_nodes) && has_joined(paths, &node).await {
            eprintln!("Already joined as {node}.");
        } else {
            eprintln!("Joined as {}.", join(paths, &token, self.cluster.clone()).await?);
        }
        self.start(paths)?;
        if self.all_nodes {
            let mut arguments = vec!["--if-needed", "--cluster", node.cluster.as_str()];
            arguments.extend(self.no_start.then_some("--no-start"));
            let failed = other_nodes::enrol(paths, &members(paths)?, &token, &arguments).await;
            let hint = "fix that, and paste the same line again";
            ensure!(failed.is_empty(), "not enrolled: {}; {hint}", failed.join(", "));
        }
        Ok(())
    }

    /// The unit runs the agent with its default folders, so it is no use for any others.
    fn start(&self, paths: &Paths) -> anyhow::Result<()> {
        let usual = Paths::new(Path::new("/"), None)?;
        if (&paths.root, &paths.state) != (&usual.root, &usual.state) {
            eprintln!(
                "Next, unless it runs: `drover-agent run`, with the same --root and --state."
            );
        } else if !units::is_installed(units::AGENT) {
            eprintln!("Next, unless it runs: `drover-agent run`.");
        } else if self.no_start {
            eprintln!("Next: `systemctl enable --now drover-agent`.");
        } else {
            units::enable(units::AGENT)?;
            eprintln!("{} is enabled and runs.", units::AGENT);
        }
        Ok(())
    }
}
