//! What every store does alike.

use drover::store::{Change, Dump, GuestRecord, Reservation, Role, SealingStore, Sqlite, Store};
use drover_proto::{SecretFiles, Uid, pb};

use crate::{Database, assert_refused, connect, lead, token, tokens};

trait Place {
    /// Throws away what is stored, and gives a store that can be imported into.
    fn empty(&self) -> Box<dyn Store>;
    /// As its only writer.
    fn open(&self) -> Box<dyn Store>;

    fn fresh(&self) -> Box<dyn Store> {
        self.empty().import(&Dump::default()).unwrap();
        self.open()
    }
}

impl Place for tempfile::TempDir {
    fn empty(&self) -> Box<dyn Store> {
        _ = std::fs::remove_file(self.path().join("db"));
        self.open()
    }

    fn open(&self) -> Box<dyn Store> {
        Box::new(Sqlite::open(&self.path().join("db")).unwrap())
    }
}

impl Place for Database {
    fn empty(&self) -> Box<dyn Store> {
        self.sql("DROP SCHEMA IF EXISTS drover CASCADE");
        Box::new(connect(&self.url()))
    }

    fn open(&self) -> Box<dyn Store> {
        Box::new(lead(&self.url()))
    }
}

/// They share one server, which takes longer to start than they take to run.
const CHECKS: [fn(&dyn Place); 8] = [
    what_was_committed_is_there_after_reopening,
    a_guests_events_are_limited_and_go_with_it,
    a_busy_fleet_loses_only_its_own_oldest_history,
    what_has_expired_goes,
    an_outcome_takes_the_place_of_its_entry_alone,
    an_export_fills_an_empty_store_and_no_other,
    ten_thousand_records_come_and_go_in_one_commit,
    a_secret_is_stored_sealed_for_as_long_as_it_is_named,
];

#[test]
fn sqlite() {
    let folder = tempfile::tempdir().unwrap();
    CHECKS.iter().for_each(|check| check(&folder));
}

#[test]
fn postgres() {
    let database = Database::up();
    CHECKS.iter().for_each(|check| check(&database));
}

const AWKWARD: &str = "a'; DROP TABLE records; -- \\ {\"é\",NULL} 日";

fn uid(number: u32) -> Uid {
    Uid::from(u128::from(number).to_be_bytes())
}

fn event(guest: u32, at_ms: i64, text: &str) -> Change {
    Change::Log(uid(guest), pb::Event { at_ms, text: text.into() })
}

fn entry(fleet: &str, at_ms: i64) -> Change {
    Change::History(pb::HistoryEntry { fleet: fleet.into(), at_ms, ..Default::default() })
}

fn event_times(store: &mut dyn Store, guest: u32) -> Vec<i64> {
    store.events(&uid(guest)).unwrap().iter().map(|event| event.at_ms).collect()
}

fn history_times(store: &mut dyn Store, fleet: Option<&str>, limit: u32) -> Vec<i64> {
    store.history(fleet, limit).unwrap().iter().map(|entry| entry.at_ms).collect()
}

fn guest(number: u32, password: Option<&str>) -> Change {
    let cloud_init = pb::CloudInit { password: password.map(Into::into), ..Default::default() };
    let settings = pb::Settings { cloud_init: Some(cloud_init), ..Default::default() };
    let record = serde_json::json!({
        "uid": uid(number), "cluster": "main", "vmid": 100 + number, "name": "vm",
        "role": Role::Scratch { vm: uid(0) }, "revision": 1, "goal": pb::Goal::Present,
        "recipe": pb::Recipe { settings: Some(settings), ..Default::default() },
        "driver": "pve1", "promise": Reservation::default(), "placement": "", "source": "", "collisions": 0,
    });
    serde_json::from_value::<GuestRecord>(record).unwrap().into()
}

fn what_was_committed_is_there_after_reopening(place: &dyn Place) {
    let drop_token = |id: &str| Change::DropToken(id.into());
    let mut store = place.fresh();
    store.commit(&[token("old"), Change::SetEpoch(6)]).unwrap();
    let changes = [token(AWKWARD), token("b"), drop_token("b"), drop_token("c"), token("c")];
    store.commit(&changes).unwrap();
    store.commit(&[drop_token("old"), Change::SetEpoch(7), event(1, 5, "NUL \0 é")]).unwrap();
    drop(store);

    let mut store = place.open();
    assert_eq!(tokens(&mut *store), [AWKWARD, "c"]);
    assert_eq!(store.load().unwrap().epoch, 7);
    assert_eq!(store.events(&uid(1)).unwrap()[0].text, "NUL \0 é");
}

fn a_guests_events_are_limited_and_go_with_it(place: &dyn Place) {
    let mut store = place.fresh();
    store.commit(&[event(1, 0, ""), event(2, 0, ""), event(3, 0, "")]).unwrap();
    store.commit(&Vec::from_iter((1..=101).map(|at_ms| event(1, at_ms, "")))).unwrap();
    store.commit(&[event(3, 1, ""), Change::DropGuest(uid(3)), event(3, 2, "")]).unwrap();
    let times = [1, 2, 3].map(|guest| event_times(&mut *store, guest));
    assert_eq!(times, [Vec::from_iter(2..=101), vec![0], vec![2]]);
}

