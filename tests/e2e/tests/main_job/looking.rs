//! What an operator sees of a fleet.

use drover_e2e::Bed;

use crate::fleet;

#[test]
fn nodes_watch_and_logs_show_the_work_until_the_coordinator_goes() {
    let bed = Bed::up(&["--nodes", "2", "--cores", "12"]);
    bed.image("a.qcow2", 64);
    let file = fleet("web: { count: 2, image: ./a.qcow2, storage: local-lvm, memory: 3G }");
    let applied = bed.apply(&file, &["--detach"]).ok();
    let watched = bed.drover(&["watch", "f"]).ok().says("2 ready");
    for text in [applied.stdout, applied.stderr, watched.stdout, watched.stderr] {
        assert!(!text.contains('\x1b'), "an escape code without a terminal: {text:?}");
    }

    let nodes = bed.drover(&["nodes", "--json"]).ok().json();
    for (index, name) in ["pve1", "pve2"].into_iter().enumerate() {
        let node = &nodes["nodes"][index];
        assert_eq!((&node["name"], &node["cores"]), (&name.into(), &12.into()));
        assert_eq!(node["promised_memory_bytes"], 3_u64 << 30);
        assert_eq!(node["bridges"], serde_json::json!(["vmbr0", "vmbr1"]));
    }
    bed.drover(&["nodes"]).ok().says("local-zfs").says("connected");

    let logs = bed.drover(&["logs", "web-2"]).ok().says("transferred").says("TASK OK").stdout;
    let places = ["qmcreate", "qmclone", "qmstart"].map(|task| logs.find(task).unwrap());
    assert!(places.is_sorted(), "{logs}");

    bed.sandbox("kill", &["coordinator"]).ok();
    for command in [&["status"][..], &["nodes"], &["apply", "fleet.yaml", "--yes"]] {
        bed.drover(command).exits(4).says("cannot reach the coordinator");
    }
    assert_eq!(bed.plan(&file, &[]).exits(4).json()["errors"][0]["reason"], "Unreachable");
}
