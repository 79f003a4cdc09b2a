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
const BEFORE_ASKING_AGAIN: Duration = Duration::from_millis(100);

pub struct Leader {
    pub channel: Channel,
    word: Word,
}

/// What a coordinator said when asked who leads.
enum Word {
    /// With the stream of later ones.
    Roster(pb::Roster, Box<Streaming<pb::Roster>>),
    /// It is of a release that has no standby.
    NotUnderstood,
    /// It hung up after the handshake, which is also how TLS 1.3 rejects a certificate.
    Nothing,
}

fn addresses(roster: &pb::Roster) -> BTreeSet<String> {
    roster.coordinators.iter().flat_map(|it| it.addresses.iter().cloned()).collect()
}

/// Beside the credentials, which may be read-only or edited by hand. A pipe has none.
fn notebook(credentials_file: &Path) -> io::Result<PathBuf> {
    Ok(credentials_file.canonicalize()?.with_added_extension("addresses"))
}

impl Credentials {
    /// Also tries the addresses learnt earlier with these credentials' file, and notes those that the leader names.
    pub async fn find_leader(&self, file: &Path) -> anyhow::Result<Leader> {
        let noted = notebook(file).and_then(|path| files::read_text(&path)).unwrap_or_default();
        let noted: BTreeSet<String> = noted.split_whitespace().map(str::to_owned).collect();
        let leader = among(self, noted.clone()).await?;
        if let Word::Roster(roster, _) = &leader.word
            && let named = addresses(roster)
            && named != noted
        {
            let lines: String = named.iter().map(|address| format!("{address}\n")).collect();
            if let Err(error) =
                notebook(file).and_then(|path| files::write_private(&path, lines.as_bytes()))
            {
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
    /// Ends when a coordinator may have been added or forgotten, and the leader should be found again.
    pub async fn regrouped(&mut self) {
        match &mut self.word {
            Word::Roster(roster, changes) => {
                while let Ok(Some(now)) = changes.message().await {
                    if addresses(&now) != addresses(roster) {
                        return;
                    }
                }
            }
            Word::NotUnderstood => {}
            Word::Nothing => return,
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
        if let Ok(Leader { word: Word::Roster(roster, _), .. }) = &answer {
            learnt.extend(addresses(roster));
            if learnt.len() > known {
                return Ok(None);
            }
        }
        let mut standing_by = None;
        let failure = match answer {
            Ok(Leader { word: Word::Roster(roster, changes), .. }) if !roster.leads => {
                patience.get_or_insert_with(|| Instant::now() + TAKEOVER);
                standing_by = Some(changes);
                format!("the coordinator at {address} is standing by, and no leader answers")
            }
            // The caller's own call will show why.
            Ok(silent @ Leader { word: Word::Nothing, .. }) => {
                last_resort = Some(silent);
                format!("the coordinator at {address} hung up")
            }
            Ok(leader) => return Ok(Some(leader)),
            Err(why) => format!("cannot reach the coordinator at {address}: {why}"),
        };
        failures.insert(address.clone(), failure);
        if patience.is_some() {
            let credentials = credentials.clone();
            asking.spawn(async move {
                match standing_by {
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

async fn ask(
    credentials: Credentials,
    address: String,
    has_standby: bool,
) -> (String, Result<Leader, String>) {
    let once = || ask_once(&credentials, &address, has_standby);
    let answer = match once().await {
        // A coordinator ends all its connections when it takes or loses the lead.
        Ok(Leader { word: Word::Nothing, .. }) => once().await,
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
    let word = match timeout(ANSWER_LIMIT, follow).await {
        Ok(Ok((Some(roster), changes))) => Word::Roster(roster, Box::new(changes)),
        Ok(Err(status)) if status.code() == tonic::Code::Unimplemented => Word::NotUnderstood,
        Ok(_) => Word::Nothing,
        Err(_) => return Err("it does not answer".to_owned()),
    };
    Ok(Leader { channel, word })
}
