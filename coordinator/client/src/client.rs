//! The connection to the leading coordinator, and the calls that take one request.

use std::path::{Path, PathBuf};

use drover_proto::pb::access_client::AccessClient;
use drover_proto::pb::apply_reply::Outcome;
use drover_proto::pb::leadership_client::LeadershipClient;
use drover_proto::pb::monitor_client::MonitorClient;
use drover_proto::pb::operators_client::OperatorsClient;
use drover_proto::pb::upkeep_client::UpkeepClient;
use drover_proto::{Certificate, Credentials, MAX_MESSAGE_BYTES, pb, renewal};
use tonic::transport::Channel;

use crate::plan::check_layers_were_read;
use crate::renewal::Renewer;
use crate::state::sort_key;
use crate::{Error, RenewalNotice, Result, Versions, access, config};

/// A connection to the leading coordinator. Clones share it.
///
/// A `target` is `FLEET`, `FLEET/GROUP` or `FLEET/VM`, or empty for everything. `*` and `?` are wildcards.
#[derive(Clone)]
pub struct Client {
    channel: Channel,
    config_path: PathBuf,
    credentials: Credentials,
    renewer: Renewer,
    /// Set when connecting renewed the certificate, or should have and could not.
    pub renewal_notice: Option<RenewalNotice>,
}

impl Client {
    /// Finds the leader among the config file's coordinators and checks its release. The
    /// certificate in the file is renewed whenever that is due, for as long as the client lives.
    pub async fn connect(config_path: &Path) -> Result<Self> {
        Self::open(config_path, Renewer::default()).await
    }

    /// Reads the config file again and finds the leader anew, as after a failover.
    pub async fn reconnect(&self) -> Result<Self> {
        Self::open(&self.config_path, self.renewer.clone()).await
    }

    /// Reads the config file only once, as it may be a pipe.
    async fn open(path: &Path, renewer: Renewer) -> Result<Self> {
        let credentials = config::load(path)?;
        let leader = credentials.find_leader(path).await;
        let channel = leader.map_err(|error| Error::Connect(format!("{error:#}")))?.channel;
        Versions::exchange(channel.clone(), false).await?;
        let renewal_notice = renewer.start(&channel, &credentials.certificate, path).await;
        Ok(Self { channel, config_path: path.to_owned(), credentials, renewer, renewal_notice })
    }

    pub(crate) fn channel(&self) -> Channel {
        self.channel.clone()
    }

    pub(crate) fn operators(&self) -> OperatorsClient<Channel> {
        OperatorsClient::new(self.channel()).max_decoding_message_size(MAX_MESSAGE_BYTES)
    }

    /// Renews the certificate in the config file now, due or not.
    pub async fn renew_certificate(&self) -> Result<Certificate> {
        if !renewal::is_renewable(&self.config_path) {
            return Err(Error::ReadOnlyConfig(self.config_path.clone()));
        }
        let checked = renewal::renew(&self.channel, &self.config_path, true).await;
        checked.map_err(Error::other)?.renewed.ok_or(Error::UnknownReply)
    }

    /// The state of a target, with its VMs in order of fleet, group and index.
    pub async fn status(&self, target: &str) -> Result<pb::StatusReply> {
        let mut status = self.operators().status(to_target(target)).await?.into_inner();
        status.vms.sort_by(|a, b| sort_key(a).cmp(&sort_key(b)));
        Ok(status)
    }

    /// The VMs of a target, in the same order. A target that does not exist has none.
    pub async fn vms(&self, target: &str) -> Result<Vec<pb::VmStatus>> {
        match self.status(target).await {
            Err(Error::NotFound(_)) => Ok(Vec::new()),
            status => Ok(status?.vms),
        }
    }

    /// The Proxmox task logs of one VM.
    pub async fn logs(&self, vm: &str) -> Result<pb::LogsReply> {
        Ok(self.operators().logs(to_target(vm)).await?.into_inner())
    }

    /// The placement, source and events of one VM.
    pub async fn explain(&self, vm: &str) -> Result<pb::ExplainReply> {
        Ok(self.operators().explain(to_target(vm)).await?.into_inner())
    }

    /// The latest `limit` commands, oldest first. An empty `fleet` means all.
    pub async fn history(&self, fleet: &str, limit: u32) -> Result<Vec<pb::HistoryEntry>> {
        let request = pb::HistoryRequest { fleet: fleet.to_owned(), limit };
        Ok(self.operators().history(request).await?.into_inner().entries)
    }

    /// Where the time of commands went, newest first.
    pub async fn timelines(&self, request: pb::TimelinesRequest) -> Result<Vec<pb::Timeline>> {
        Ok(MonitorClient::new(self.channel()).timelines(request).await?.into_inner().timelines)
    }

    /// Which nodes are connected. It asks no node, so it may be polled.
    pub async fn pulse(&self) -> Result<pb::PulseReply> {
        Ok(MonitorClient::new(self.channel()).pulse(pb::PulseRequest {}).await?.into_inner())
    }

    /// The quotas that the caller may see, and their use.
    pub async fn quotas(&self) -> Result<Vec<pb::QuotaStatus>> {
        let reply = MonitorClient::new(self.channel()).quotas(pb::QuotasRequest {}).await?;
        Ok(reply.into_inner().quotas)
    }

