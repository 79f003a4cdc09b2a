//! Stands by until this coordinator becomes the leader.

use std::convert::Infallible;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use drover_proto::service;
use futures_util::{FutureExt, StreamExt};
use tokio::task::block_in_place;
use tonic::Status;
use tonic::service::Routes;

use crate::images::Http;
use crate::server::admin::move_store::move_records;
use crate::server::auth::listener;
use crate::server::data_dir::{self, Location, STORE_FILE, stores};
use crate::server::pki::Authority;
use crate::server::process::ProcessState;
use crate::store::{Candidate, Contents, Postgres, PostgresUrl, Store, is_transient};

const RETRY_DELAY: Duration = Duration::from_millis(500);

/// Refuses calls meanwhile. Gives the store once this coordinator leads.
pub async fn stand_by(
    process: Arc<ProcessState>,
    url: PostgresUrl,
    starting: bool,
) -> Result<Postgres> {
    let ProcessState { dir, settings, .. } = &*process;
    // A mistake in these settings is better found now than at a takeover.
    Http::new(&settings.images).map_err(|failure| anyhow!("{failure}; {}", failure.hint))?;
    let (authority, life) = (Authority::load(dir)?, settings.certificates.coordinator);
    let incoming = listener::with_tls(process.incoming()?, move || authority.server_tls(life))?;
    let refuse = async || {
        Status::unavailable("this coordinator is standing by; ask the one that leads")
            .into_http::<axum::body::Body>()
    };
    let server = process.grpc_server(Routes::from(axum::Router::new().fallback(refuse)), false);
    tokio::spawn(server.serve_with_incoming(incoming.map(Ok::<_, Infallible>)));
    await_lead(&process, &url, starting).await
}

/// While `starting`, a mistake in the settings ends the wait; later, every error of the database is retried.
async fn await_lead(
    process: &ProcessState,
    url: &PostgresUrl,
    mut starting: bool,
) -> Result<Postgres> {
    let ProcessState { dir, settings, roster, .. } = process;
    let candidate = Candidate { addresses: settings.addresses.clone(), roster: roster.clone() };
    let (mut session, mut last_status) = (None, String::new());
    let mut watchdog = service::Watchdog::start();
    loop {
        // Fed from this loop, because a standby that has stopped trying is of no use.
        if watchdog.hungry().now_or_never().is_some() {
            watchdog.feed();
        }
        // After a lost lead, this gives another coordinator the first try.
        if !starting || !last_status.is_empty() {
            tokio::time::sleep(RETRY_DELAY).await;
        }
        let tried = block_in_place(|| {
            let mut store = session.take().map_or_else(|| open_shared(dir, url), Ok)?;
            anyhow::Ok((store.try_to_lead(&candidate)?, store))
        });
        let status = match tried {
            Ok((true, store)) => return Ok(store),
            Ok((false, store)) => {
                (session, starting) = (Some(store), false);
                format!("standing by on {}: another coordinator leads", settings.listen)
            }
            Err(why) if is_transient(&why) || !starting && why.is::<tokio_postgres::Error>() => {
                format!("standing by, and trying again: {why:#}")
            }
            Err(error) => return Err(error),
        };
        if last_status != status {
            service::ready(&status);
            if session.is_some() {
                tracing::info!("{status}")
            } else {
                tracing::warn!("{status}")
            }
            last_status = status;
        }
    }
}

/// Connects to the shared store. The unused SQLite store of a fresh `drover init` is moved there first.
fn open_shared(dir: &Path, url: &PostgresUrl) -> Result<Postgres> {
    let (store, file) =
        (stores::connect_postgres(&data_dir::secret_key(dir)?, url)?, dir.join(STORE_FILE));
    if file.exists() {
        ensure!(
            store.contents()? == Contents::Nothing,
            "both {url} and {} hold a store of this coordinator; remove the file if it is the stale one, \
             or else run `DROP SCHEMA drover CASCADE` in the database and then `drover store move`",
            file.display()
        );
        let records = stores::open_sqlite(dir)?.load()?;
        if records.nodes.is_empty() && records.guests.is_empty() {
            move_records(dir, &Location::Sqlite, &Location::Postgres(url.clone()))?;
        }
    }
    let mut store = stores::expect_store(store, url)?;
    stores::expect_records(dir, &mut store, url)?;
    // A standby too must recognise a wiped store, should it be the first to start after a loss.
    if store.has_records()? {
        stores::note_served(dir)?;
    }
    Ok(store)
}
