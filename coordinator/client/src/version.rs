//! Whether this client and the coordinator are of releases that work together.

use drover_proto::pb::upkeep_client::UpkeepClient;
use drover_proto::{Version, pb};
use tonic::Code;
use tonic::transport::Channel;

use crate::{Error, Result};

/// What both ends call this one in messages about versions.
const PEER: &str = "the command";

/// The releases of the coordinator and its agents.
#[derive(Clone, Debug)]
pub struct Versions {
    /// The coordinator's release.
    pub coordinator: Version,
    /// The agents that are connected, or were refused for their version.
    pub agents: Vec<pb::AgentVersion>,
}

impl Versions {
    /// Fails when the coordinator's release cannot work with this one.
    pub(crate) async fn exchange(channel: Channel, list_agents: bool) -> Result<Self> {
        let request =
            pb::VersionsRequest { version: Version::own().to_string(), agents: list_agents };
        let reply = match UpkeepClient::new(channel).versions(request).await {
            Err(status) if status.code() == Code::Unimplemented => pb::VersionsReply::default(),
            Err(status) if status.code() == Code::FailedPrecondition => {
                return Err(Error::VersionMismatch(status.message().to_owned()));
            }
            reply => reply?.into_inner(),
        };
        let coordinator = Version::of_peer(&reply.version);
        Version::own().check(PEER, coordinator).map_err(Error::VersionMismatch)?;
        Ok(Self { coordinator, agents: reply.agents })
    }

    /// Says which end to upgrade, when this client and the coordinator are of different releases.
    pub fn warning(&self) -> Option<String> {
        Version::own().remark(PEER, self.coordinator)
    }
}
