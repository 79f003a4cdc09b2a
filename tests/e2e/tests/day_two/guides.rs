//! The jobs of docs/guides.md, on the files in examples/.

use std::collections::BTreeSet;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::process::Command;

use drover_e2e::{Bed, Ran, repository};

use crate::{actions, boots, downtime, image, is_scribbled, qemu_io, scribble};

fn example(name: &str) -> String {
    std::fs::read_to_string(repository().join("examples").join(name)).unwrap()
}

#[test]
fn a_kubernetes_cluster() {
    let (bed, file) = (Bed::up(&[]), example("kubernetes.yaml"));
    image(&bed, "node.qcow2", 1);
    let vms = bed.apply(&file, &[]).ok().vms();
    let planes: BTreeSet<_> =
        vms.iter().filter(|vm| vm.group == "control").map(|vm| &vm.node).collect();
    assert_eq!((vms.len(), planes.len()), (8, 3));
    bed.drover(&["inventory", "k8s", "--format", "ansible"]).ok().says("203.0.113.27");

    let grown = bed.apply(&file.replace("memory: 8G", "memory: 16G"), &["--allow", "restart"]).ok();
    assert_eq!(actions(&grown), (1..=5).map(|n| format!("restart worker-{n}")).collect::<Vec<_>>());
    let (most, with_canary) = downtime(&bed);
    assert!(most <= 2 && with_canary == 1);
    bed.drover(&["destroy", "k8s/control", "--yes"]).exits(1).says("protect");
}

#[test]
fn a_classroom_is_reset_all_at_once() {
    let (bed, file) = (Bed::up(&[]), example("classroom.yaml"));
    let template = "name: windows-desktop\nostype: win11\nbios: ovmf\nmachine: pc-q35-9.0\nmemory: 4096\nboot: order=sata0\n\
                    net0: e1000=BC:24:11:00:00:01,bridge=vmbr0\nsata0: local-lvm:base-500-disk-0,size=32G\n\
                    efidisk0: local-lvm:base-500-disk-1,size=4M\ntemplate: 1\n";
    bed.place("pve1", 500, template);
    bed.apply(&file, &[]).ok();
    [3001, 3030].iter().for_each(|vmid| scribble(&bed, *vmid, "sata0", 7));
    let nics = || {
        bed.guests()
            .range(3001..=3030)
            .map(|(_, guest)| guest.get("net0").unwrap().to_owned())
            .collect::<Vec<_>>()
    };
    let before = nics();

    // In turn, the second seat would wait for the first, which is held.
    bed.fault(&["pause", "shutdown", "begin", "--vmid", "3001"]);
    bed.drover(&["replace", "classroom", "--yes", "--detach"]).ok();
    drover_e2e::eventually("the other seats reset", || {
        (bed.tasks("qmstart").len() == 59).then_some(())
    });
    bed.fault(&["resume", "shutdown", "begin"]);
    bed.drover(&["watch", "classroom"]).ok();
    assert!(!is_scribbled(&bed, 3001, "sata0", 7) && !is_scribbled(&bed, 3030, "sata0", 7));
    assert_eq!((nics(), before.len(), bed.leftovers()), (before, 30, Vec::new()));

    assert_eq!(
        actions(&bed.drover(&["replace", "classroom/seat-07", "--yes", "--json"]).ok()),
        ["replace seat-07"]
    );
    assert!(
        bed.drover(&["stop", "classroom", "--yes", "--json"])
            .ok()
            .vms()
            .iter()
            .all(|vm| vm.phase == "Stopped")
    );
    bed.plan(&file, &["--check"]).ok();
}

#[test]
fn ci_runners_scale_for_the_night() {
    let (bed, file) = (Bed::up(&["--nodes", "2"]), example("ci-runners.yaml"));
    image(&bed, "runner.qcow2", 1);
    bed.apply(&file, &[]).ok();
    let by_day = bed.guests();
    let scale =
        |rest: &[&str]| bed.drover(&[&["scale", "ci/runner", "--yes", "--json"], rest].concat());
    assert_eq!(scale(&["12"]).ok().vms().len(), 12);
    scale(&["2"]).exits(5);
    scale(&["2", "--allow", "delete"]).ok();
    assert_eq!((bed.guests(), bed.tasks("qmcreate").len()), (by_day, 2));
}

/// Serves the test's files on loopback, and gives the URL of their folder.
fn serve(bed: &Bed) -> String {
    let (listener, folder) = (TcpListener::bind("127.0.0.1:0").unwrap(), bed.path(""));
    let url = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            let head: Vec<String> = BufReader::new(&client)
                .lines()
                .map_while(Result::ok)
                .take_while(|line| !line.is_empty())
                .collect();
            let name =
                head.first().and_then(|line| line.split([' ', '/']).nth(2)).unwrap_or_default();
            let body = std::fs::read(folder.join(name)).unwrap_or_default();
            let head = format!(
                "HTTP/1.1 200 OK\r\nContent-Length: {}\r\nConnection: close\r\n\r\n",
                body.len()
            );
            _ = client.write_all(&[head.as_bytes(), &body].concat());
        }
    });
    url
}

#[test]
fn an_image_moves_on_only_when_asked() {
    const NAME: &str = "debian-13-genericcloud-amd64.qcow2";
    let bed = Bed::up(&["--nodes", "2"]);
    let publish = |byte| {
        assert!(qemu_io(&bed.image(NAME, 4), &format!("write -P {byte} 0 512")));
        bed.write(
            "SHA512SUMS",
            Ran::of(Command::new("sha512sum").arg(NAME).current_dir(bed.path(""))).ok().stdout,
        );
    };
    let file = example("image-refresh.yaml")
        .replace("https://cloud.debian.org/images/cloud/trixie/latest", &serve(&bed))
        .replace("198.51.100.", "127.61.9.")
        .replace("tcp: 22,", "tcp: 2222,");
    assert!(
        !file.contains("https:") && !file.contains("198.51"),
        "the test must dial only loopback"
    );
    publish(1);
    bed.apply(&file, &[]).ok();
    scribble(&bed, 103, "scsi1", 7);
    publish(2);
    bed.plan(&file, &["--check"]).ok();

    bed.drover(&["image", "update", "debian"]).ok();
    bed.plan(&file, &["--out", "refresh.plan"]).ok();
    bed.drover(&["apply", "--plan", "refresh.plan", "--allow", "replace", "--yes"]).ok();
    bed.drover(&["image", "prune", "--yes"]).ok();
    assert!((100..104).all(|vmid| boots(&bed, vmid, 2)) && is_scribbled(&bed, 103, "scsi1", 7));
    assert_eq!(bed.guests().values().filter(|guest| guest.get("template").is_some()).count(), 2);
    bed.plan(&file, &["--check"]).ok();
}
