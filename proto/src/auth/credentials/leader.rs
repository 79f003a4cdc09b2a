//! Finding the leader among several coordinators, and remembering where they all are.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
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
const RETRY_DELAY: Duration = Duration::from_millis(100);

pub struct Leader {
    pub channel: Channel,
    answer: Answer,
}

/// What a coordinator said when asked who leads.
enum Answer {
    /// The coordinators that share the store, and the stream of changes to that list.
    Roster(pb::Roster, Box<Streaming<pb::Roster>>),
    /// It is of a release that has no standby.
    Unimplemented,
    /// It hung up after the handshake, which is also how TLS 1.3 rejects a certificate.
    HungUp,
}

fn addresses(roster: &pb::Roster) -> BTreeSet<String> {
    roster.coordinators.iter().flat_map(|it| it.addresses.iter().cloned()).collect()
}

/// Learnt addresses go beside the credentials, which may be read-only or edited by hand. A pipe has no such file.
fn address_cache(credentials_file: &Path) -> io::Result<PathBuf> {
    Ok(credentials_file.canonicalize()?.with_added_extension("addresses"))
}

impl Credentials {
    /// Also tries the addresses learnt earlier with these credentials' file, and notes those that the leader names.
    pub async fn find_leader(&self, file: &Path) -> anyhow::Result<Leader> {
        let cached =
            address_cache(file).and_then(|path| files::read_text(&path)).unwrap_or_default();
        let cached: BTreeSet<String> = cached.split_whitespace().map(str::to_owned).collect();
        let leader = find(self, cached.clone()).await?;
        if let Answer::Roster(roster, _) = &leader.answer
            && let named = addresses(roster)
            && named != cached
        {
            let lines: String = named.iter().map(|address| format!("{address}\n")).collect();
            if let Err(error) =
                address_cache(file).and_then(|path| files::write_private(&path, lines.as_bytes()))
            {
                tracing::warn!("cannot note the coordinators' addresses: {error}");
            }
        }
        Ok(leader)
    }
}

/// `learnt` are the addresses that coordinators have named, which only those with a shared store do.
pub async fn find(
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
    /// Ends when a coordinator may have been added or forgotten, and the leader should be found again.
    pub async fn regrouped(&mut self) {
        match &mut self.answer {
            Answer::Roster(roster, changes) => {
                while let Ok(Some(now)) = changes.message().await {
                    if addresses(&now) != addresses(roster) {
                        return;
                    }
                }
            }
            Answer::Unimplemented => {}
            Answer::HungUp => return,
        }
        std::future::pending().await
    }
}

/// Asks all addresses at once, so that a dead or frozen one costs no time.
/// Returns `None` if an answer has added to `learnt`, so that the search begins again.
async fn search(
    credentials: &Credentials,
    learnt: &mut BTreeSet<String>,
) -> anyhow::Result<Option<Leader>> {
    let mut asking = JoinSet::new();
    let (known, has_standby) = (learnt.len(), !learnt.is_empty());
    for address in BTreeSet::from_iter(credentials.addresses.iter().chain(&*learnt)) {
        asking.spawn(ask(credentials.clone(), address.clone(), has_standby));
    }
    let (mut failures, mut takeover_deadline, mut last_resort) = (BTreeMap::new(), None, None);
    loop {
        let next = match takeover_deadline {
            Some(deadline) => timeout_at(deadline, asking.join_next()).await.ok().flatten(),
            None => asking.join_next().await,
        };
        let Some(Ok((address, answer))) = next else { break };
        if let Ok(Leader { answer: Answer::Roster(roster, _), .. }) = &answer {
            learnt.extend(addresses(roster));
            if learnt.len() > known {
                return Ok(None);
            }
        }
        let mut standing_by = None;
        let failure = match answer {
            Ok(Leader { answer: Answer::Roster(roster, changes), .. }) if !roster.leads => {
                takeover_deadline.get_or_insert_with(|| Instant::now() + TAKEOVER);
                standing_by = Some(changes);
                format!("the coordinator at {address} is standing by, and no leader answers")
            }
            // The caller's own call will show why.
            Ok(hung_up @ Leader { answer: Answer::HungUp, .. }) => {
                last_resort = Some(hung_up);
                format!("the coordinator at {address} hung up")
            }
            Ok(leader) => return Ok(Some(leader)),
            Err(why) => format!("cannot reach the coordinator at {address}: {why}"),
        };
        failures.insert(address.clone(), failure);
        if takeover_deadline.is_some() {
            let credentials = credentials.clone();
            asking.spawn(async move {
                match standing_by {
                    // A standby's stream breaks when it takes the lead.
                    Some(mut changes) => while let Ok(Some(_)) = changes.message().await {},
                    None => tokio::time::sleep(10 * RETRY_DELAY).await,
                }
                tokio::time::sleep(RETRY_DELAY).await;
                ask(credentials, address, has_standby).await
            });
        }
    }
    match last_resort.filter(|_| takeover_deadline.is_none()) {
        Some(leader) => Ok(Some(leader)),
        None if failures.is_empty() => Err(anyhow!("no coordinator address is configured")),
        None => Err(anyhow!(Vec::from_iter(failures.into_values()).join("; "))),
    }
}

async fn ask(
    credentials: Credentials,
    address: String,
    has_standby: bool,
) -> (String, Result<Leader, String>) {
    let once = || ask_once(&credentials, &address, has_standby);
    let answer = match once().await {
        // A coordinator ends all its connections when it takes or loses the lead.
        Ok(Leader { answer: Answer::HungUp, .. }) => once().await,
        answer => answer,
    };
    (address, answer)
}

async fn ask_once(
    credentials: &Credentials,
    address: &str,
    has_standby: bool,
) -> Result<Leader, String> {
    let connected = credentials.connect_to(address, has_standby).await;
    let channel = connected.map_err(|error| error.root_cause().to_string())?;
    let mut client = LeadershipClient::new(channel.clone());
    let follow = async {
        let mut changes = client.follow(pb::FollowRequest {}).await?.into_inner();
        Ok::<_, tonic::Status>((changes.message().await?, changes))
    };
    let answer = match timeout(ANSWER_LIMIT, follow).await {
        Ok(Ok((Some(roster), changes))) => Answer::Roster(roster, Box::new(changes)),
        Ok(Err(status)) if status.code() == tonic::Code::Unimplemented => Answer::Unimplemented,
        Ok(_) => Answer::HungUp,
        Err(_) => return Err("it does not answer".to_owned()),
    };
    Ok(Leader { channel, answer })
}
