//! The commands that set up a coordinator and let nodes join it.

use std::path::Path;

use drover_proto::pb;
use serde_json::json;

use super::args::Init;
use super::outcome::{Error, Outcome, Reply};
use super::render::text::{counted, timestamp};
use super::session::Session;
use crate::server;

pub fn init(session: &Session, args: Init) -> Outcome {
    if args.local {
        return Err(Error::not_built("init --local"));
    }
    let config = session.config()?;
    let Init { dir, listen, addresses, operator, .. } = args;
    let made = server::init(server::InitOptions {
        dir: dir.clone(),
        listen,
        addresses,
        operator: operator.clone(),
        config: config.clone(),
    })
    .map(|made| made.addresses);
    let addresses = made.map_err(|error| Error::failed(format!("{error:#}")))?;
    let (dir, config) = (dir.to_string_lossy(), config.to_string_lossy());
    let text = format!(
        "Made a coordinator in {dir}, to be reached at {}.\n\
         Operator {operator}'s certificate is in {config}; keep that file secret.",
        addresses.join(", ")
    );
    let next = format!(
        "\nNext:\n  1. run the coordinator:  drover serve --dir {}\n  \
         2. make a join token:    drover token\n  \
         3. on each node:         drover-agent join TOKEN",
        shlex::try_quote(&dir).unwrap_or_default()
    );
    let json = json!({"dir": dir, "config": config, "operator": operator, "addresses": addresses});
    Ok(Reply::new(text, json).note(next))
}

pub async fn serve(dir: &Path) -> Outcome {
    drover_proto::logging::init();
    server::serve(dir).await.map_err(|error| Error::failed(format!("{error:#}")))?;
    Ok(Reply::default())
}

pub async fn token(session: &Session, uses: u32, lifetime_seconds: u32) -> Outcome {
    let request = pb::TokenRequest { uses, lifetime_seconds, one_cluster: false };
    let reply = session.connect().await?.token(request).await?.into_inner();
    let expires = timestamp(reply.expires_ms);
    let note = format!(
        "This token lets {} join until {expires}.\n\
         As root on the node, run `drover-agent join -` and paste it; then `drover-agent run`.",
        counted(uses as usize, "node")
    );
    Ok(Reply::new(&reply.token, json!({"token": reply.token, "expires": expires})).note(note))
}
