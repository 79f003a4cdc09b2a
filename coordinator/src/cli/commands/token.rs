//! `token`: lets nodes join the coordinator.

use drover_proto::pb;
use serde_json::json;

use crate::cli::args::TokenArgs;
use crate::cli::render::text::{counted, timestamp};
use crate::cli::{Reply, Result, Session, terminal};

pub async fn run(session: &Session, TokenArgs { cluster, uses, ttl }: TokenArgs) -> Result<Reply> {
    let uses = uses.unwrap_or((!cluster).into());
    let request = pb::TokenRequest { uses, lifetime_seconds: ttl, one_cluster: cluster };
    let pb::TokenReply { token, expires_ms } = session.connect().await?.token(request).await?;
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
