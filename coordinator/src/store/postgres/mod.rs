//! The store in PostgreSQL, which several coordinators can share.
//!
//! A value is one session. It is never reconnected: the lead is a lock of that session, and after
//! any failure the coordinator starts again from what the database holds.

mod lead;
mod tables;
mod tls;
mod url;

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use drover_proto::{Uid, pb};
pub use lead::{Candidate, RosterEntry};
use tokio::runtime::{Builder, Runtime};
use tokio::sync::Mutex;
use tokio_postgres::{Client, GenericClient, IsolationLevel};
pub use url::PostgresUrl;

use self::tables::{MIGRATIONS, TABLES, Writer};
use super::backend::refuse_newer;
use super::rows::Batch;
use super::{Change, Dump, Lease, Row, Store};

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
    /// The session ends with it.
    lease: Lease,
    /// Set once it leads.
    term: Option<i64>,
}

/// What a database holds of drover's.
#[derive(Debug, PartialEq)]
pub enum DatabaseContents {
    Nothing,
    /// Some of the tables, with no record in them.
    Remains,
    Store {
        format: usize,
    },
}

/// The driver keeps what matters in the error's causes.
fn describe(error: &tokio_postgres::Error) -> String {
    match (error.as_db_error(), std::error::Error::source(error)) {
        (Some(said), _) => said.message().to_owned(),
        (None, Some(cause)) => cause.to_string(),
        (None, None) => error.to_string(),
    }
}

/// The database is away or busy, so waiting may help.
pub fn is_transient(error: &anyhow::Error) -> bool {
    let Some(error) = error.downcast_ref::<tokio_postgres::Error>() else {
        return error.is::<Silence>();
    };
    if let Some(code) = error.code() {
        // Connection, resources, and an operator's intervention such as a restart.
        return ["08", "53", "57"].iter().any(|class| code.code().starts_with(class));
    }
    let cause = std::error::Error::source(error).and_then(|it| it.downcast_ref::<std::io::Error>());
    // TLS reports a bad certificate as invalid data.
    error.is_closed() || cause.is_some_and(|it| it.kind() != std::io::ErrorKind::InvalidData)
}

#[derive(Debug, thiserror::Error)]
#[error("the database did not answer in time")]
struct Silence;

/// On a thread of its own, because the caller may be within another runtime.
fn wait<T: Send>(
    runtime: Option<&Runtime>,
    limit: Duration,
    work: impl Future<Output = anyhow::Result<T>> + Send,
) -> anyhow::Result<T> {
    let runtime = runtime.context("the session is closed")?;
    let limited = async { tokio::time::timeout(limit, work).await.map_err(|_| Silence)? };
    std::thread::scope(|scope| scope.spawn(|| runtime.block_on(limited)).join())
        .map_err(|_| anyhow!("the database's driver failed"))?
}

