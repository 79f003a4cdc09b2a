//! `drover ui`: a read-only page, served on loopback with the caller's certificate behind it.
//!
//! `mirror` keeps a copy of the coordinator's state, `auth` admits one browser, `routes` gathers
//! what a page needs, and `pages` turns that into HTML. The browser only polls the same page.

mod auth;
mod mirror;
mod pages;
mod request;
mod routes;

use std::net::Ipv4Addr;
use std::sync::Arc;

use serde_json::json;
use tokio::net::TcpListener;

use self::auth::Auth;
use self::mirror::{Mirror, State};
use super::{Error, Reply, Result, Session, json, terminal};

pub async fn serve(session: &Session, port: u16) -> Result<Reply> {
    let unusable = |error: std::io::Error| {
        let message = format!("cannot listen on 127.0.0.1:{port}: {error}");
        Error::usage(message, "choose another --port, or leave it out")
    };
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await.map_err(unusable)?;
    let address = listener.local_addr().map_err(unusable)?;
    let auth = Auth::new().map_err(|_| Error::failed("the system gives no random numbers"))?;
    let mirror = Arc::new(Mirror(State::new().into()));
    let connection = mirror.connect(session).await?;

    let url = format!("http://{address}{}", auth.login_path());
    terminal::stdout(&if session.json { json::text(&json!({"url": url}), false) } else { url });
    terminal::stderr(
        "Open this link in a browser on this machine. It works once. Ctrl-C stops serving it.",
    );
    let server = axum::serve(listener, routes::router(auth, mirror.clone()));
    tokio::select! {
        served = server.into_future() => served.map_err(Error::failed)?,
        () = mirror.follow(session, connection) => {}
        _ = tokio::signal::ctrl_c() => {}
    }
    Ok(Reply::default())
}