    /// Every node, with a fresh inventory from each that answers.
    pub async fn nodes(&self) -> Result<Vec<pb::NodeStatus>> {
        Ok(self.operators().nodes(pb::NodesRequest {}).await?.into_inner().nodes)
    }

    /// Cordons, uncordons, revokes or removes a node.
    pub async fn change_node(&self, request: pb::ChangeNodeRequest) -> Result<pb::ChangeNodeReply> {
        Ok(self.operators().change_node(request).await?.into_inner())
    }

    /// Makes a token that lets nodes join.
    pub async fn token(&self, request: pb::TokenRequest) -> Result<pb::TokenReply> {
        Ok(self.operators().token(request).await?.into_inner())
    }

    /// Stored images, base templates and replicas.
    pub async fn images(&self) -> Result<Vec<pb::ImageEntry>> {
        Ok(self.operators().images(pb::ImagesRequest {}).await?.into_inner().entries)
    }

    /// The images that nothing uses: those with the names or ids in `only`, or all if it is empty.
    pub async fn unused_images(&self, only: Vec<String>) -> Result<Vec<pb::ImageEntry>> {
        let request = pb::PruneRequest { only, dry_run: true, shown: None };
        Ok(self.operators().prune_images(request).await?.into_inner().entries)
    }

    /// Removes what [`unused_images`](Self::unused_images) gave, and no other image or volume.
    pub async fn prune_images(&self, unused: Vec<pb::ImageEntry>) -> Result<Vec<pb::ImageEntry>> {
        // The coordinator would take an empty list for all.
        if unused.is_empty() {
            return Ok(unused);
        }
        let only = unused.iter().map(|entry| entry.id.clone()).collect();
        let erases = unused.into_iter().flat_map(|it| it.erases).collect();
        let request = pb::PruneRequest { only, dry_run: false, shown: Some(pb::Shown { erases }) };
        Ok(self.operators().prune_images(request).await?.into_inner().entries)
    }

    /// Has the next apply download these images again, or all if `only` is empty. Gives their URLs.
    pub async fn update_images(&self, only: Vec<String>) -> Result<Vec<String>> {
        let request = pb::UpdateImagesRequest { only };
        Ok(self.operators().update_images(request).await?.into_inner().urls)
    }

    /// Runs the health checks. With `fix`, also removes what drover itself left behind.
    pub async fn doctor(&self, fix: bool) -> Result<Vec<pb::Finding>> {
        Ok(self.operators().doctor(pb::DoctorRequest { fix }).await?.into_inner().findings)
    }

    /// Puts a fleet's VMs on record again from their markers. Without a digest it only previews.
    /// Gives the plan, and the VMIDs of marked guests that cannot be recovered.
    pub async fn recover(&self, request: pb::RecoverRequest) -> Result<(pb::PlanReply, Vec<u32>)> {
        let mut upkeep =
            UpkeepClient::new(self.channel()).max_decoding_message_size(MAX_MESSAGE_BYTES);
        let reply = upkeep.recover(request.clone()).await?.into_inner();
        if let Some((source, plan)) = request.source.as_ref().zip(reply.plan.as_ref()) {
            check_layers_were_read(source, plan)?;
        }
        match (reply.outcome(), reply.plan.unwrap_or_default()) {
            (Outcome::Applied, plan) => Ok((plan, reply.left)),
            (Outcome::Refused, pb::PlanReply { errors, warnings, .. }) => {
                Err(Error::FleetRefused { errors, warnings })
            }
            (Outcome::Stale, _) => Err(Error::Stale),
            _ => Err(Error::UnknownReply),
        }
    }

    /// The coordinator's release and, with `list_agents`, those of the agents.
    pub async fn versions(&self, list_agents: bool) -> Result<Versions> {
        Versions::exchange(self.channel(), list_agents).await
    }

    /// The coordinators that share the store. Empty with SQLite.
    pub async fn coordinators(&self) -> Result<Vec<pb::Coordinator>> {
        let rosters = LeadershipClient::new(self.channel()).follow(pb::FollowRequest {}).await?;
        Ok(rosters.into_inner().message().await?.ok_or(Error::UnknownReply)?.coordinators)
    }

    /// Adds an operator and gives its credentials. The request's `csr_pem` is filled in here.
    pub async fn add_operator(
        &self,
        request: pb::AddOperatorRequest,
    ) -> Result<(Credentials, pb::OperatorEntry)> {
        access::issue(self.channel(), &self.credentials, request).await
    }

    /// Every operator and viewer, revoked ones too.
    pub async fn list_operators(&self) -> Result<Vec<pb::OperatorEntry>> {
        let mut access = AccessClient::new(self.channel());
        Ok(access.list_operators(pb::ListOperatorsRequest {}).await?.into_inner().operators)
    }

    /// Revokes an operator's certificates and closes its connections.
    pub async fn revoke_operator(&self, name: String) -> Result<pb::OperatorEntry> {
        let mut access = AccessClient::new(self.channel());
        Ok(access.revoke_operator(pb::RevokeOperatorRequest { name }).await?.into_inner())
    }
}

pub fn to_target(path: &str) -> pb::Target {
    pb::Target { path: path.to_owned() }
}
