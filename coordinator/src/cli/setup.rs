//! `init`: from nothing to a coordinator that runs, and with `--local` to this node's agent too.

use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use drover_proto::{pb, units};
use nix::unistd::{User, geteuid};
use serde_json::json;
use tokio::io::AsyncWriteExt;
use tokio::process::Command;

use super::apply::quoted;
use super::args::{Init, STATE_DIR};
use super::outcome::{Error, Exit, Outcome, Reply};
use super::session::{Client, Session};
use crate::server;

/// The one that the unit runs the coordinator as.
const SERVICE_USER: &str = "drover";
const START_LIMIT: Duration = Duration::from_secs(60);
const TOKEN_SECONDS: u32 = 120;

#[derive(clap::Args)]
pub struct Setup {
    /// Also enrol this Proxmox VE node: all that a single host needs. May be run again
    #[arg(long)]
    local: bool,
    /// With --local: the node's file system [default: /]
    #[arg(long, value_name = "DIR", requires = "local")]
    root: Option<PathBuf>,
    /// Do not enable and start the systemd units
    #[arg(long)]
    no_start: bool,
}

pub async fn init(session: &Session, args: Init) -> Outcome {
    let Init { dir, listen, addresses, operator, setup } = args;
    let config = session.config()?;
    let server::Initialised { addresses, operator, is_new } = server::init(server::InitOptions {
        dir: dir.clone(),
        listen,
        addresses,
        operator,
        config: config.clone(),
        may_exist: setup.local,
    })?;
    let mut text = format!(
        "{} a coordinator in {}, to be reached at {}.\n\
         Operator {operator}'s certificate is in {}; keep that file secret.\n",
        if is_new { "Made" } else { "Found" },
        dir.display(),
        addresses.join(", "),
        config.display()
    );
    let unfinished = |error: anyhow::Error| {
        let message = format!("the coordinator in {} is set up, but {error:#}", dir.display());
        let again = if setup.local { "this command" } else { "systemctl enable --now drover" };
        Error::new(Exit::Failed, "Failed", message, format!("mend that, and run {again} again"))
    };

    // The unit serves only the usual folder.
    let is_usual = dir == Path::new(STATE_DIR);
    let hand_over = async || if is_usual { hand_over(&dir).await } else { Ok(()) };
    hand_over().await.map_err(unfinished)?;
    let has_unit = is_usual && units::is_installed(units::COORDINATOR);
    let started = has_unit && !setup.no_start;
    let mut next = Vec::new();
    if started {
        units::enable(units::COORDINATOR).map_err(unfinished)?;
        text += &format!("{} is enabled and runs.\n", units::COORDINATOR);
    } else if has_unit {
        next.push("systemctl enable --now drover".to_owned());
    } else {
        next.push(format!("drover serve --dir {}", quoted(&dir)));
    }

    if setup.local {
        let joined = with_coordinator(session, &dir, started, &setup).await;
        // Serving for a moment has made files of root's.
        hand_over().await.map_err(unfinished)?;
        for line in joined?.map_err(unfinished)?.lines() {
            match line.strip_prefix("Next").and_then(|step| step.split_once(": ")) {
                Some((_, step)) => next.push(step.trim_end_matches('.').replace('`', "")),
                None => text += &format!("{line}\n"),
            }
        }
    } else {
        next.push("drover token --cluster, and paste its line on one node".to_owned());
    }
    next.push("drover apply FILE".to_owned());

    let steps = next.iter().zip(1..).map(|(step, number)| format!("\n  {number}. {step}"));
    let json = json!({
        "dir": dir.to_string_lossy(), "config": config.to_string_lossy(), "operator": operator,
        "addresses": addresses, "started": started, "local": setup.local,
    });
    Ok(Reply::new(text, json).note(format!("\nNext:{}", String::from_iter(steps))))
}

/// Gives what root has made to the unit's user, if the package has made that.
async fn hand_over(dir: &Path) -> anyhow::Result<()> {
    let Some(user) = User::from_name(SERVICE_USER)?.filter(|_| geteuid().is_root()) else {
        return Ok(());
    };
    // chown(1) follows no link that the folder's owner may have put there.
    let mut chown = Command::new("chown");
    chown.args(["-R", "--from=0", &format!("{}:{}", user.uid, user.gid)]).arg(dir.join("."));
    let ran = chown.output().await.context("chown cannot be run")?;
    let said = String::from_utf8_lossy(ran.stderr.trim_ascii());
    ensure!(ran.status.success(), "it cannot be given to the user {SERVICE_USER}: {said}");
    Ok(())
}

/// Enrols this node, and serves for that long if nobody else does. The outer error is the operator's own.
async fn with_coordinator(
    session: &Session,
    dir: &Path,
    started: bool,
    setup: &Setup,
) -> Result<anyhow::Result<String>, Error> {
    let is_served = started || session.connect().await.is_ok();
    let enrolment = async {
        let request =
            pb::TokenRequest { uses: 1, lifetime_seconds: TOKEN_SECONDS, one_cluster: false };
        let token = await_coordinator(session).await?.token(request).await?.into_inner().token;
        Ok(join(&token, setup).await)
    };
    tokio::select! {
        joined = enrolment => joined,
        served = server::serve(dir, None), if !is_served => {
            Ok(served.context("it cannot run").and(Err(anyhow!("it was told to stop"))))
        }
    }
}

async fn await_coordinator(session: &Session) -> Result<Client, Error> {
    let began = tokio::time::Instant::now();
    loop {
        match session.connect().await {
            Err(error) if error.exit == Exit::Unreachable && began.elapsed() < START_LIMIT => {
                tokio::time::sleep(Duration::from_millis(50)).await;
            }
            ended => return ended,
        }
    }
}

/// Gives what the agent said.
async fn join(token: &str, setup: &Setup) -> anyhow::Result<String> {
    let beside = std::env::current_exe().ok().map(|own| own.with_file_name("drover-agent"));
    let mut agent =
        Command::new(beside.filter(|path| path.is_file()).unwrap_or("drover-agent".into()));
    agent.args(["join", "-", "--if-needed"]).args(setup.no_start.then_some("--no-start"));
    if let Some(root) = &setup.root {
        agent.arg("--root").arg(root);
    }
    agent.stdin(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
    let mut child =
        agent.spawn().context("drover-agent, which must be installed here, cannot be run")?;
    if let Some(mut stdin) = child.stdin.take() {
        // If it has ended already, what it printed says why.
        _ = stdin.write_all(token.as_bytes()).await;
    }
    let ended = child.wait_with_output().await?;
    let said = String::from_utf8_lossy(ended.stderr.trim_ascii()).into_owned();
    let why = said.rsplit_once("error: ").map_or(said.as_str(), |(_, why)| why);
    ensure!(ended.status.success(), "this node's agent is not: {why}");
    Ok(said)
}
