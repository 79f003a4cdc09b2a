//! One session with the database. It is never reconnected: leadership is a lock of that session, and
//! after any failure the coordinator starts again from what the database holds.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use drover_proto::{Uid, pb};
use tokio::runtime::{Builder, Runtime};
use tokio::sync::Mutex;
use tokio_postgres::{Client, IsolationLevel};

use super::errors::{TimedOut, describe};
use super::tables::{self, MIGRATIONS, TABLES, Writer, contents, has_records, has_tables};
use super::{Candidate, Contents, PostgresUrl, election};
use crate::store::rows::Batch;
use crate::store::{Change, Dump, Lease, Row, Store};

/// For what takes a moment when all is well.
const BRIEF: Duration = Duration::from_secs(10);
/// For what grows with the fleet.
const LONG: Duration = Duration::from_secs(600);

pub struct Postgres {
    url: PostgresUrl,
    /// Stands for the coordinator's secret key, so that a stranger's store is not served.
    owner: String,
    /// Drives the connection and the heartbeat, however busy the coordinator is.
    runtime: Option<Runtime>,
    client: Arc<Mutex<Client>>,
    /// The session ends when this does.
    lease: Lease,
    /// Set once it leads. Each leader has a higher one than the last.
    term: Option<i64>,
}

/// On a thread of its own, because the caller may be within another runtime.
fn wait<T: Send>(
    runtime: Option<&Runtime>,
    limit: Duration,
    work: impl AsyncFnOnce() -> Result<T> + Send,
) -> Result<T> {
    let runtime = runtime.context("the session is closed")?;
    let limited = async || tokio::time::timeout(limit, work()).await.map_err(|_| TimedOut)?;
    std::thread::scope(|scope| scope.spawn(|| runtime.block_on(limited())).join())
        .map_err(|_| anyhow!("the database's driver failed"))?
}

impl Postgres {
    /// Changes nothing in the database, and does not lead.
    pub fn connect(url: &PostgresUrl, owner: &str) -> Result<Self> {
        let failed = || format!("cannot connect to the store {url}");
        let (config, tls) = (url.config(), url.tls.connector().with_context(failed)?);
        let runtime = Some(Builder::new_multi_thread().worker_threads(1).enable_all().build()?);
        let lease = Lease::open();
        let connected = wait(runtime.as_ref(), 2 * BRIEF, async || {
            let (client, connection) = config.connect(tls).await?;
            let lease = lease.clone();
            tokio::spawn(async move {
                tokio::select! {
                    ended = connection => {
                        let why = ended.err().map_or("it closed the connection".into(), |error| describe(&error));
                        lease.end(format!("lost the database: {why}"));
                    }
                    _ = lease.ended() => {}
                }
            });
            // A commit must be durable once it returns, whatever the server's default.
            let settings = "SET client_min_messages = warning; SET jit = off;
                SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') = 'off'";
            client.batch_execute(settings).await?;
            Ok(Arc::new(Mutex::new(client)))
        });
        match connected {
            Ok(client) => {
                let (url, owner) = (url.clone(), owner.into());
                Ok(Self { url, owner, runtime, client, lease, term: None })
            }
            Err(error) => {
                runtime.into_iter().for_each(Runtime::shutdown_background);
                Err(error.context(failed()))
            }
        }
    }

    /// The limit includes the wait for the connection, which the heartbeat shares.
    fn with_client<T: Send>(
        &self,
        limit: Duration,
        work: impl AsyncFnOnce(&mut Client) -> Result<T> + Send,
    ) -> Result<T> {
        wait(self.runtime.as_ref(), limit, async || work(&mut *self.client.lock().await).await)
    }

    /// Refuses a store that this coordinator must not use.
    pub fn contents(&self) -> Result<Contents> {
        self.with_client(BRIEF, async |client| contents(client, &self.owner).await)
            .with_context(|| format!("cannot use the store {}", self.url))
    }

    /// Drops the tables of a store that has lost its records, so that it can be filled again.
    pub fn clear_remains(&self) -> Result<()> {
        self.with_client(BRIEF, async |client| {
            ensure!(!has_records(client).await?, "it has records again");
            Ok(client.batch_execute(&format!("DROP TABLE IF EXISTS {}", TABLES.join(", "))).await?)
        })
    }

    pub fn lease(&self) -> Lease {
        self.lease.clone()
    }

    /// Takes the leader's lock, if it is free, for as long as this session lasts.
    pub fn try_lock(&self) -> Result<bool> {
        self.with_client(BRIEF, async |client| election::try_lock(client).await)
    }

