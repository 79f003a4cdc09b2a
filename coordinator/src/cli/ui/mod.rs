//! `drover ui`: a read-only page, served on loopback with the caller's certificate behind it.
//!
//! `feed` mirrors the coordinator, `gate` decides who gets in, `routes` gathers what a page needs,
//! and `pages` turns that into HTML. The browser only asks for the same page again.

mod feed;
mod gate;
mod pages;
mod routes;

use std::net::Ipv4Addr;
use std::sync::Arc;

use serde_json::json;
use tokio::net::TcpListener;

use self::feed::Feed;
use self::gate::Gate;
use super::outcome::{Error, Exit, Outcome, Reply};
use super::session::Session;
use super::{json, terminal};

#[derive(clap::Args)]
pub struct Options {
    /// The port on 127.0.0.1 [default: any free one]
    #[arg(long)]
    port: Option<u16>,
}

pub async fn ui(session: &Session, options: &Options) -> Outcome {
    let port = options.port.unwrap_or_default();
    let unusable = |error: std::io::Error| {
        let message = format!("cannot listen on 127.0.0.1:{port}: {error}");
        Error::new(Exit::Usage, "Usage", message, "choose another --port, or leave it out")
    };
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await.map_err(unusable)?;
    let address = listener.local_addr().map_err(unusable)?;
    let gate = Gate::new().map_err(|_| Error::failed("the system gives no random numbers"))?;
    let feed = Arc::new(Feed::new());
    let updates = feed.open(session).await?;

    let url = format!("http://{address}{}", gate.entrance());
    terminal::data(&if session.json { json::text(&json!({"url": url}), false) } else { url });
    terminal::note(
        "Open this link in a browser on this machine. It works once. Ctrl-C ends the page.",
    );
    let server = axum::serve(listener, routes::router(gate, feed.clone()));
    tokio::select! {
        served = server.into_future() => served.map_err(|error| Error::failed(error.to_string()))?,
        () = feed.follow(session, updates) => {}
        _ = tokio::signal::ctrl_c() => {}
    }
    Ok(Reply::default())
}
