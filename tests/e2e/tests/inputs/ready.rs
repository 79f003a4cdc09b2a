//! The five forms of `ready`. Every address that is dialled is a loopback one.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixListener;
use std::sync::{Arc, Mutex};

use drover_e2e::{Bed, Vm};
use serde_json::{Value, json};

use crate::web::Web;
use crate::{HEAD, assert_failed, named, one_node, template};

/// Each process has a range of its own, as guests bind fixed ports.
fn loopback(part: u8) -> String {
    let net = format!("127.{}.{part}", 1 + std::process::id() % 250);
    format!("networks:\n  lo: {{bridge: vmbr0, subnet: {net}.0/24, range: {net}.10-{net}.50}}\n")
}

#[test]
fn each_form_ends_in_ready() {
    let bed = Bed::up(&["--nodes", "0", "--boot-time", "300ms"]);
    template(&bed, 900, &[]);
    template(&bed, 901, &["agent: 1"]);
    let fleet = format!(
        "{HEAD}{}groups:
  started: {{template: 900, ready: started}}
  agent: {{template: 901}}
  installed: {{template: 900, cloud_init: {{packages: [qemu-guest-agent]}}}}
  finished: {{template: 901, ready: cloud-init}}
  tcp: {{template: 900, networks: [lo], ready: {{tcp: 2222}}}}
  http: {{template: 900, networks: [lo], ready: {{http: 'http://{{ip}}:8080/health'}}}}",
        loopback(41)
    );
    let vms = bed.apply(&fleet, &[]).ok().vms();
    assert_eq!(vms.iter().filter(|vm| vm.phase == "Ready").count(), 6);
    assert_eq!(named(&vms, "started-1").ips, [""; 0]);
    // The guest lists loopback, a container bridge and a link-local address too.
    for name in ["agent-1", "installed-1", "finished-1"] {
        assert!(
            matches!(&named(&vms, name).ips[..], [ip] if ip.starts_with("100.64.")),
            "{vms:#?}"
        );
    }
}

#[test]
fn a_timeout_says_what_was_seen() {
    let (bed, web) = (one_node(), Web::start());
    template(&bed, 900, &[]);
    let fleet = format!(
        "{HEAD}{}defaults: {{template: 900}}\ngroups:
  agent: {{ready: {{agent: true, timeout: 1s}}}}
  finished: {{ready: {{cloud-init: true, timeout: 1s}}}}
  tcp: {{networks: [lo], ready: {{tcp: 1, timeout: 1s}}}}
  http: {{networks: [lo], ready: {{http: 'http://{{ip}}:1/', timeout: 1s}}}}
  status: {{ready: {{http: '{}', timeout: 1s}}}}",
        loopback(42),
        web.url("health"),
    );
    let vms = bed.apply(&fleet, &[]).exits(1).vms();
    for (name, words) in [
        ("agent-1", "running, but no guest agent answered: does the image have one?"),
        ("finished-1", "no guest agent answered"),
        ("tcp-1", ":1 cannot be reached from the node: Connection refused"),
        ("http-1", ":1/ cannot be reached from the node: Connection refused"),
        ("status-1", "/health answers 404"),
    ] {
        assert_failed(named(&vms, name), "GuestTimeout", words);
    }
    web.put("health", bed.path("fleet.yaml"));
    bed.drover(&["retry", "lab/status", "--yes"]).ok();
}

/// What a guest's agent says; with no addresses it hangs up, as while the guest reboots.
#[derive(Clone, Default)]
struct Script {
    addresses: Option<Vec<&'static str>>,
    /// The output of `cloud-init status`; without it, commands are forbidden.
    status: Option<&'static str>,
}

