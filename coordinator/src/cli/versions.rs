//! Whether this command, the coordinator and the agents are of releases that work together.

use drover_proto::pb::finding::Level;
use drover_proto::pb::upkeep_client::UpkeepClient;
use drover_proto::{Version, pb};
use serde_json::{Value, json};
use tonic::Code;
use tonic::transport::Channel;

use super::outcome::{Error, Exit};
use super::render::text::{grouped, some_of};

const COMMAND: &str = "the command";

pub struct Versions {
    coordinator: Version,
    agents: Vec<pb::AgentVersion>,
}

impl Versions {
    /// Fails when the coordinator's release cannot work with this one.
    pub async fn exchange(channel: Channel, agents: bool) -> Result<Self, Error> {
        let refuse = |why: &str| {
            let hint = "upgrade the coordinator first, then agents and commands";
            Error::new(Exit::Failed, "VersionMismatch", why, hint)
        };
        let request = pb::VersionsRequest { version: Version::own().to_string(), agents };
        let reply = match UpkeepClient::new(channel).versions(request).await {
            Ok(reply) => reply.into_inner(),
            Err(status) if status.code() == Code::Unimplemented => pb::VersionsReply::default(),
            Err(status) if status.code() == Code::FailedPrecondition => {
                return Err(refuse(status.message()));
            }
            Err(status) => return Err(status.into()),
        };
        let coordinator = Version::of_peer(&reply.version);
        Version::own().check(COMMAND, coordinator).map_err(|why| refuse(&why))?;
        Ok(Self { coordinator, agents: reply.agents })
    }

    /// For `doctor`; the coordinator speaks for the agents there.
    pub fn finding(&self) -> Option<pb::Finding> {
        Some(pb::Finding {
            level: Level::Warning.into(),
            check: "version".to_owned(),
            message: Version::own().remark(COMMAND, self.coordinator)?,
            ..Default::default()
        })
    }

    /// A line for each version that is not the coordinator's.
    pub fn remarks(&self) -> String {
        let own = self.finding().map(|finding| format!("warning: {}\n", finding.message));
        let odd = self.agents.iter().filter(|agent| !agent.remark.is_empty());
        let alike = grouped(odd, |agent| (agent.refused, &agent.remark));
        let lines = alike.into_iter().map(|((refused, remark), agents)| {
            let level = if refused { "error" } else { "warning" };
            format!("{level}: {}: {remark}\n", some_of(agents.iter().map(|agent| &agent.node)))
        });
        own.into_iter().chain(lines).collect()
    }

    pub fn json(&self) -> Value {
        let agents = self.agents.iter().map(|it| {
            let remark = Some(&it.remark).filter(|remark| !remark.is_empty());
            json!({
                "cluster": it.cluster, "node": it.node, "version": it.version,
                "refused": it.refused, "remark": remark,
            })
        });
        json!({"versions": {
            "command": Version::own().to_string(),
            "coordinator": self.coordinator.to_string(),
            "agents": Vec::from_iter(agents),
        }})
    }
}