impl Postgres {
    /// Changes nothing in the database, and does not lead.
    pub fn connect(url: &PostgresUrl, owner: &str) -> anyhow::Result<Self> {
        let failed = || format!("cannot connect to the store {url}");
        let (config, tls) = (url.config(), url.tls.connector().with_context(failed)?);
        let runtime = Some(Builder::new_multi_thread().worker_threads(1).enable_all().build()?);
        let lease = Lease::open();
        let connected = wait(runtime.as_ref(), 2 * BRIEF, async {
            let (client, connection) = config.connect(tls).await?;
            let lease = lease.clone();
            tokio::spawn(async move {
                tokio::select! {
                    ended = connection => {
                        let why = ended.err().map_or("it hung up".into(), |error| describe(&error));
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
            Ok(client) => Ok(Self {
                url: url.clone(),
                owner: owner.into(),
                runtime,
                client,
                lease,
                term: None,
            }),
            Err(error) => {
                runtime.into_iter().for_each(Runtime::shutdown_background);
                Err(error.context(failed()))
            }
        }
    }

    fn wait<T: Send>(
        &self,
        limit: Duration,
        work: impl Future<Output = anyhow::Result<T>> + Send,
    ) -> anyhow::Result<T> {
        wait(self.runtime.as_ref(), limit, work)
    }

    /// Refuses a store that this coordinator must not use.
    pub fn contents(&self) -> anyhow::Result<DatabaseContents> {
        self.wait(BRIEF, async { contents(&*self.client.lock().await, &self.owner).await })
            .with_context(|| format!("cannot use the store {}", self.url))
    }

    /// Drops the tables of a store that has lost its records, so that it can be filled again.
    pub fn clear_remains(&self) -> anyhow::Result<()> {
        self.wait(BRIEF, async {
            let client = self.client.lock().await;
            ensure!(!has_records(&*client).await?, "it has records again");
            Ok(client.batch_execute(&format!("DROP TABLE IF EXISTS {}", TABLES.join(", "))).await?)
        })
    }

    /// Marks the store as one that no coordinator may serve again.
    pub fn retire(&self) -> anyhow::Result<()> {
        self.wait(BRIEF, async {
            let retire = "UPDATE drover.state SET moved = true, term = term + 1";
            Ok(self.client.lock().await.batch_execute(retire).await?)
        })
    }
}

async fn has_tables(client: &impl GenericClient) -> anyhow::Result<bool> {
    let found = "SELECT to_regclass('drover.state') IS NOT NULL";
    Ok(client.query_one(found, &[]).await?.try_get(0)?)
}

/// How many of these exist.
async fn count_tables(client: &impl GenericClient, names: &[&str]) -> anyhow::Result<usize> {
    let count = "SELECT count(to_regclass(name)) FROM unnest($1::text[]) name";
    Ok(client.query_one(count, &[&names]).await?.try_get::<_, i64>(0)?.try_into()?)
}

async fn has_records(client: &impl GenericClient) -> anyhow::Result<bool> {
    let any = "SELECT EXISTS (SELECT 1 FROM drover.records)";
    Ok(count_tables(client, &["drover.records"]).await? == 1
        && client.query_one(any, &[]).await?.try_get(0)?)
}

/// For a store that is not whole.
async fn remains(client: &impl GenericClient) -> anyhow::Result<DatabaseContents> {
    ensure!(
        !has_records(client).await?,
        "it has records, but has lost other tables or their rows; restore the database, or run \
         `DROP SCHEMA drover CASCADE` there and then `drover restore`"
    );
    Ok(DatabaseContents::Remains)
}

async fn contents(client: &impl GenericClient, owner: &str) -> anyhow::Result<DatabaseContents> {
    let tables = count_tables(client, &TABLES).await?;
    if tables == 0 {
        return Ok(DatabaseContents::Nothing);
    }
    if !has_tables(client).await? {
        return remains(client).await;
    }
    let Some(state) = client.query_opt("SELECT * FROM drover.state", &[]).await? else {
        return remains(client).await;
    };
    let format = usize::try_from(state.try_get::<_, i32>("format")?)?;
    refuse_newer(format, MIGRATIONS.len())?;
    ensure!(
        state.try_get::<_, &str>("owner")? == owner,
        "it belongs to a coordinator with other keys; set this machine up with `drover standby join`, \
         or use another database"
    );
    ensure!(
        !state.try_get::<_, bool>("moved")?,
        "its records were moved to another store, and what is left is stale; \
         `DROP SCHEMA drover CASCADE` empties the database"
    );
    if tables < TABLES.len() {
        remains(client).await
    } else {
        Ok(DatabaseContents::Store { format })
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        self.lease.give_up();
        self.runtime.take().into_iter().for_each(Runtime::shutdown_background);
    }
}

impl Store for Postgres {
    fn rows(&mut self) -> anyhow::Result<Vec<Row>> {
        let rows = self.wait(LONG, async { tables::rows(&*self.client.lock().await).await });
        rows.inspect_err(|error| self.lease.end(format!("a read failed: {error:#}")))
    }

    fn has_records(&mut self) -> anyhow::Result<bool> {
        self.wait(BRIEF, async { has_records(&*self.client.lock().await).await })
    }

    /// A failure ends the lead, since the changes may have been stored all the same.
    fn commit(&mut self, changes: &[Change]) -> anyhow::Result<()> {
        let (term, batch) = (self.term.context("only the leader writes")?, Batch::of(changes)?);
        let confirmed = |asked| lead::renew(&self.lease, asked);
        let committed = self.wait(LONG, async {
            let mut client = self.client.lock().await;
            let transaction = client.transaction().await?;
            lead::fence(&transaction, term).await?;
            Writer { transaction: &transaction, confirmed: &confirmed }.write(&batch).await?;
            Ok(transaction.commit().await?)
        });
        committed.inspect_err(|error| self.lease.end(format!("a write failed: {error:#}")))
    }

    fn events(&mut self, guest: &Uid) -> anyhow::Result<Vec<pb::Event>> {
        let read = async { tables::events(&*self.client.lock().await, Some(guest.as_str())).await };
        Ok(self.wait(LONG, read)?.into_iter().map(|(_, event)| event).collect())
    }

    fn history(
        &mut self,
        fleet: Option<&str>,
        limit: u32,
    ) -> anyhow::Result<Vec<pb::HistoryEntry>> {
        self.wait(LONG, async { tables::history(&*self.client.lock().await, fleet, limit).await })
    }

    fn history_fleets(&mut self) -> anyhow::Result<Vec<String>> {
        self.wait(LONG, async {
            let select = "SELECT DISTINCT fleet FROM drover.history ORDER BY 1";
            let rows = self.client.lock().await.query(select, &[]).await?;
            rows.iter().map(|row| Ok(row.try_get(0)?)).collect()
        })
    }

    fn export(&mut self) -> anyhow::Result<Dump> {
        self.wait(LONG, async {
            let mut client = self.client.lock().await;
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
    fn import(&mut self, dump: &Dump) -> anyhow::Result<()> {
        let batch = Batch::of_dump(dump)?;
        self.wait(LONG, async {
            let mut client = self.client.lock().await;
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
