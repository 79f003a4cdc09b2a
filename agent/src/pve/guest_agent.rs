//! A client for the agent inside a guest. The guest is not trusted: what it sends is bounded.

use std::io;
use std::net::IpAddr;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use drover_proto::Vmid;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;

use super::Node;

/// The socket serves one client at a time, and Proxmox needs it too.
const TIMEOUT: Duration = Duration::from_secs(3);
const MAX_BYTES: u64 = 4 << 20;
const MAX_ADDRESSES: usize = 16;

pub struct GuestAgent<'a> {
    pub node: &'a Node,
    pub vmid: Vmid,
}

impl GuestAgent<'_> {
    /// The usable addresses of the interfaces with these MACs, in their order.
    pub async fn addresses(&self, macs: &[String]) -> io::Result<Vec<IpAddr>> {
        Ok(usable_addresses(&self.ask("guest-network-get-interfaces", json!({})).await?, macs))
    }

    /// Starts `cloud-init status` in the guest, and gives the handle for `output`.
    pub async fn ask_cloud_init(&self) -> io::Result<Value> {
        let command = json!({"path": "cloud-init", "arg": ["status"], "capture-output": true});
        self.ask("guest-exec", command).await
    }

    /// `None` while the command still runs.
    pub async fn output(&self, handle: &Value) -> io::Result<Option<String>> {
        let status = self.ask("guest-exec-status", json!({"pid": handle["pid"]})).await?;
        let output =
            STANDARD.decode(status["out-data"].as_str().unwrap_or_default()).unwrap_or_default();
        Ok((status["exited"] == true).then(|| String::from_utf8_lossy(&output).into_owned()))
    }

    /// An error of kind `Unsupported` is the guest agent's own refusal.
    async fn ask(&self, command: &str, arguments: Value) -> io::Result<Value> {
        let exchange = async {
            let socket = self.node.connect(self.vmid, "qga").await?;
            exchange(socket, &json!({"execute": command, "arguments": arguments})).await
        };
        tokio::time::timeout(TIMEOUT, exchange).await?
    }
}

async fn exchange(mut socket: UnixStream, request: &Value) -> io::Result<Value> {
    // Answers to earlier clients may still be queued; ours follows the 0xFF that carries this id.
    let id = drover_proto::now_ms();
    let (reader, mut writer) = socket.split();
    let mut reader = BufReader::new(reader.take(MAX_BYTES));
    let sync = json!({"execute": "guest-sync-delimited", "arguments": {"id": id}});
    writer.write_all(format!("{sync}\n").as_bytes()).await?;
    let mut synced = false;
    loop {
        let mut line = Vec::new();
        if reader.read_until(b'\n', &mut line).await? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let text = line.rsplit(|byte| *byte == 0xFF).next().unwrap_or_default();
        let Ok(Value::Object(mut reply)) = serde_json::from_slice(text) else { continue };
        if synced {
            let refusal =
                reply.get("error").and_then(|error| error["desc"].as_str()).unwrap_or("no result");
            let refusal: String = refusal.chars().take(200).collect();
            let refusal = io::Error::new(io::ErrorKind::Unsupported, refusal);
            return reply.remove("return").ok_or(refusal);
        }
        if reply.get("return") == Some(&json!(id)) {
            synced = true;
            writer.write_all(format!("{request}\n").as_bytes()).await?;
        }
    }
}

fn usable_addresses(interfaces: &Value, macs: &[String]) -> Vec<IpAddr> {
    let list = |value: &Value| value.as_array().cloned().unwrap_or_default();
    let mut found = Vec::new();
    for mac in macs {
        let has_mac = |interface: &Value| {
            interface["hardware-address"].as_str().is_some_and(|own| own.eq_ignore_ascii_case(mac))
        };
        let interfaces = list(interfaces).into_iter().filter(has_mac);
        let entries = interfaces.flat_map(|interface| list(&interface["ip-addresses"]));
        let mut addresses: Vec<IpAddr> =
            entries.filter_map(|entry| entry["ip-address"].as_str()?.parse().ok()).collect();
        addresses.sort_by_key(IpAddr::is_ipv6);
        for address in addresses.into_iter().filter(is_usable) {
            if !found.contains(&address) && found.len() < MAX_ADDRESSES {
                found.push(address);
            }
        }
    }
    found
}

fn is_usable(address: &IpAddr) -> bool {
    let link_local = match address.to_canonical() {
        IpAddr::V4(address) => address.is_link_local(),
        IpAddr::V6(address) => address.is_unicast_link_local(),
    };
    let is_local = link_local || address.to_canonical().is_loopback();
    !(is_local || address.is_unspecified() || address.is_multicast())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn addresses(interfaces: &Value) -> Vec<String> {
        usable_addresses(interfaces, &["BC:24:11:00:00:0A".into()])
            .iter()
            .map(ToString::to_string)
            .collect()
    }

    #[test]
    fn the_interface_is_chosen_by_mac() {
        let interfaces = json!([
            {"name": "Loopback", "ip-addresses": [{"ip-address": "127.0.0.1"}]},
            {"name": "docker0", "hardware-address": "02:42:00:00:00:01", "ip-addresses": [{"ip-address": "172.17.0.1"}]},
            {"name": "ens18", "hardware-address": "bc:24:11:00:00:0a", "ip-addresses": [
                {"ip-address": "fe80::1%3", "prefix": -1}, {"ip-address": "2001:db8::7"}, {"ip-address": "192.0.2.7"}]},
        ]);
        assert_eq!(addresses(&interfaces), ["192.0.2.7", "2001:db8::7"]);
    }

    #[test]
    fn link_local_or_no_addresses_are_none() {
        let early = json!([{"hardware-address": "bc:24:11:00:00:0a", "ip-addresses": [
            {"ip-address": "169.254.3.4"}, {"ip-address": "fe80::be24:11ff:fe00:a"}]}]);
        for interfaces in [early, json!([{"hardware-address": "bc:24:11:00:00:0a"}]), json!(7)] {
            assert_eq!(addresses(&interfaces), [""; 0]);
        }
    }

    #[tokio::test]
    async fn answers_left_for_earlier_clients_are_passed_over() {
        let (ours, theirs) = UnixStream::pair().unwrap();
        let guest = async {
            let (reader, mut writer) = theirs.into_split();
            let mut lines = BufReader::new(reader).lines();
            let sync: Value =
                serde_json::from_str(&lines.next_line().await.unwrap().unwrap()).unwrap();
            writer
                .write_all(b"\xff{\"return\": 1}\n{\"return\": \"stale\"}\n{\"cut\xff")
                .await
                .unwrap();
            writer
                .write_all(format!("{}\n", json!({"return": sync["arguments"]["id"]})).as_bytes())
                .await
                .unwrap();
            lines.next_line().await.unwrap();
            writer.write_all(b"{\"return\": \"fresh\"}\n").await.unwrap();
        };
        let request = json!({"execute": "guest-ping"});
        assert_eq!(tokio::join!(exchange(ours, &request), guest).0.unwrap(), "fresh");
    }
}