/// Takes the place of a running guest's agent.
fn impersonate(bed: &Bed, vm: &Vm, script: Script) -> Arc<Mutex<Script>> {
    let mac = bed.guest(vm.vmid).volume("net0").replace("virtio=", "").to_lowercase();
    let folder = fs::File::open(bed.on("pve1", "var/run/qemu-server")).unwrap();
    let socket = format!("/proc/self/fd/{}/{}.qga", folder.as_raw_fd(), vm.vmid);
    fs::remove_file(&socket).unwrap();
    let (listener, script) = (UnixListener::bind(socket).unwrap(), Arc::new(Mutex::new(script)));
    let shared = script.clone();
    std::thread::spawn(move || {
        for client in listener.incoming().flatten() {
            let Script { addresses: Some(addresses), status } = shared.lock().unwrap().clone()
            else {
                continue;
            };
            let addresses = Vec::from_iter(addresses.iter().map(|ip| json!({"ip-address": ip})));
            for line in BufReader::new(&client).lines().map_while(Result::ok) {
                let request: Value = serde_json::from_str(&line).unwrap();
                let reply = match (request["execute"].as_str().unwrap(), status) {
                    ("guest-sync-delimited", _) => json!({"return": request["arguments"]["id"]}),
                    ("guest-network-get-interfaces", _) => {
                        json!({"return": [{"hardware-address": mac, "ip-addresses": addresses}]})
                    }
                    (_, None) => json!({"error": {"desc": "Command guest-exec has been disabled"}}),
                    (_, Some(output)) => {
                        json!({"return": {"pid": 1, "exited": true, "out-data": output}})
                    }
                };
                _ = (&client).write_all(format!("{reply}\n").as_bytes());
            }
        }
    });
    script
}

fn waiting_for(bed: &Bed, name: &str, what: &str) -> Vm {
    bed.await_vm(name, |vm| vm.more["detail"].as_str().is_some_and(|it| it.ends_with(what)))
}

#[test]
fn a_guest_that_reboots_is_waited_for_and_a_shared_lease_is_reported() {
    let bed = one_node();
    template(&bed, 900, &[]);
    bed.apply(
        &format!("{HEAD}groups:\n  a: {{template: 900, count: 2, ready: agent}}"),
        &["--detach"],
    )
    .ok();
    let early = Script { addresses: Some(vec!["fe80::1%3", "169.254.0.9"]), status: None };
    let leased = Script { addresses: Some(vec!["192.0.2.77"]), status: None };
    let script = impersonate(&bed, &waiting_for(&bed, "a-1", "its guest agent"), early);
    waiting_for(&bed, "a-1", "an address");
    *script.lock().unwrap() = Script::default();
    waiting_for(&bed, "a-1", "its guest agent to return");
    *script.lock().unwrap() = leased.clone();
    assert_eq!(bed.await_vm("a-1", |vm| vm.phase == "Ready").more["warnings"], json!([]));

    impersonate(&bed, &waiting_for(&bed, "a-2", "its guest agent"), leased);
    bed.await_vm("a-2", |vm| vm.phase == "Ready");
    bed.drover(&["status"])
        .says("a-1 and a-2 both have the address 192.0.2.77")
        .says("/etc/machine-id");
}

#[test]
fn a_guest_that_answers_but_never_gets_there_is_described() {
    let bed = one_node();
    template(&bed, 900, &[]);
    let fleet = format!(
        "{HEAD}groups:\n  a: {{template: 900, count: 4, ready: {{cloud-init: true, timeout: 1s}}}}"
    );
    let vms = bed.apply(&fleet, &[]).exits(1).vms();
    let up = |status| Script { addresses: Some(vec!["192.0.2.77"]), status };
    // `status: running` and `status: error`, in base64.
    let cases = [
        (Script { addresses: Some(vec![]), status: None }, "GuestTimeout", "no usable address on"),
        (up(None), "GuestTimeout", "guest-exec has been disabled"),
        (up(Some("c3RhdHVzOiBydW5uaW5n")), "GuestTimeout", "cloud-init has not finished"),
        (up(Some("c3RhdHVzOiBlcnJvcg==")), "GuestFailed", "ended as `error`"),
    ];
    for (vm, (script, ..)) in vms.iter().zip(&cases) {
        impersonate(&bed, vm, script.clone());
    }
    let vms = bed.drover(&["retry", "lab", "--yes", "--json"]).exits(1).vms();
    assert_eq!(vms.len(), cases.len());
    for (vm, (_, reason, words)) in vms.iter().zip(cases) {
        assert_failed(vm, reason, words);
    }
}
