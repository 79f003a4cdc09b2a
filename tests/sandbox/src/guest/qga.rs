//! The QEMU guest agent's protocol.

use std::collections::BTreeMap;
use std::io::{self, BufReader, Read, Write};
use std::net::{Ipv4Addr, Ipv6Addr};
use std::os::unix::net::UnixStream;
use std::time::Instant;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::{Value, json};

use super::machine::{Interface, Machine};

/// Resets the agent's parser, and starts the reply to `guest-sync-delimited`.
const DELIMITER: u8 = 0xFF;

pub struct Agent<'a> {
    machine: &'a Machine,
    cloud_init_done: Instant,
    executions: BTreeMap<u64, Execution>,
    last_pid: u64,
}

/// A `cloud-init status` whose result is not yet collected.
struct Execution {
    words: Vec<Value>,
    captures_output: bool,
    polled: bool,
}

fn error(class: &str, description: String) -> Value {
    json!({ "class": class, "desc": description })
}

impl<'a> Agent<'a> {
    pub fn new(machine: &'a Machine, cloud_init_done: Instant) -> Self {
        Self { machine, cloud_init_done, executions: BTreeMap::new(), last_pid: 1000 }
    }

    /// Requests need no newline after them.
    pub fn serve(&mut self, mut client: &UnixStream) -> io::Result<()> {
        let mut text = Vec::new();
        for byte in BufReader::new(client).bytes() {
            let byte = byte?;
            text.push(byte);
            if !matches!(byte, b'}' | DELIMITER) {
                continue;
            }
            let outcome = match serde_json::from_slice::<Value>(&text) {
                Err(incomplete) if incomplete.is_eof() && byte != DELIMITER => continue,
                Err(_) => Err(error("GenericError", "JSON parse error, stray '\u{FFFD}'".into())),
                Ok(request) => {
                    let command = request["execute"].as_str().unwrap_or_default();
                    if command == "guest-sync-delimited" {
                        client.write_all(&[DELIMITER])?;
                    }
                    self.answer(command, &request["arguments"])
                }
            };
            text.clear();
            let reply = outcome
                .map_or_else(|error| json!({ "error": error }), |value| json!({ "return": value }));
            client.write_all(format!("{reply}\n").as_bytes())?;
        }
        Ok(())
    }

    fn answer(&mut self, command: &str, arguments: &Value) -> Result<Value, Value> {
        match command {
            "guest-sync" | "guest-sync-delimited" => Ok(arguments["id"].clone()),
            "guest-ping" => Ok(json!({})),
            "guest-info" => Ok(json!({ "version": "7.2.0", "supported_commands": [] })),
            "guest-get-host-name" => Ok(json!({ "host-name": self.machine.name })),
            "guest-network-get-interfaces" => Ok(self.interfaces()),
            "guest-exec" => self.execute(arguments),
            "guest-exec-status" => self.collect(arguments["pid"].as_u64().unwrap_or(0)),
            _ => Err(error("CommandNotFound", format!("The command {command} has not been found"))),
        }
    }

    fn interfaces(&self) -> Value {
        let builtin = |name: &str, mac: &str, addresses| Interface {
            name: name.into(),
            mac: mac.into(),
            addresses,
        };
        let builtins = [
            builtin(
                "lo",
                "00:00:00:00:00:00",
                vec![(Ipv4Addr::LOCALHOST.into(), 8), (Ipv6Addr::LOCALHOST.into(), 128)],
            ),
            builtin(
                "docker0",
                "02:42:0a:00:00:01",
                vec![(Ipv4Addr::new(172, 17, 0, 1).into(), 16)],
            ),
        ];
        let describe = |nic: &Interface| {
            let addresses = nic.addresses.iter().map(|(address, prefix)| {
                let kind = if address.is_ipv4() { "ipv4" } else { "ipv6" };
                json!({ "ip-address": address, "ip-address-type": kind, "prefix": prefix })
            });
            json!({ "name": nic.name, "hardware-address": nic.mac, "ip-addresses": Vec::from_iter(addresses) })
        };
        builtins.iter().chain(&self.machine.nics).map(describe).collect()
    }

    /// The guest has one program, `cloud-init status`.
    fn execute(&mut self, arguments: &Value) -> Result<Value, Value> {
        let path = arguments["path"].as_str().unwrap_or_default();
        let words = arguments["arg"].as_array().cloned().unwrap_or_default();
        if path.rsplit('/').next() != Some("cloud-init") || !words.contains(&json!("status")) {
            let reason =
                format!("Failed to execute child process “{path}” (No such file or directory)");
            return Err(error(
                "GenericError",
                format!("Guest agent command failed, error was '{reason}'"),
            ));
        }
        self.last_pid += 1;
        let captures_output = arguments["capture-output"] == true;
        self.executions.insert(self.last_pid, Execution { words, captures_output, polled: false });
        Ok(json!({ "pid": self.last_pid }))
    }

    /// The first poll always finds the program still running, as it does in a real guest.
    fn collect(&mut self, pid: u64) -> Result<Value, Value> {
        let Some(Execution { words, captures_output, polled }) = self.executions.get_mut(&pid)
        else {
            return Err(error("GenericError", "Invalid parameter 'pid'".into()));
        };
        let done = Instant::now() >= self.cloud_init_done;
        if !std::mem::replace(polled, true) || !done && words.contains(&json!("--wait")) {
            return Ok(json!({ "exited": false }));
        }
        let status = if done { "done" } else { "running" };
        let output = match words.iter().any(|word| word == "json" || word == "--format=json") {
            true => format!("{}\n", json!({ "status": status, "errors": [] })),
            false => format!("status: {status}\n"),
        };
        let mut result = json!({ "exited": true, "exitcode": 0 });
        if *captures_output {
            result["out-data"] = STANDARD.encode(output).into();
            result["out-truncated"] = false.into();
        }
        self.executions.remove(&pid);
        Ok(result)
    }
}
