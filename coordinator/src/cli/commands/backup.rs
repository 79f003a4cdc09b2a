//! `backup` and `restore`, on the coordinator's own machine.

use std::path::Path;

use serde_json::{Value, json};

use crate::cli::args::{BackupArgs, RestoreArgs, StateDir};
use crate::cli::render::text::{counted, shell_quoted, timestamp};
use crate::cli::{Error, Exit, Reason, Reply, Result, json};
use crate::server::backup::{self, Summary, Survivor};

pub async fn backup(args: BackupArgs) -> Result<Reply> {
    let BackupArgs { file, state: StateDir { dir }, store, force } = args;
    let path = file.clone();
    let summary = blocking(move || backup::backup(&dir, &path, force, store.as_deref())).await?;
    let text = format!("Wrote {}: {}.", shell_quoted(&file), contents(&summary));
    let note =
        "It holds the CA's key and every secret. Keep it as safe as those, on another machine.";
    Ok(Reply::new(text, document(&file, &summary)).note(note))
}

pub async fn restore(args: RestoreArgs) -> Result<Reply> {
    let (dir, shown) = (args.dir.clone(), shell_quoted(&args.dir));
    let start =
        format!("1. start the coordinator:  systemctl start drover, or drover serve --dir {shown}");
    let fields = json!({"dir": args.dir.to_string_lossy(), "changed": !args.check});
    let Some(file) = args.file else {
        blocking(move || backup::start_empty(&dir, args.store.as_deref())).await?;
        let next = format!(
            "\nNext:\n  {start}\n  2. join every node again:  drover token\n  \
             3. for each fleet:         drover recover FILE"
        );
        let text = format!("{shown} has an empty store, and its old CA.");
        return Ok(Reply::new(text, fields).note(next));
    };
    let path = file.clone();
    let survivor = if args.keep_store { Survivor::Keep } else { Survivor::Refuse };
    let summary = if args.check {
        blocking(move || backup::check(&path)).await?
    } else {
        blocking(move || backup::restore(&dir, &path, args.store.as_deref(), survivor)).await?
    };
    let holds = format!("{}, as of {}", contents(&summary), timestamp(summary.made_ms));
    let json = json::merged(document(&file, &summary), fields);
    if args.check {
        return Ok(Reply::new(format!("{} is intact: {holds}.", shell_quoted(&file)), json));
    }
    if args.keep_store {
        let text = format!("Restored the keys and settings of {shown}. The store is as it was.");
        return Ok(Reply::new(text, json).note(format!("\nNext:\n  {start}")));
    }
    let next = format!(
        "\nNext:\n  {start}\n  2. list VMs made since:    drover doctor\n  \
         3. revoke again any operator or node revoked since"
    );
    Ok(Reply::new(format!("Restored {shown}: {holds}."), json).note(next))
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
) -> Result<T> {
    let ended = tokio::task::spawn_blocking(work).await;
    ended.map_err(Error::failed)?.map_err(|error| match error {
        backup::Error::Refused { reason, message, hint } => {
            let exit =
                if reason == Reason::PERMISSION_DENIED.0 { Exit::Failed } else { Exit::Usage };
            Error::new(Reason(reason, exit), format!("{message}; nothing was changed"), hint)
        }
        backup::Error::Failed(error) => error.into(),
    })
}
