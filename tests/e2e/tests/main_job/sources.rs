//! An image's way from where it is to a VM's disk.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::{fs, thread};

use drover_e2e::{Bed, Ran, eventually};
use serde_json::Value;

use crate::{fleet, writes};

/// Serves `body` at every path, and passes on each request's first line.
fn serve(body: Vec<u8>) -> (String, mpsc::Receiver<String>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}/cloud.img", listener.local_addr().unwrap());
    let (log, requests) = mpsc::channel();
    thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let lines = BufReader::new(&stream).lines().map_while(Result::ok);
            let request = lines.take_while(|line| !line.is_empty()).collect::<Vec<_>>().join(" ");
            let head =
                format!("HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: {}", body.len());
            let body = if request.starts_with("GET") { &body[..] } else { &[] };
            _ = log.send(request);
            _ = stream.write_all(&[head.as_bytes(), b"\r\n\r\n", body].concat());
        }
    });
    (url, requests)
}

#[test]
fn a_url_a_file_and_one_node_s_volume_each_reach_every_node_intact() {
    let bed = Bed::up(&["--nodes", "2"]);
    let [served, _, volume] = ["url", "file", "volume"].map(|name| bed.image(name, 256));
    let sum = Ran::of(Command::new("sha256sum").arg(&served)).ok().stdout;
    let (url, requests) = serve(fs::read(served).unwrap());
    fs::copy(volume, bed.on("pve2", "var/lib/vz/template/iso/x.img")).unwrap();
    let file = format!(
        "version: 1
fleet: f
images:
  remote: {{ url: '{url}', checksum: 'sha256:{}' }}
defaults: {{ count: 2, spread: node, clone: full }}
groups:
  url: {{ image: remote, storage: local-lvm }}
  file: {{ image: ./file, storage: nfs }}
  volume: {{ image: 'local:iso/x.img', storage: local-zfs }}
",
        &sum[..64]
    );
    let vms = bed.apply(&file, &[]).ok().vms();
    assert_eq!(vms.len(), 6);
    for vm in vms {
        let disk = bed.volume_path(&vm.node, bed.guest(vm.vmid).volume("scsi0"));
        Ran::of(Command::new("qemu-img").arg("compare").arg(disk).arg(bed.path(&vm.group))).ok();
    }
    // Shared storage takes one import for both nodes.
    assert_eq!(bed.tasks("qmcreate").len(), 5);
    let whole = |request: &String| request.starts_with("GET") && !request.contains("bytes=");
    assert_eq!(requests.try_iter().filter(whole).count(), 1);
}

#[test]
fn a_slow_import_shows_rising_progress_and_is_left_alone_until_it_ends() {
    let bed = Bed::up(&["--nodes", "1", "--copy-rate", "4M"]);
    // Data throughout, so that every step of the copy takes its time.
    bed.write("a.raw", [vec![0xa5; 510], vec![0x55, 0xaa], vec![0xa5; (16 << 20) - 512]].concat());
    bed.fault(&["pause", "create", "end"]);
    bed.apply(&fleet("web: { image: ./a.raw, storage: local-lvm, disk: 1G }"), &["--detach"]).ok();
    let mut watch = bed.drover_command(&["watch", "--json"]);
    let watch = watch.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();

    bed.fault(&["wait", "create", "end"]);
    eventually("the whole copy reported", || {
        let status = bed.drover(&["status", "--json"]).ok().json();
        let import = &status["transfers"][0];
        (importing(import) == Some(16 << 20)).then_some(())
    });
    let verbs: Vec<String> = writes(&bed).iter().map(|(argv, _)| argv[..2].join(" ")).collect();
    assert_eq!(verbs, ["qm create"]);
    assert_eq!(bed.status()[0].phase, "Pending");
    bed.fault(&["resume", "create", "end"]);

    let watched = Ran::from(watch.wait_with_output().unwrap()).ok();
    let updates = watched.stdout.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    let mut done: Vec<u64> = updates.filter_map(|it| importing(&it["transfers"][0])).collect();
    done.dedup();
    assert!(done.is_sorted() && done.len() >= 3, "{done:?}");
    assert_eq!(bed.status()[0].phase, "Ready");
}

fn importing(transfer: &Value) -> Option<u64> {
    transfer["done_bytes"].as_u64().filter(|_| transfer["activity"] == "importing to local-lvm")
}
