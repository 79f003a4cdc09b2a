//! From SQLite to PostgreSQL and back, and a database that goes away.

use drover_e2e::{Bed, Database, Ran, eventually, free_port};

use crate::pair::{FIRST, log, spawn};

const FLEET: &str = "version: 1\nfleet: f\ngroups:\n  \
    web: {image: ./a.qcow2, storage: local-lvm, cloud_init: {password: hunter2}}\n";

#[test]
fn a_store_moves_there_and_back_and_outlasts_its_database_going_away() {
    let (bed, database) = (Bed::up(&["--nodes", "1"]), Database::up());
    let url = database.url();
    let drover = |args: &[&str]| {
        let ran = bed.drover(&[args, &["--dir", FIRST]].concat());
        assert!(
            !ran.stdout.contains(Database::PASSWORD) && !ran.stderr.contains(Database::PASSWORD)
        );
        ran
    };
    let stop = || bed.sandbox("kill", &["coordinator"]).ok();
    bed.image("a.qcow2", 64);
    bed.apply(FLEET, &[]).ok();
    let history = bed.drover(&["history", "--json"]).json();
    drover(&["store", "move", &url]).exits(1).says("stop the coordinator first");
    drover(&["standby", "export", "kit"]).exits(1).says("drover store move");
    stop();

    drover(&["serve", "--store", &url]).exits(1).says("drover store move");
    drover(&["store", "move", "sqlite"]).exits(1).says("only an empty store");
    drover(&["store", "move", "mysql://a/b"]).exits(2).says("not a PostgreSQL URL");
    drover(&["store", "move", &url.replace("sesame", "guess")]).exits(1).says("authentication");
    drover(&["store", "move", &url]).ok();
    drover(&["serve", "--store", "sqlite"]).exits(1).says("was moved to PostgreSQL");
    drover(&["store", "move", &url]).exits(1).says("already holds a store");
    bed.sandbox("up", &[]).ok();
    assert_eq!(bed.drover(&["history", "--json"]).json(), history);
    bed.plan(FLEET, &["--check"]).ok();

    drover(&["standby", "export", "kit"]).ok();
    let own = format!("127.0.0.1:{}", free_port());
    let join = ["standby", "join", "kit", "--dir", "second", "--address", &own, "--listen", &own];
    bed.drover(&join).ok();
    bed.drover(&join).exits(1).says("already holds a coordinator");
    bed.drover(&["store", "move", "sqlite", "--dir", "second"])
        .exits(1)
        .says("a coordinator leads");

    database.stop();
    eventually("the step down", || log(&bed, "coordinator").contains("standing by").then_some(()));
    database.start("");
    bed.sandbox("up", &[]).ok();
    assert_eq!(bed.apply(FLEET, &["--count", "web=2"]).ok().vms().len(), 2);

    drover(&["backup", "saved"]).ok();
    bed.drover(&["restore", "saved", "--dir", "third"]).exits(2).says("--keep-store");
    bed.drover(&["restore", "saved", "--dir", "third", "--keep-store"]).ok().says("as it was");
    let key = |dir: &str| std::fs::read(bed.path(dir).join("secrets.key")).unwrap();
    assert_eq!(key("third"), key(FIRST));

    stop();
    // Only the store has the password now.
    std::fs::remove_dir_all(bed.path(FIRST).join("secrets")).unwrap();
    drover(&["store", "move", "sqlite"]).ok();
    bed.drover(&["serve", "--dir", "second"]).exits(1).says("were moved");
    bed.sandbox("up", &[]).ok();
    bed.plan(FLEET, &["--check", "--count", "web=2"]).ok();
    bed.drover(&["replace", "f/web-1", "--yes", "--allow", "replace"]).ok();
    bed.drover(&["standby", "list"]).ok().says("SQLite");
    assert_eq!(std::fs::read_dir(bed.path(FIRST).join("secrets")).unwrap().count(), 1);

    stop();
    drover(&["serve", "--store", &url]).exits(1).says("were moved");
}

#[test]
fn a_new_coordinator_starts_on_an_empty_database_and_on_no_strangers() {
    let (bed, database) = (Bed::up(&["--nodes", "1"]), Database::up());
    let serve = |name: &str| {
        let (address, config) = (format!("127.0.0.1:{}", free_port()), format!("{name}.toml"));
        bed.drover(&["init", "--dir", name, "--listen", &address, "--config", &config]).ok();
        let mut serve = bed.drover_command(&["serve", "--dir", name]);
        let url = database.url().replace(&format!(":{}", Database::PASSWORD), "");
        serve.env("DROVER_STORE", url).env("PGPASSWORD", Database::PASSWORD);
        serve
    };
    let _ours = spawn(&bed, "ours", &mut serve("ours"));
    eventually("a leader", || {
        let listed = bed.drover(&["standby", "list", "--config", "ours.toml"]);
        listed.stdout.contains("leader").then_some(())
    });
    Ran::of(&mut serve("theirs")).exits(1).says("other keys");

    bed.write("theirs/coordinator.toml", format!("store = {}\n", database.url()));
    let refused = bed.drover(&["serve", "--dir", "theirs"]).exits(1).says("line 1");
    assert!(!refused.stderr.contains(Database::PASSWORD));
}