fn a_busy_fleet_loses_only_its_own_oldest_history(place: &dyn Place) {
    let mut changes = vec![entry("quiet", 0), Change::DropFleet("quiet".parse().unwrap())];
    changes.extend((1..=1002).map(|at_ms| entry("busy", at_ms)));
    let store = &mut *place.fresh();
    store.commit(&changes).unwrap();
    assert_eq!(history_times(store, Some("quiet"), u32::MAX), [0]);
    assert_eq!(history_times(store, Some("busy"), u32::MAX), Vec::from_iter(3..=1002));
    assert_eq!(history_times(store, None, 2), [1001, 1002]);
    assert_eq!(history_times(store, Some("no\0such"), 2), [0; 0]);

    store.commit(&Vec::from_iter((0..99_000).map(|n| entry(&format!("f{}", n % 99), 0)))).unwrap();
    assert_eq!(history_times(store, Some("quiet"), 1), [0; 0]);
    assert_eq!(history_times(store, Some("busy"), u32::MAX).len(), 1000);
}

fn an_outcome_takes_the_place_of_its_entry_alone(place: &dyn Place) {
    let with = |fleet: &str, at_ms, underway, vms| pb::HistoryEntry {
        fleet: fleet.into(),
        at_ms,
        operator: format!(r#"{AWKWARD} "underway":true"#),
        outcome: Some(pb::CommandOutcome { underway, vms, ..Default::default() }),
        ..Default::default()
    };
    let store = &mut *place.fresh();
    let begun = [with("f", 1, false, 0), with("f", 1, true, 0), with("g", 1, true, 0)];
    store.commit(&begun.clone().map(Change::History)).unwrap();
    let outcomes = [with("f", 1, true, 1), with("f", 1, false, 2), with("f", 9, true, 3)];
    store.commit(&outcomes.clone().map(Change::Outcome)).unwrap();
    let ([earlier, _, other], [_, last, _]) = (begun, outcomes);
    assert_eq!(store.history(None, 9).unwrap(), [earlier, last, other.clone()]);
    assert_eq!(store.open_commands().unwrap(), [other]);
}

fn what_has_expired_goes(place: &dyn Place) {
    let store = &mut *place.fresh();
    store.commit(&[event(1, 4, ""), event(1, 5, ""), entry("f", 4), entry("f", 5)]).unwrap();
    store.commit(&[Change::Expire(5)]).unwrap();
    assert_eq!([event_times(store, 1), history_times(store, None, 9)], [[5], [5]]);
}

fn an_export_fills_an_empty_store_and_no_other(place: &dyn Place) {
    let mut store = place.fresh();
    let records = [token("b"), token("B"), token(AWKWARD), guest(1, None), Change::SetEpoch(3)];
    store.commit(&records).unwrap();
    store.commit(&[event(2, 9, AWKWARD), event(1, 8, ""), entry("f", 2), entry("e", 1)]).unwrap();
    let dump = store.export().unwrap();
    let keys = Vec::from_iter(dump.rows.iter().map(|row| row.key.as_str()));
    assert_eq!(keys, ["", uid(1).as_str(), "B", AWKWARD, "b"]);
    assert_eq!(Vec::from_iter(dump.events.iter().map(|(_, event)| event.at_ms)), [9, 8]);
    assert_eq!(Vec::from_iter(dump.history.iter().map(|entry| entry.at_ms)), [2, 1]);
    assert_refused(store.import(&dump), "already holds");
    drop(store);

    let (mut empty, mut damaged) = (place.empty(), dump.clone());
    damaged.rows[4].body.pop();
    assert_refused(empty.import(&damaged), "token b is damaged");
    assert_eq!(empty.export().unwrap(), Dump::default());
    empty.import(&dump).unwrap();
    assert_eq!(empty.export().unwrap(), dump);
}

fn ten_thousand_records_come_and_go_in_one_commit(place: &dyn Place) {
    let store = &mut *place.fresh();
    let made = (0..10_000).flat_map(|n| [token(&n.to_string()), event(n, n.into(), "made")]);
    store.commit(&Vec::from_iter(made)).unwrap();
    assert_eq!((tokens(store).len(), event_times(store, 9999)), (10_000, vec![9999]));
    let gone =
        (0..10_000).flat_map(|n| [Change::DropToken(n.to_string()), Change::DropGuest(uid(n))]);
    store.commit(&Vec::from_iter(gone)).unwrap();
    assert_eq!(store.export().unwrap(), Dump::default());
}

fn a_secret_is_stored_sealed_for_as_long_as_it_is_named(place: &dyn Place) {
    let machines = tempfile::tempdir().unwrap();
    let files = |machine: &str| SecretFiles::open(machines.path().join(machine)).unwrap();
    let start = |machine, key: &[u8]| {
        let mut store = SealingStore::new(place.open(), files(machine), key).unwrap();
        store.load().unwrap();
        store
    };
    // As the first release left it: named by a record, and only in a file.
    place.fresh().commit(&[guest(1, Some("aa"))]).unwrap();
    files("first").put("aa", b"hunter-a").unwrap();
    let mut first = start("first", b"key");
    files("first").put("bb", b"hunter-b").unwrap();
    first.commit(&[guest(2, Some("bb")), guest(3, Some("bb"))]).unwrap();
    let stored = format!("{:?}", first.export().unwrap());
    assert!(!stored.contains("hunter") && !stored.contains("aHVudGVy"));
    drop(first);

    drop(start("stranger", b"another key"));
    assert!(files("stranger").get("aa").is_err());
    let mut second = start("second", b"key");
    let values = ["aa", "bb"].map(|digest| files("second").get(digest).unwrap());
    assert_eq!(values, [b"hunter-a", b"hunter-b"]);

    let mut secrets_after = |changes: &[Change]| {
        second.commit(changes).unwrap();
        let rows = second.rows().unwrap().into_iter();
        Vec::from_iter(rows.filter(|row| row.kind == "secret").map(|row| row.key))
    };
    assert_eq!(secrets_after(&[guest(1, None), Change::DropGuest(uid(2))]), ["bb"]);
    assert_eq!(secrets_after(&[Change::DropGuest(uid(3))]), [""; 0]);
}
