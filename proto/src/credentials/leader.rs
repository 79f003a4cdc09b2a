//! Finding the leader among several coordinators, and remembering where they all are.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::anyhow;
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout, timeout_at};
use tonic::Streaming;
use tonic::transport::Channel;

use crate::pb::leadership_client::LeadershipClient;
use crate::{Credentials, files, pb};

const ANSWER_LIMIT: Duration = Duration::from_secs(10);
/// How long a standby is waited for: longer than a frozen leader keeps the lead.
const TAKEOVER: Duration = Duration::from_secs(15);
const BEFORE_ASKING_AGAIN: Duration = Duration::from_millis(100);

pub struct Leader {
    pub channel: Channel,
    /// None from a release that has no standby.
    pub roster: Option<pb::Roster>,
    changes: Option<Streaming<pb::Roster>>,
}

fn addresses(roster: &pb::Roster) -> BTreeSet<String> {
    roster.coordinators.iter().flat_map(|it| it.addresses.iter().cloned()).collect()
}

/// Beside the credentials, which may be read-only or edited by hand.
fn notebook(credentials_file: &Path) -> PathBuf {
    credentials_file.with_added_extension("addresses")
}

impl Credentials {
    /// Also tries the addresses learnt earlier with these credentials' file, and notes those that the leader names.
    pub async fn find_leader(&self, file: &Path) -> anyhow::Result<Leader> {
        let noted = files::read_text(&notebook(file)).unwrap_or_default();
        let noted: BTreeSet<String> = noted.split_whitespace().map(str::to_owned).collect();
        let leader = among(self, noted.clone()).await?;
        if let Some(named) = leader.roster.as_ref().map(addresses).filter(|named| *named != noted) {
            let lines: String = named.iter().map(|address| format!("{address}\n")).collect();
            if let Err(error) = files::write_private(&notebook(file), lines.as_bytes()) {
                tracing::warn!("cannot note the coordinators' addresses: {error}");
            }
        }
        Ok(leader)
    }
}

/// `learnt` are the addresses that coordinators have named, which only those with a shared store do.
pub async fn among(
    credentials: &Credentials,
    mut learnt: BTreeSet<String>,
) -> anyhow::Result<Leader> {
    loop {
        if let Some(leader) = search(credentials, &mut learnt).await? {
            return Ok(leader);
        }
    }
}

impl Leader {
    /// Ends when a coordinator has been added or forgotten, and the leader should be found again.
    pub async fn regrouped(&mut self) {
        if let (Some(roster), Some(changes)) = (&self.roster, &mut self.changes) {
            while let Ok(Some(now)) = changes.message().await {
                if addresses(&now) != addresses(roster) {
                    return;
                }
            }
        }
        std::future::pending().await
    }
}

/// Asks all addresses at once, so that a dead or frozen one costs no time.
/// Gives none if an answer has added to `learnt`.
async fn search(
    credentials: &Credentials,
    learnt: &mut BTreeSet<String>,
) -> anyhow::Result<Option<Leader>> {
    let mut asking = JoinSet::new();
    let (known, has_standby) = (learnt.len(), !learnt.is_empty());
    for address in BTreeSet::from_iter(credentials.addresses.iter().chain(&*learnt)) {
        asking.spawn(ask(credentials.clone(), address.clone(), has_standby));
    }
    let (mut failures, mut patience, mut last_resort) = (BTreeMap::new(), None, None);
    loop {
        let next = match patience {
            Some(deadline) => timeout_at(deadline, asking.join_next()).await.ok().flatten(),
            None => asking.join_next().await,
        };
        let Some(Ok((address, answer))) = next else { break };
        let mut changes = None;
        let failure = match answer {
            Answer::Reached(reached) => {
                learnt.extend(reached.roster.iter().flat_map(addresses));
                if learnt.len() > known {
                    return Ok(None);
                }
                if reached.roster.as_ref().is_none_or(|roster| roster.leads) {
                    return Ok(Some(*reached));
                }
                patience.get_or_insert_with(|| Instant::now() + TAKEOVER);
                changes = reached.changes;
                format!("the coordinator at {address} is standing by, and no leader answers")
            }
            Answer::Broke(channel) => {
                last_resort = Some(Leader { channel, roster: None, changes: None });
                format!("the coordinator at {address} hung up")
            }
            Answer::Unreached(why) => format!("cannot reach the coordinator at {address}: {why}"),
        };
        failures.insert(address.clone(), failure);
        if patience.is_some() {
            let credentials = credentials.clone();
            asking.spawn(async move {
                match changes {
                    // A standby's stream breaks when it takes the lead.
                    Some(mut changes) => while let Ok(Some(_)) = changes.message().await {},
                    None => tokio::time::sleep(10 * BEFORE_ASKING_AGAIN).await,
                }
                tokio::time::sleep(BEFORE_ASKING_AGAIN).await;
                ask(credentials, address, has_standby).await
            });
        }
    }
    match last_resort.filter(|_| patience.is_none()) {
        Some(leader) => Ok(Some(leader)),
        None if failures.is_empty() => Err(anyhow!("no coordinator address is configured")),
        None => Err(anyhow!(Vec::from_iter(failures.into_values()).join("; "))),
    }
}

enum Answer {
    Reached(Box<Leader>),
    /// After the handshake, which is how TLS 1.3 rejects a certificate. The caller's own call will tell.
    Broke(Channel),
    Unreached(String),
}

async fn ask(credentials: Credentials, address: String, has_standby: bool) -> (String, Answer) {
    let channel = match credentials.connect_to(&address, has_standby).await {
        Ok(channel) => channel,
        Err(error) => return (address, Answer::Unreached(error.root_cause().to_string())),
    };
    let mut client = LeadershipClient::new(channel.clone());
    let follow = async {
        let mut changes = client.follow(pb::FollowRequest {}).await?.into_inner();
        Ok::<_, tonic::Status>((changes.message().await?, Some(changes)))
    };
    let answer = match timeout(ANSWER_LIMIT, follow).await {
        Ok(Ok((roster, changes))) => Answer::Reached(Box::new(Leader { channel, roster, changes })),
        // A status that the coordinator sent has no cause; one made by the transport does.
        Ok(Err(status)) if std::error::Error::source(&status).is_some() => Answer::Broke(channel),
        Ok(Err(_)) => Answer::Reached(Box::new(Leader { channel, roster: None, changes: None })),
        Err(_) => Answer::Unreached("it does not answer".into()),
    };
    (address, answer)
}
