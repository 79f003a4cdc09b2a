//! Tells clients which coordinators there are, and which one leads. A standby serves this too.

use drover_proto::pb::leadership_server::Leadership;
use futures_util::stream::{BoxStream, StreamExt};
use tokio::sync::watch;
use tokio_stream::wrappers::WatchStream;
use tonic::{Request, Response};

use super::Reply;
use crate::server::prelude::*;
use crate::store::RosterEntry;

pub struct RosterService {
    pub leads: bool,
    pub roster: watch::Receiver<Vec<RosterEntry>>,
}

#[tonic::async_trait]
impl Leadership for RosterService {
    type FollowStream = BoxStream<'static, Result<pb::Roster>>;

    /// Every role needs this to find the leader, and TLS has shown that the caller has a role.
    async fn follow(&self, _: Request<pb::FollowRequest>) -> Reply<Self::FollowStream> {
        let entry = |RosterEntry { addresses, leads, present }| pb::Coordinator {
            addresses,
            leads,
            present,
        };
        let leads = self.leads;
        let rosters = WatchStream::new(self.roster.clone()).map(move |roster| {
            Ok(pb::Roster { leads, coordinators: roster.into_iter().map(entry).collect() })
        });
        Ok(Response::new(rosters.boxed()))
    }
}
