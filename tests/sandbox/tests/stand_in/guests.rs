//! Running guests and their agent.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;

use serde_json::{Value, json};

use crate::bed::{Bed, eventually, is_alive};

fn addresses(bed: &Bed, vmid: u32) -> Vec<(String, String)> {
    let reply: Value =
        serde_json::from_str(&bed.ok(&format!("qm guest cmd {vmid} network-get-interfaces")))
            .unwrap();
    let text = |value: &Value| value.as_str().unwrap().to_owned();
    let first = |nic: &Value| (text(&nic["name"]), text(&nic["ip-addresses"][0]["ip-address"]));
    reply.as_array().unwrap().iter().map(first).collect()
}

#[test]
fn start_needs_its_bridge_and_snippet() {
    let bed = Bed::up("--nodes 1");
    bed.ok("qm create 100 --net0 virtio,bridge=vmbr7 --ide2 local:cloudinit --cicustom vendor=local:snippets/v.yaml");
    bed.run("qm start 100").fails_with("volume 'local:snippets/v.yaml' does not exist");
    fs::write(bed.path("pve1/var/lib/vz/snippets/v.yaml"), "#cloud-config\n").unwrap();
    bed.run("qm start 100").fails_with("bridge 'vmbr7' does not exist");
    bed.ok("qm set 100 --net0 virtio,bridge=vmbr1");
    bed.ok("qm start 100");
    bed.run("qm start 100").fails_with("VM 100 already running");
    bed.run("qm destroy 100 --skiplock").fails_with("VM 100 is running - destroy failed");
}

#[test]
fn the_agent_answers_only_where_it_is_installed() {
    let bed = Bed::up("--nodes 1 --lock-timeout 2s");
    bed.template("local-lvm", "");
    fs::write(bed.path("pve1/mnt/pve/nfs/snippets/v.yaml"), "packages: [qemu-guest-agent]\n")
        .unwrap();
    for (vmid, options) in [(100, ""), (101, "--cicustom vendor=nfs:snippets/v.yaml")] {
        bed.ok(&format!("qm clone 9000 {vmid}"));
        bed.ok(&format!("qm set {vmid} --agent 1 {options}"));
        bed.ok(&format!("qm start {vmid}"));
    }
    bed.run("qm guest cmd 100 ping").fails_with("QEMU guest agent is not running");
    eventually("the agent answers", || bed.run("qm guest cmd 101 ping").ok);
}

#[test]
fn guests_report_static_or_distinct_leased_addresses() {
    let bed = Bed::up("--nodes 1");
    bed.template("local-lvm", "--agent 1");
    for (vmid, ip) in [(100, "192.0.2.7/24"), (101, "dhcp"), (102, "dhcp")] {
        bed.ok(&format!("qm clone 9000 {vmid}"));
        bed.ok(&format!("qm set {vmid} --ipconfig0 ip={ip}"));
        bed.ok(&format!("qm start {vmid}"));
    }
    let expected = [("lo", "127.0.0.1"), ("docker0", "172.17.0.1"), ("eth0", "192.0.2.7")];
    assert_eq!(addresses(&bed, 100), expected.map(|(name, ip)| (name.to_owned(), ip.to_owned())));
    assert_ne!(addresses(&bed, 101)[2], addresses(&bed, 102)[2]);
}

#[test]
fn the_socket_speaks_the_agent_protocol() {
    let bed = Bed::up("--nodes 1");
    bed.template("local-lvm", "--agent 1");
    bed.ok("qm clone 9000 100");
    bed.ok("qm start 100");
    let folder = File::open(bed.path("pve1/var/run/qemu-server")).unwrap();
    let socket =
        UnixStream::connect(format!("/proc/self/fd/{}/100.qga", folder.as_raw_fd())).unwrap();
    let mut replies = BufReader::new(&socket);
    let mut ask = |command: &str, arguments: Value| {
        (&socket)
            .write_all(json!({ "execute": command, "arguments": arguments }).to_string().as_bytes())
            .unwrap();
        let mut reply = Vec::new();
        replies.read_until(b'\n', &mut reply).unwrap();
        assert_eq!(reply[0] == 0xFF, command == "guest-sync-delimited");
        serde_json::from_slice::<Value>(reply.strip_prefix(&[0xFF]).unwrap_or(&reply)).unwrap()
    };
    assert_eq!(ask("guest-sync-delimited", json!({ "id": 7 }))["return"], 7);
    assert_eq!(ask("guest-exec", json!({ "path": "ls" }))["error"]["class"], "GenericError");
    let started = ask(
        "guest-exec",
        json!({ "path": "cloud-init", "arg": ["status"], "capture-output": true }),
    );
    assert_eq!(ask("guest-exec-status", started["return"].clone())["return"]["exited"], false);
    // "status: done\n"
    assert_eq!(
        ask("guest-exec-status", started["return"].clone())["return"]["out-data"],
        "c3RhdHVzOiBkb25lCg=="
    );
}

#[test]
fn a_loopback_guest_serves_two_ports_until_it_stops() {
    let bed = Bed::up("--nodes 1");
    // Derived from the pid, so that parallel runs do not meet.
    let [_, a, b, c] = std::process::id().to_be_bytes();
    let address = format!("127.{}.{b}.{c}", a | 128);
    bed.ok(&format!("qm create 100 --net0 virtio,bridge=vmbr0 --ipconfig0 ip={address}/8"));
    bed.ok("qm start 100");
    for port in [2222, 8080] {
        eventually("the port is open", || TcpStream::connect((address.as_str(), port)).is_ok());
    }
    let (mut http, mut status) = (TcpStream::connect((address.as_str(), 8080)).unwrap(), [0; 12]);
    http.write_all(b"GET / HTTP/1.1\r\n\r\n").unwrap();
    http.read_exact(&mut status).unwrap();
    assert_eq!(&status, b"HTTP/1.1 200");

    let pid = bed.read("pve1/var/run/qemu-server/100.pid");
    bed.fault("ignore-shutdown 100");
    bed.run("qm shutdown 100 --timeout 0").fails_with("VM quit/powerdown failed - got timeout");
    assert!(is_alive(pid.trim()));
    bed.ok("qm shutdown 100 --timeout 0 --forceStop 1");
    assert!(!is_alive(pid.trim()));
}
