//! Stores that another release wrote.

use drover::store::{Change, Sqlite, Store};
use rusqlite::Connection;

use crate::{assert_refused, candidate, connect, database, tokens};

#[test]
fn a_file_from_the_first_release_opens_whole_and_is_closed_to_that_release() {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("db");
    let first = r#"
        CREATE TABLE records (kind TEXT NOT NULL, key TEXT NOT NULL, body TEXT NOT NULL, PRIMARY KEY (kind, key));
        CREATE TABLE events (id INTEGER PRIMARY KEY, guest TEXT NOT NULL, at_ms INTEGER NOT NULL, text TEXT NOT NULL);
        CREATE TABLE history (id INTEGER PRIMARY KEY, fleet TEXT NOT NULL, body TEXT NOT NULL);
        INSERT INTO records VALUES ('token', 't', '{"id":"t","uses_left":1,"expires_ms":2}');
        INSERT INTO history VALUES (1, 'f', '{"at_ms":4,"fleet":"f"}'), (2, 'f', '{"at_ms":6,"fleet":"f"}');
        PRAGMA user_version = 1"#;
    Connection::open(&path).unwrap().execute_batch(first).unwrap();

    let mut store = Sqlite::open(&path).unwrap();
    assert_eq!((tokens(&mut store), store.history(None, 9).unwrap().len()), (vec!["t".into()], 2));
    store.commit(&[Change::Expire(5)]).unwrap();
    assert_eq!(Vec::from_iter(store.history(None, 9).unwrap().iter().map(|it| it.at_ms)), [6]);
    let file = Connection::open(&path).unwrap();
    assert!(file.pragma_query_value(None, "user_version", |row| row.get::<_, u32>(0)).unwrap() > 1);
}

#[test]
fn a_file_from_a_newer_release_is_refused_untouched() {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("db");
    Connection::open(&path).unwrap().pragma_update(None, "user_version", 999).unwrap();
    let before = std::fs::read(&path).unwrap();
    assert_refused(Sqlite::open(&path), "newer release");
    assert_eq!(std::fs::read(&path).unwrap(), before);
}

#[test]
fn a_database_from_a_newer_release_is_refused_untouched() {
    let database = database();
    database.sql("UPDATE drover.state SET format = 999");
    let all = "SELECT xmin, *, (SELECT count(*) FROM drover.coordinators) FROM drover.state";
    let (before, mut store) = (database.sql(all), connect(&database.url()));
    assert_refused(store.contents(), "newer release");
    assert_refused(store.try_to_lead(&candidate("a:1")), "newer release");
    assert_eq!(database.sql(all), before);
}
