//! The stores, against a real SQLite file and a real PostgreSQL server.

#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]

mod either;
#[path = "../../../tests/e2e/src/postgres.rs"]
mod server;
mod shared;
mod upgrades;

use drover::store::{Candidate, Change, Dump, Postgres, Store, TokenRecord};
use server::Database;

fn token(id: &str) -> Change {
    Change::PutToken(TokenRecord {
        id: id.into(),
        uses_left: 1,
        expires_ms: 2,
        reach: Default::default(),
    })
}

fn tokens(store: &mut dyn Store) -> Vec<String> {
    store.load().unwrap().tokens.into_keys().collect()
}

fn connect(url: &str) -> Postgres {
    Postgres::connect(&url.parse().unwrap(), "owner").unwrap()
}

fn candidate(address: &str) -> Candidate {
    Candidate { addresses: vec![address.into()], roster: Default::default() }
}

/// Waits for the server to notice that the last leader has gone.
fn lead(url: &str) -> Postgres {
    let (mut store, began) = (connect(url), std::time::Instant::now());
    while !store.try_to_lead(&candidate("a:1")).unwrap() {
        assert!(began.elapsed().as_secs() < 60, "the lead never came free");
        std::thread::sleep(std::time::Duration::from_millis(10));
    }
    store
}

/// With a store that has no records.
fn database() -> Database {
    let database = Database::up();
    connect(&database.url()).import(&Dump::default()).unwrap();
    database
}

#[track_caller]
fn assert_refused<T>(outcome: anyhow::Result<T>, words: &str) {
    let error = format!("{:#}", outcome.err().expect("it was not refused"));
    assert!(error.contains(words) && !error.contains(Database::PASSWORD), "{error}");
}
