//! What lasts as long as the process, whether it leads or stands by.

use std::net::TcpListener;
use std::path::PathBuf;
use std::time::Duration;

use drover_proto::pb::leadership_server::LeadershipServer;
use tokio::sync::watch;
use tonic::service::Routes;
use tonic::transport::server::{Router, Server, TcpIncoming};

use super::data_dir::Settings;
use super::monitor::Probes;
use super::rpc::leadership::RosterService;
use crate::store::RosterEntry;

pub struct ProcessState {
    pub dir: PathBuf,
    pub settings: Settings,
    pub listener: TcpListener,
    pub probes: Probes,
    /// The coordinators that share the store.
    pub roster: watch::Sender<Vec<RosterEntry>>,
}

impl ProcessState {
    /// Accepts connections on the calling runtime.
    pub fn incoming(&self) -> std::io::Result<TcpIncoming> {
        let listener = tokio::net::TcpListener::from_std(self.listener.try_clone()?)?;
        Ok(TcpIncoming::from(listener).with_nodelay(Some(true)))
    }

    /// Serves `routes`, and the leadership and health services that every coordinator has.
    pub fn grpc_server(&self, routes: Routes, leads: bool) -> Router {
        let leadership = RosterService { leads, roster: self.roster.subscribe() };
        Server::builder()
            .http2_keepalive_interval(Some(Duration::from_secs(5)))
            .http2_keepalive_timeout(Some(Duration::from_secs(15)))
            .initial_stream_window_size(4 << 20)
            .initial_connection_window_size(16 << 20)
            .add_routes(routes)
            .add_service(LeadershipServer::new(leadership))
            .add_service(self.probes.health(leads))
    }
}
