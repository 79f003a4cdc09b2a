//! `store move`, and `standby list`, `export` and `join`.

use drover_proto::pb;
use serde_json::json;

use crate::cli::args::{StandbyCommand, StoreCommand};
use crate::cli::render::text::{counted, row, table};
use crate::cli::{Error, Reply, Result, Session};
use crate::server::{self, Location};

pub fn move_store(command: StoreCommand) -> Result<Reply> {
    let StoreCommand::Move { mut to, state } = command;
    if to == "-" {
        to.clear();
        std::io::stdin().read_line(&mut to).map_err(anyhow::Error::from)?;
    }
    let to = Location::parse(to.trim_start_matches('\u{feff}'))
        .map_err(|error| Error::usage(format!("{error:#}"), ""))?;
    let server::Moved { from, records, events, history } = server::move_store(&state.dir, &to)?;
    let text = format!(
        "Moved {}, {} and the history of {} from {from} to {to}, and read them back.",
        counted(records, "record"),
        counted(events, "event"),
        counted(history, "command"),
    );
    let json = json!({
        "from": from.to_string(), "to": to.to_string(),
        "records": records, "events": events, "history": history,
    });
    let note = "coordinator.toml now names the new store, and the old one will not be served again.\n\
                Next: start the coordinator.";
    Ok(Reply::new(text, json).note(note))
}

pub async fn run(session: &Session, command: StandbyCommand) -> Result<Reply> {
    match command {
        StandbyCommand::List => Ok(list(&session.connect().await?.coordinators().await?)),
        StandbyCommand::Export { file, state } => {
            server::export_standby(&state.dir, &file)?;
            let file = file.to_string_lossy();
            let text = format!("Wrote {file}. It holds the CA's key; delete it after use.");
            let next = "Next: copy it to the other machine, and run there: \
                        drover standby join FILE --address HOST";
            Ok(Reply::new(text, json!({"file": file})).note(next))
        }
        StandbyCommand::Join { file, addresses, listen, state } => {
            let (store, addresses) = server::join_standby(&state.dir, &file, listen, &addresses)?;
            let dir = state.dir.to_string_lossy();
            let text = format!(
                "Made a coordinator in {dir}, to be reached at {}, that shares {store}.",
                addresses.join(", ")
            );
            let next = format!(
                "Next: delete {}, start the coordinator here, and see it in `drover standby list`.",
                file.display()
            );
            let json = json!({"dir": dir, "addresses": addresses, "store": store.to_string()});
            Ok(Reply::new(text, json).note(next))
        }
    }
}

fn list(coordinators: &[pb::Coordinator]) -> Reply {
    let role = |it: &pb::Coordinator| match (it.leads, it.present) {
        (true, _) => "leader",
        (false, true) => "standby",
        (false, false) => "away",
    };
    let listed = coordinators.iter().map(|it| json!({"addresses": it.addresses, "role": role(it)}));
    let rows = coordinators.iter().map(|it| row([&it.addresses.join(", "), &role(it)]));
    let text = match coordinators {
        [] => "This coordinator keeps its store in SQLite, so it has no standby.".into(),
        _ => table("", &["COORDINATOR", "ROLE"], rows.collect()),
    };
    Reply::new(text, json!({"coordinators": Vec::from_iter(listed)}))
}