    /// Signs the candidate in, and makes it the leader if there is none.
    pub fn try_to_lead(&mut self, candidate: &Candidate) -> Result<bool> {
        let locked = self.try_lock()?;
        let term = self.with_client(BRIEF, async |client| {
            let Contents::Store { format } = contents(client, &self.owner).await? else {
                bail!("it is empty");
            };
            election::campaign(client, locked, format, candidate, &self.lease).await
        });
        self.term = term.with_context(|| format!("cannot use the store {}", self.url))?;
        if let (Some(term), Some(runtime)) = (self.term, &self.runtime) {
            let (client, candidate) = (self.client.clone(), candidate.clone());
            runtime.spawn(election::heartbeat(client, term, self.lease(), candidate));
        }
        Ok(locked)
    }

    /// Marks the store as one that no coordinator may serve again.
    pub fn retire(&self) -> Result<()> {
        let retire = "UPDATE drover.state SET moved = true, term = term + 1";
        self.with_client(BRIEF, async |client| Ok(client.batch_execute(retire).await?))
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        self.lease.give_up();
        self.runtime.take().into_iter().for_each(Runtime::shutdown_background);
    }
}

impl Store for Postgres {
    fn rows(&mut self) -> Result<Vec<Row>> {
        let rows = self.with_client(LONG, async |client| tables::rows(client).await);
        rows.inspect_err(|error| self.lease.end(format!("a read failed: {error:#}")))
    }

    fn has_records(&mut self) -> Result<bool> {
        self.with_client(BRIEF, async |client| has_records(client).await)
    }

    /// A failure ends the lead, since the changes may have been stored all the same.
    fn commit(&mut self, changes: &[Change]) -> Result<()> {
        let (term, batch) = (self.term.context("only the leader writes")?, Batch::of(changes)?);
        let confirmed = |asked| election::renew(&self.lease, asked);
        let committed = self.with_client(LONG, async |client| {
            let transaction = client.transaction().await?;
            election::fence(&transaction, term).await?;
            Writer { transaction: &transaction, confirmed: &confirmed }.write(&batch).await?;
            Ok(transaction.commit().await?)
        });
        committed.inspect_err(|error| self.lease.end(format!("a write failed: {error:#}")))
    }

    fn events(&mut self, guest: &Uid) -> Result<Vec<pb::Event>> {
        let events =
            self.with_client(LONG, async |client| tables::events(client, Some(guest)).await)?;
        Ok(events.into_iter().map(|(_, event)| event).collect())
    }

    fn history(&mut self, fleet: Option<&str>, limit: u32) -> Result<Vec<pb::HistoryEntry>> {
        self.with_client(LONG, async |client| tables::history(client, fleet, limit).await)
    }

    fn history_fleets(&mut self) -> Result<Vec<String>> {
        let select = "SELECT DISTINCT fleet FROM drover.history ORDER BY 1";
        let rows = self.with_client(LONG, async |client| Ok(client.query(select, &[]).await?))?;
        rows.iter().map(|row| Ok(row.try_get(0)?)).collect()
    }

    fn open_commands(&mut self) -> Result<Vec<pb::HistoryEntry>> {
        self.with_client(LONG, async |client| tables::open_commands(client).await)
    }

    fn export(&mut self) -> Result<Dump> {
        self.with_client(LONG, async |client| {
            let begin = client.build_transaction().isolation_level(IsolationLevel::RepeatableRead);
            let snapshot = begin.read_only(true).start().await?;
            let mut dump = Dump::default();
            if has_tables(&snapshot).await? {
                dump.rows = tables::rows(&snapshot).await?;
                dump.events = tables::events(&snapshot, None).await?;
                dump.history = tables::history(&snapshot, None, u32::MAX).await?;
            }
            snapshot.commit().await?;
            Ok(dump)
        })
    }

    /// Makes the tables too, so a database has them only once it has all the records.
    fn import(&mut self, dump: &Dump) -> Result<()> {
        let batch = Batch::of_dump(dump)?;
        self.with_client(LONG, async |client| {
            let transaction = client.transaction().await?;
            if has_tables(&transaction).await? {
                bail!(
                    "it already holds a store; if nothing in that is needed, \
                     `DROP SCHEMA drover CASCADE` empties the database"
                );
            }
            let encoding: String =
                transaction.query_one("SHOW server_encoding", &[]).await?.try_get(0)?;
            ensure!(
                matches!(encoding.as_str(), "UTF8" | "SQL_ASCII"),
                "its encoding is {encoding}; make it with `createdb --encoding UTF8 --template template0`"
            );
            transaction.batch_execute(&MIGRATIONS.concat()).await?;
            let state = "INSERT INTO drover.state (format, owner) VALUES ($1, $2)";
            transaction.execute(state, &[&i32::try_from(MIGRATIONS.len())?, &self.owner]).await?;
            Writer { transaction: &transaction, confirmed: &drop }.write(&batch).await?;
            Ok(transaction.commit().await?)
        })
    }
}
