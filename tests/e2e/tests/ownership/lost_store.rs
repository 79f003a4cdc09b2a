//! What is left of a store is refused as a missing store is, and the remedy works as printed.

use std::fs;
use std::path::{Path, PathBuf};

use drover_e2e::{Bed, Database, Ran, eventually};

use crate::scene::*;

const FOLDER: &str = "sandbox/coordinator";

fn in_folder(bed: &Bed, line: &str) -> Ran {
    drover(bed, &format!("{line} --dir {FOLDER}"))
}

fn store(bed: &Bed) -> PathBuf {
    bed.path(FOLDER).join("drover.db")
}

/// A stopped coordinator with a VM and a backup. Its first operator, `revoked.toml`, is revoked.
fn stopped() -> Bed {
    let bed = built(&[]);
    drover(&bed, "operator add ann").ok();
    drover(&bed, "--config ann.toml operator revoke admin").ok();
    fs::rename(bed.dir().join("drover.toml"), bed.path("revoked.toml")).unwrap();
    fs::rename(bed.path("ann.toml"), bed.dir().join("drover.toml")).unwrap();
    in_folder(&bed, "backup saved").ok();
    bed.sandbox("kill", &["coordinator"]).ok();
    bed
}

#[track_caller]
fn assert_refused(bed: &Bed, words: &str) {
    // Or the command would wait for a standby to take over.
    _ = fs::remove_file(bed.path("revoked.toml.addresses"));
    let mut serve =
        Background::of(bed, "serve", &mut bed.drover_command(&["serve", "--dir", FOLDER]));
    // In the background, since one that catches it standing by waits 15 s for a leader.
    let ask = || {
        Background::of(bed, "ask", &mut bed.drover_command(&["--config", "revoked.toml", "status"]))
    };
    let mut asking = ask();
    eventually("the refusal", || {
        if let Some(status) = asking.child.try_wait().unwrap() {
            assert!(!status.success(), "a revoked operator is let in");
            let said = fs::read_to_string(bed.path("ask.err")).unwrap();
            assert!(!said.contains("revoked by"), "the store is served");
            asking = ask();
        }
        serve.child.try_wait().unwrap()
    });
    drop(asking);
    for ran in [serve.end(), in_folder(bed, "backup saved --force")] {
        ran.exits(1).says(words).says("`drover restore FILE`").says("`drover restore --empty`");
    }
}

#[track_caller]
fn assert_restores(bed: &Bed) {
    in_folder(bed, "restore saved").ok();
    bed.sandbox("start", &["coordinator"]).ok();
    drover(bed, "--config revoked.toml status").exits(1).says("was revoked by ann");
    assert_eq!(bed.status()[0].vmid, 700);
    bed.sandbox("kill", &["coordinator"]).ok();
}

fn assert_starts_empty(bed: &Bed) {
    in_folder(bed, "restore --empty").ok();
    // The first operator is the only one that an empty store knows.
    fs::copy(bed.path("revoked.toml"), bed.dir().join("drover.toml")).unwrap();
    bed.sandbox("start", &["coordinator"]).ok();
    assert!(bed.status().is_empty());
}

/// Also folds the log into the file.
fn sql(file: &Path, statements: &str) {
    rusqlite::Connection::open(file).unwrap().execute_batch(statements).unwrap();
}

fn cut(file: &Path, length: impl Fn(u64) -> u64) {
    let file = fs::File::options().write(true).open(file).unwrap();
    file.set_len(length(file.metadata().unwrap().len())).unwrap();
}

#[test]
fn a_store_cut_to_nothing_is_refused_and_lets_no_revoked_operator_in() {
    let bed = stopped();
    let log = fs::read(bed.path(FOLDER).join("drover.db-wal")).unwrap();
    cut(&store(&bed), |_| 0);
    assert_refused(&bed, "is an empty file");
    assert_restores(&bed);
    assert!(fs::read(bed.path(FOLDER).join("drover.db-wal.lost")).unwrap() == log);

    cut(&store(&bed), |_| 0);
    assert_starts_empty(&bed);
}

#[test]
fn a_store_cut_anywhere_or_emptied_is_refused_until_it_is_restored() {
    let bed = stopped();
    // All that it has stored since `init` is still in the log.
    fs::remove_file(bed.path(FOLDER).join("drover.db-wal")).unwrap();
    assert_refused(&bed, "has lost all its records");
    assert_restores(&bed);

    let lengths: [fn(u64) -> u64; 6] =
        [|_| 1, |_| 100, |_| 4096, |all| all / 2, |all| all - 4096, |all| all - 1];
    for length in lengths {
        sql(&store(&bed), "PRAGMA wal_checkpoint(TRUNCATE)");
        cut(&store(&bed), length);
        let left = fs::read(store(&bed)).unwrap();
        assert_refused(&bed, "is cut short or damaged");
        assert!(fs::read(store(&bed)).unwrap() == left, "what was left has been changed");
        assert_restores(&bed);
    }
    for (statements, words) in [
        ("DROP TABLE records", "lacks drover's tables"),
        (
            "DROP TABLE records; DROP TABLE events; DROP TABLE history; PRAGMA user_version = 0",
            "lacks",
        ),
        ("DELETE FROM records", "has lost all its records"),
    ] {
        sql(&store(&bed), statements);
        assert_refused(&bed, words);
        assert_restores(&bed);
    }
    sql(&store(&bed), "DELETE FROM records");
    assert_starts_empty(&bed);
}

#[test]
fn an_emptied_postgresql_store_is_refused_until_it_is_restored() {
    let (bed, database) = (stopped(), Database::up());
    in_folder(&bed, &format!("store move {}", database.url())).ok();
    for (statements, words) in [
        ("TRUNCATE drover.records", "has lost all its records"),
        ("TRUNCATE drover.records, drover.state, drover.events, drover.history", "holds no store"),
        ("DROP TABLE drover.records", "holds no store"),
        ("DROP SCHEMA drover CASCADE", "holds no store"),
    ] {
        database.sql(statements);
        assert_refused(&bed, words);
        assert_restores(&bed);
    }

    // Records are never dropped unasked.
    database.sql("TRUNCATE drover.state");
    in_folder(&bed, "restore saved").exits(1).says("`DROP SCHEMA drover CASCADE`");
    assert_ne!(database.sql("SELECT count(*) FROM drover.records"), "0");
    database.sql("TRUNCATE drover.records");
    assert_starts_empty(&bed);
}
