//! `backup` and `restore`, on the coordinator's own machine.

use std::path::{Path, PathBuf};

use clap::Args;
use serde_json::{Value, json};

use super::apply::quoted;
use super::args::STATE_DIR;
use super::json;
use super::outcome::{Error, Exit, Outcome, Reply};
use super::render::text::{counted, timestamp};
use crate::server::backup::{self, Summary};

#[derive(Args)]
pub struct Backup {
    /// The file to write
    file: PathBuf,
    /// The coordinator's state
    #[arg(long, default_value = STATE_DIR)]
    dir: PathBuf,
    /// `sqlite` or a postgres:// URL [default: DROVER_STORE, then the settings']
    #[arg(long, value_name = "STORE")]
    store: Option<String>,
    /// Replace FILE if it exists
    #[arg(long)]
    force: bool,
}

#[derive(Args)]
pub struct Restore {
    /// What `drover backup` wrote
    #[arg(required_unless_present = "empty")]
    file: Option<PathBuf>,
    /// The coordinator's state; it must have no store
    #[arg(long, default_value = STATE_DIR)]
    dir: PathBuf,
    /// Fill this store and name it in the settings: `sqlite` or a postgres:// URL
    #[arg(long, value_name = "STORE")]
    store: Option<String>,
    /// Restore only the keys and settings, for a store that has survived in PostgreSQL
    #[arg(long, conflicts_with_all = ["empty", "check"])]
    keep_store: bool,
    /// Only verify FILE and say what it holds
    #[arg(long, conflicts_with = "empty")]
    check: bool,
    /// With no backup: keep the CA and start an empty store, for `drover recover` to fill
    #[arg(long, conflicts_with = "file")]
    empty: bool,
}

pub async fn backup(args: Backup) -> Outcome {
    let Backup { file, dir, store, force } = args;
    let path = file.clone();
    let summary = blocking(move || backup::backup(&dir, &path, force, store.as_deref())).await?;
    let text = format!("Wrote {}: {}.", quoted(&file), contents(&summary));
    let note =
        "It holds the CA's key and every secret. Keep it as safe as those, on another machine.";
    Ok(Reply::new(text, document(&file, &summary)).note(note))
}

pub async fn restore(args: Restore) -> Outcome {
    let (dir, shown) = (args.dir.clone(), quoted(&args.dir));
    let start =
        format!("1. start the coordinator:  systemctl start drover, or drover serve --dir {shown}");
    let more = json!({"dir": args.dir.to_string_lossy(), "changed": !args.check});
    let Some(file) = args.file else {
        blocking(move || backup::start_empty(&dir, args.store.as_deref())).await?;
        let next = format!(
            "\nNext:\n  {start}\n  2. join every node again:  drover token\n  \
             3. for each fleet:         drover recover FILE"
        );
        return Ok(
            Reply::new(format!("{shown} has an empty store, and its old CA."), more).note(next)
        );
    };
    let path = file.clone();
    let work = move || {
        if args.check {
            backup::check(&path)
        } else {
            let survivor =
                if args.keep_store { backup::Survivor::Keep } else { backup::Survivor::Refuse };
            backup::restore(&dir, &path, args.store.as_deref(), survivor)
        }
    };
    let summary = blocking(work).await?;
    let held = format!("{}, as of {}", contents(&summary), timestamp(summary.made_ms));
    let mut json = document(&file, &summary);
    json::merge(&mut json, more);
    if args.check {
        return Ok(Reply::new(format!("{} is whole: {held}.", quoted(&file)), json));
    }
    if args.keep_store {
        let text = format!("Restored the keys and settings of {shown}. The store is as it was.");
        return Ok(Reply::new(text, json).note(format!("\nNext:\n  {start}")));
    }
    let next = format!(
        "\nNext:\n  {start}\n  2. list VMs made since:    drover doctor\n  \
         3. revoke again any operator or node revoked since"
    );
    Ok(Reply::new(format!("Restored {shown}: {held}."), json).note(next))
}

fn contents(summary: &Summary) -> String {
    let Summary { vms, fleets, nodes, .. } = *summary;
    format!("{} in {} on {}", counted(vms, "VM"), counted(fleets, "fleet"), counted(nodes, "node"))
}

fn document(file: &Path, summary: &Summary) -> Value {
    json!({
        "file": file.to_string_lossy(), "made": timestamp(summary.made_ms), "version": summary.version,
        "counts": {"fleets": summary.fleets, "vms": summary.vms, "nodes": summary.nodes},
    })
}

async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, backup::Error> + Send + 'static,
) -> Result<T, Error> {
    let ended = tokio::task::spawn_blocking(work).await;
    ended.map_err(|error| Error::failed(error.to_string()))?.map_err(|error| match error {
        backup::Error::Refused { reason, message, hint } => {
            let exit = if reason == "PermissionDenied" { Exit::Failed } else { Exit::Usage };
            Error::new(exit, reason, format!("{message}; nothing was changed"), hint)
        }
        backup::Error::Failed(error) => Error::failed(format!("{error:#}")),
    })
}
