//! The commands that move a store, and set up and show standby coordinators.

use std::net::SocketAddr;
use std::path::PathBuf;

use clap::{Args, Subcommand};
use drover_proto::pb;
use drover_proto::pb::leadership_client::LeadershipClient;
use serde_json::json;

use super::args::STATE_DIR;
use super::outcome::{Error, Exit, Outcome, Reply};
use super::render::text::{counted, row, table};
use super::session::Session;
use crate::server::{self, Location};

#[derive(Args)]
pub struct Folder {
    /// The coordinator's state
    #[arg(long, default_value = STATE_DIR)]
    dir: PathBuf,
}

#[derive(Subcommand)]
pub enum StoreCommand {
    /// Move all records to an empty store, with every coordinator stopped
    Move {
        /// A postgres:// URL, `sqlite`, or - to read the URL from stdin
        to: String,
        #[command(flatten)]
        folder: Folder,
    },
}

#[derive(Subcommand)]
pub enum StandbyCommand {
    /// Show the coordinators and which one leads
    List,
    /// Write the keys and settings that a standby needs; keep the file secret
    Export {
        /// A new file
        file: PathBuf,
        #[command(flatten)]
        folder: Folder,
    },
    /// Set this machine up as a standby, from what `standby export` wrote
    Join {
        /// What `standby export` wrote
        file: PathBuf,
        /// Where nodes and operators reach this machine; may be repeated
        #[arg(long = "address", value_name = "HOST[:PORT]", required = true)]
        addresses: Vec<String>,
        /// Where this coordinator listens
        #[arg(long, default_value = "0.0.0.0:7443", value_name = "IP:PORT")]
        listen: SocketAddr,
        #[command(flatten)]
        folder: Folder,
    },
}

pub fn store(command: StoreCommand) -> Outcome {
    let StoreCommand::Move { mut to, folder } = command;
    if to == "-" {
        to.clear();
        std::io::stdin().read_line(&mut to).map_err(anyhow::Error::from)?;
    }
    let to = Location::parse(to.trim_start_matches('\u{feff}'))
        .map_err(|error| Error::new(Exit::Usage, "Usage", format!("{error:#}"), ""))?;
    let server::Moved { from, records, events, history } = server::move_store(&folder.dir, &to)?;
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

pub async fn standby(session: &Session, command: StandbyCommand) -> Outcome {
    match command {
        StandbyCommand::List => {
            let mut client = LeadershipClient::new(session.channel().await?);
            let roster = client.follow(pb::FollowRequest {}).await?.into_inner().message().await?;
            Ok(list(&roster.ok_or_else(Error::unknown_answer)?.coordinators))
        }
        StandbyCommand::Export { file, folder } => {
            server::export_standby(&folder.dir, &file)?;
            let file = file.to_string_lossy();
            let text = format!("Wrote {file}. It holds the CA's key; delete it after use.");
            let next = "Next: copy it to the other machine, and run there: \
                        drover standby join FILE --address HOST";
            Ok(Reply::new(text, json!({"file": file})).note(next))
        }
        StandbyCommand::Join { file, addresses, listen, folder } => {
            let (store, addresses) = server::join_standby(&folder.dir, &file, listen, &addresses)?;
            let dir = folder.dir.to_string_lossy();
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
