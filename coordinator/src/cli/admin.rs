//! The commands that run a coordinator and let nodes join it.

use std::path::Path;

use clap::value_parser;
use drover_proto::pb;
use serde_json::json;

use super::args::seconds;
use super::outcome::{Outcome, Reply};
use super::render::text::{counted, timestamp};
use super::session::Session;
use super::terminal;
use crate::server;

pub async fn serve(dir: &Path, store: Option<&str>) -> Outcome {
    drover_proto::logging::init();
    server::serve(dir, store).await?;
    Ok(Reply::default())
}

#[derive(clap::Args)]
pub struct Token {
    /// For all nodes of one cluster: that of the first node to use it
    #[arg(long)]
    cluster: bool,
    /// How many nodes may join with it [default: 1, or with --cluster any number]
    #[arg(long, value_parser = value_parser!(u32).range(1..))]
    uses: Option<u32>,
    /// How long it lasts, such as 30m, 1h or 2d
    #[arg(long, default_value = "1h", value_parser = seconds)]
    ttl: u32,
}

pub async fn token(session: &Session, Token { cluster, uses, ttl }: Token) -> Outcome {
    let uses = uses.unwrap_or((!cluster).into());
    let request = pb::TokenRequest { uses, lifetime_seconds: ttl, one_cluster: cluster };
    let pb::TokenReply { token, expires_ms } =
        session.connect().await?.token(request).await?.into_inner();
    let expires = timestamp(expires_ms);
    // `echo` is part of the shell, so the token stays out of the process list.
    let join = if cluster { "drover-agent join - --all-nodes" } else { "drover-agent join -" };
    let command = format!("echo {token} | {join}");
    let who = match counted(uses as usize, "node") {
        _ if uses == 0 => "all nodes of one cluster".to_owned(),
        some if cluster => format!("{some} of one cluster"),
        some => some,
    };
    let place = if cluster { "one node; it enrols the others over SSH" } else { "the node" };
    let (text, how) = if terminal::stdout_is_terminal() && !session.json {
        (&command, format!("\nPaste that line as root on {place}."))
    } else {
        (&token, format!("Pipe the token to `{join}`, as root on {place}."))
    };
    let more = if cluster { "" } else { " `drover token --cluster` enrols a whole cluster." };
    let json = json!({"token": token, "expires": expires, "command": command});
    Ok(Reply::new(text, json).note(format!("{how}\nIt lets {who} join until {expires}.{more}")))
}
