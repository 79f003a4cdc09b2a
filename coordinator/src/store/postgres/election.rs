//! Elects the leader. Three things keep a second leader from doing harm:
//!
//! - The lead is an advisory lock, which the server takes back from a session that is silent for `LEASE`.
//! - A leader trusts its lead for less than that after each answer, so it stops serving first.
//! - Each new leader raises the term, and each write checks the term in its own transaction.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use tokio::sync::{Mutex, watch};
use tokio_postgres::{Client, GenericClient};

use super::tables::MIGRATIONS;
use crate::store::Lease;

const LEASE: Duration = Duration::from_secs(10);
/// Allows for clocks that run at different rates.
const MARGIN: Duration = Duration::from_secs(1);
const HEARTBEAT: Duration = Duration::from_secs(1);

/// `drover` in ASCII. Advisory locks are per database.
const LOCK: i64 = 0x6472_6f76_6572;

/// The server has no timer for a session that stops halfway through a request, so a standby ends that one.
const END_HUNG_LEADER: &str = "SELECT pg_terminate_backend(pid)
    FROM drover.state JOIN pg_stat_activity USING (pid) JOIN pg_locks USING (pid)
    WHERE beat < clock_timestamp() - 3 * make_interval(secs => $1)
    AND locktype = 'advisory' AND granted AND (classid::bigint << 32 | objid::bigint) = $2
    AND datname = current_database() AND usename = current_user";

const SIGN_IN: &str = "WITH gone AS (
        DELETE FROM drover.coordinators WHERE seen < now() - interval '7 days' AND addresses <> $1)
    INSERT INTO drover.coordinators VALUES ($1, now()) ON CONFLICT (addresses) DO UPDATE SET seen = now()";

const ROSTER: &str =
    "SELECT addresses, addresses = leader, seen > now() - make_interval(secs => $1)
    FROM drover.coordinators, drover.state ORDER BY addresses";

/// A coordinator as the database last heard of it.
#[derive(Clone, Debug, PartialEq)]
pub struct RosterEntry {
    pub addresses: Vec<String>,
    pub leads: bool,
    pub present: bool,
}

/// This coordinator, as one of those that share the store.
#[derive(Clone)]
pub struct Candidate {
    /// Where clients reach it.
    pub addresses: Vec<String>,
    /// Receives the list of all that share the store.
    pub roster: watch::Sender<Vec<RosterEntry>>,
}

impl Candidate {
    async fn sign_in(&self, client: &Client) -> Result<()> {
        client.execute(SIGN_IN, &[&self.addresses]).await?;
        let mut all = Vec::new();
        for row in client.query(ROSTER, &[&LEASE.as_secs_f64()]).await? {
            let (addresses, last_led, present) =
                (row.try_get(0)?, row.try_get::<_, bool>(1)?, row.try_get(2)?);
            all.push(RosterEntry { addresses, leads: last_led && present, present });
        }
        self.roster.send_if_modified(|held| std::mem::replace(held, all.clone()) != all);
        Ok(())
    }
}

pub fn renew(lease: &Lease, asked: Instant) {
    lease.renew(asked, LEASE - MARGIN);
}

/// Within a transaction it also locks the row, so that a new leader's term begins only after the commit.
pub async fn fence(client: &impl GenericClient, term: i64) -> Result<()> {
    let beat = "UPDATE drover.state SET beat = clock_timestamp() WHERE term = $1";
    ensure!(client.execute(beat, &[&term]).await? == 1, "another coordinator has taken the lead");
    Ok(())
}

pub async fn try_lock(client: &Client) -> Result<bool> {
    Ok(client.query_one("SELECT pg_try_advisory_lock($1)", &[&LOCK]).await?.try_get(0)?)
}

/// Gives the new term if the candidate has the lock. Otherwise ends the session of a leader that hangs.
pub async fn campaign(
    client: &mut Client,
    has_lock: bool,
    format: usize,
    candidate: &Candidate,
    lease: &Lease,
) -> Result<Option<i64>> {
    let asked = Instant::now();
    let term = if has_lock {
        Some(begin_term(client, format, candidate).await?)
    } else {
        client.execute(END_HUNG_LEADER, &[&LEASE.as_secs_f64(), &LOCK]).await?;
        None
    };
    candidate.sign_in(client).await?;
    Ok(term.inspect(|_| renew(lease, asked)))
}

async fn begin_term(client: &mut Client, format: usize, candidate: &Candidate) -> Result<i64> {
    let ms = LEASE.as_millis();
    let timers = format!(
        "SET idle_session_timeout = {ms}; SET idle_in_transaction_session_timeout = {ms}; SET tcp_user_timeout = {ms}"
    );
    client.batch_execute(&timers).await.context("drover needs PostgreSQL 14 or newer")?;
    let transaction = client.transaction().await?;
    for migration in MIGRATIONS.iter().skip(format) {
        transaction.batch_execute(migration).await?;
    }
    let begin = "UPDATE drover.state
        SET format = $1, term = term + 1, leader = $2, pid = pg_backend_pid(), beat = clock_timestamp()
        RETURNING term";
    let format = i32::try_from(MIGRATIONS.len())?;
    let term = transaction.query_one(begin, &[&format, &candidate.addresses]).await?.try_get(0)?;
    transaction.commit().await?;
    Ok(term)
}

/// Renews the lease until that fails.
pub async fn heartbeat(client: Arc<Mutex<Client>>, term: i64, lease: Lease, candidate: Candidate) {
    loop {
        tokio::time::sleep(HEARTBEAT).await;
        let client = client.lock().await;
        let asked = Instant::now();
        let confirmed = async {
            fence(&*client, term).await?;
            renew(&lease, asked);
            candidate.sign_in(&client).await
        };
        if let Err(error) = confirmed.await {
            return lease.end(format!("{error:#}"));
        }
    }
}
