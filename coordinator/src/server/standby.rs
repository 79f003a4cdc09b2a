//! Waiting for the lead, and telling clients who has it.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::anyhow;
use drover_proto::pb::leadership_server::{Leadership, LeadershipServer};
use drover_proto::{pb, service};
use futures_util::FutureExt;
use futures_util::stream::{BoxStream, StreamExt};
use tokio::sync::watch;
use tokio::task::block_in_place;
use tokio_stream::wrappers::WatchStream;
use tonic::service::Routes;
use tonic::{Request, Response, Status};

use super::pki::Authority;
use super::{Post, listener, storage};
use crate::images::Http;
use crate::store::{Candidate, Postgres, PostgresUrl, RosterEntry, is_transient};

const BETWEEN_TRIES: Duration = Duration::from_millis(500);

pub struct Herald {
    leads: bool,
    roster: watch::Receiver<Vec<RosterEntry>>,
}

pub fn herald(post: &Post, leads: bool) -> LeadershipServer<Herald> {
    LeadershipServer::new(Herald { leads, roster: post.roster.subscribe() })
}

#[tonic::async_trait]
impl Leadership for Herald {
    type FollowStream = BoxStream<'static, Result<pb::Roster, Status>>;

    /// Every role needs this to find the leader, and TLS has shown that the caller has one.
    async fn follow(
        &self,
        _: Request<pb::FollowRequest>,
    ) -> Result<Response<Self::FollowStream>, Status> {
        let (leads, rosters) = (self.leads, WatchStream::new(self.roster.clone()));
        let told = rosters.map(move |members| {
            let tell = |RosterEntry { addresses, leads, present }| pb::Coordinator {
                addresses,
                leads,
                present,
            };
            Ok(pb::Roster { leads, coordinators: members.into_iter().map(tell).collect() })
        });
        Ok(Response::new(told.boxed()))
    }
}

/// One term as a standby. Gives the store once this coordinator leads.
pub async fn stand_by(
    post: Arc<Post>,
    url: PostgresUrl,
    starting: bool,
) -> anyhow::Result<Postgres> {
    // Better found now than at a takeover.
    Http::new(&post.settings.images).map_err(|failure| anyhow!("{failure}; {}", failure.hint))?;
    let (authority, life) = (Authority::load(&post.dir)?, post.settings.certificates.coordinator);
    let incoming = listener::secured(post.incoming()?, move || authority.server_tls(life))?;
    let refuse = async || {
        Status::unavailable("this coordinator is standing by; ask the one that leads")
            .into_http::<axum::body::Body>()
    };
    let routes =
        Routes::from(axum::Router::new().fallback(refuse)).add_service(herald(&post, false));
    let server = super::grpc().add_routes(routes.add_service(post.probes.health(false)));
    tokio::spawn(server.serve_with_incoming(incoming.map(Ok::<_, Infallible>)));
    await_lead(post, url, starting).await
}

/// While `starting`, a mistake in the settings ends the wait; later, anything that the database says may pass.
async fn await_lead(
    post: Arc<Post>,
    url: PostgresUrl,
    mut starting: bool,
) -> anyhow::Result<Postgres> {
    let candidate =
        Candidate { addresses: post.settings.addresses.clone(), roster: post.roster.clone() };
    let (mut session, mut said) = (None, String::new());
    let mut watchdog = service::Watchdog::start();
    loop {
        // From this loop, because a standby that has stopped trying is of no use.
        if watchdog.hungry().now_or_never().is_some() {
            watchdog.feed();
        }
        // After a lost lead, this gives another coordinator the first try.
        if !starting || !said.is_empty() {
            tokio::time::sleep(BETWEEN_TRIES).await;
        }
        let tried = block_in_place(|| {
            let mut store = session.take().map_or_else(|| storage::shared(&post.dir, &url), Ok)?;
            anyhow::Ok((store.try_to_lead(&candidate)?, store))
        });
        let news = match tried {
            Ok((true, store)) => return Ok(store),
            Ok((false, store)) => {
                (session, starting) = (Some(store), false);
                format!("standing by on {}: another coordinator leads", post.settings.listen)
            }
            Err(error)
                if is_transient(&error) || !starting && error.is::<tokio_postgres::Error>() =>
            {
                format!("standing by, and trying again: {error:#}")
            }
            Err(error) => return Err(error),
        };
        if said != news {
            said = news;
            service::ready(&said);
            if session.is_some() { tracing::info!("{said}") } else { tracing::warn!("{said}") }
        }
    }
}
