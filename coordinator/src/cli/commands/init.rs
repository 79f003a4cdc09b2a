//! `init`: sets up and starts a coordinator, and with `--local` enrols this node too.

use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use drover_client::Client;
use drover_proto::{pb, units};
use nix::unistd::{User, geteuid};
use serde_json::json;
use tokio::io::AsyncWriteExt;
use tokio::process::Command;

use crate::cli::args::{InitArgs, STATE_DIR};
use crate::cli::render::text::shell_quoted;
use crate::cli::{Error, Exit, Reason, Reply, Result, Session};
use crate::server;

/// The user that the systemd unit runs the coordinator as.
const SERVICE_USER: &str = "drover";
const START_TIMEOUT: Duration = Duration::from_secs(60);
const TOKEN_SECONDS: u32 = 120;

pub async fn run(session: &Session, args: &InitArgs) -> Result<Reply> {
    let (dir, config) = (&args.dir, session.config_path()?);
    let server::Initialised { addresses, operator, is_new } = server::init(server::InitOptions {
        dir: dir.clone(),
        listen: args.listen,
        addresses: args.addresses.clone(),
        operator: args.operator.clone(),
        config: config.clone(),
        may_exist: args.local,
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
        let again = if args.local { "this command" } else { "systemctl enable --now drover" };
        Error::new(Reason::FAILED, message, format!("fix that, then run {again} again"))
    };

    // The unit serves only the default folder.
    let is_default_dir = dir == Path::new(STATE_DIR);
    let chown = async || if is_default_dir { give_to_service_user(dir).await } else { Ok(()) };
    chown().await.map_err(unfinished)?;
    let has_unit = is_default_dir && units::is_installed(units::COORDINATOR);
    let started = has_unit && !args.no_start;
    let mut next = Vec::new();
    if started {
        units::enable(units::COORDINATOR).map_err(unfinished)?;
        text += &format!("{} is enabled and runs.\n", units::COORDINATOR);
    } else if has_unit {
        next.push("systemctl enable --now drover".to_owned());
    } else {
        next.push(format!("drover serve --dir {}", shell_quoted(dir)));
    }

    if args.local {
        let joined = enrol_locally(session, started, args).await;
        // The temporary coordinator has left files that root owns.
        chown().await.map_err(unfinished)?;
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
        "addresses": addresses, "started": started, "local": args.local,
    });
    Ok(Reply::new(text, json).note(format!("\nNext:{}", String::from_iter(steps))))
}

/// Gives root's files to the unit's user, if the package has created that user.
async fn give_to_service_user(dir: &Path) -> anyhow::Result<()> {
    let Some(user) = User::from_name(SERVICE_USER)?.filter(|_| geteuid().is_root()) else {
        return Ok(());
    };
    // chown(1) follows no link that the folder's owner may have put there.
    let mut chown = Command::new("chown");
    chown.args(["-R", "--from=0", &format!("{}:{}", user.uid, user.gid)]).arg(dir.join("."));
    let output = chown.output().await.context("chown cannot be run")?;
    let stderr = String::from_utf8_lossy(output.stderr.trim_ascii());
    ensure!(output.status.success(), "it cannot be given to the user {SERVICE_USER}: {stderr}");
    Ok(())
}

/// Runs a temporary coordinator if none is running. The outer error is that of connecting to it.
async fn enrol_locally(
    session: &Session,
    started: bool,
    args: &InitArgs,
) -> Result<anyhow::Result<String>> {
    let is_served = started || session.connect().await.is_ok();
    let enrolment = async {
        let request =
            pb::TokenRequest { uses: 1, lifetime_seconds: TOKEN_SECONDS, one_cluster: false };
        let token = await_coordinator(session).await?.token(request).await?.token;
        Ok(run_agent_join(&token, args).await)
    };
    tokio::select! {
        joined = enrolment => joined,
        served = server::serve(&args.dir, None), if !is_served => {
            Ok(served.context("it cannot run").and(Err(anyhow!("it was told to stop"))))
        }
    }
}

async fn await_coordinator(session: &Session) -> Result<Client> {
    let began = tokio::time::Instant::now();
    loop {
        match session.connect().await {
            Err(error) if error.exit == Exit::Unreachable && began.elapsed() < START_TIMEOUT => {
                tokio::time::sleep(Duration::from_millis(50)).await;
            }
            ended => return ended,
        }
    }
}

/// Gives the agent's stderr.
async fn run_agent_join(token: &str, args: &InitArgs) -> anyhow::Result<String> {
    let beside = std::env::current_exe().ok().map(|own| own.with_file_name("drover-agent"));
    let mut agent =
        Command::new(beside.filter(|path| path.is_file()).unwrap_or("drover-agent".into()));
    agent.args(["join", "-", "--if-needed"]).args(args.no_start.then_some("--no-start"));
    if let Some(root) = &args.root {
        agent.arg("--root").arg(root);
    }
    agent.stdin(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
    let mut child =
        agent.spawn().context("drover-agent, which must be installed here, cannot be run")?;
    if let Some(mut stdin) = child.stdin.take() {
        // If the agent has exited already, its stderr says why.
        _ = stdin.write_all(token.as_bytes()).await;
    }
    let ended = child.wait_with_output().await?;
    let stderr = String::from_utf8_lossy(ended.stderr.trim_ascii()).into_owned();
    let why = stderr.rsplit_once("error: ").map_or(stderr.as_str(), |(_, why)| why);
    ensure!(ended.status.success(), "this node's agent is not: {why}");
    Ok(stderr)
}
