//! Waits until a started guest is of use. Probes run from the node, which can reach what the operator may not.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use drover_proto::pb::Reason;
use drover_proto::pb::readiness::Kind;
use drover_proto::{WebUrl, pb};
use serde_json::Value;

use super::ownership::Presence;
use super::{Driver, Halt};
use crate::pve::config::Config;
use crate::pve::guest_agent::GuestAgent;
use crate::settings::spell;

/// A guest sends no event when it is up, so it is asked, and a slow one less and less often.
const PAUSES: std::ops::Range<Duration> = Duration::from_millis(50)..Duration::from_secs(1);
const PROBE_LIMIT: Duration = Duration::from_secs(3);

/// What a probe saw short of readiness.
struct NotYet {
    waiting_for: String,
    /// For the failure, should this be the last thing seen.
    seen: String,
    hint: &'static str,
}

const CONSOLE_HINT: &str =
    "look at its console; `drover retry` waits again, and `ready.timeout` sets for how long";

fn not_yet(waiting_for: impl Into<String>, seen: impl Into<String>) -> NotYet {
    NotYet { waiting_for: waiting_for.into(), seen: seen.into(), hint: CONSOLE_HINT }
}

impl Driver {
    pub(super) async fn await_ready(&mut self) -> Result<(), Halt> {
        let ready = self.order.recipe.ready.clone().unwrap_or_default();
        let (began, limit) = (Instant::now(), Duration::from_secs(ready.timeout_seconds.into()));
        let mut probe =
            Probe { ready, ips: Vec::new(), answered: false, command: None, failure: None };
        loop {
            let context = self.context.clone();
            let config = match self.presence()? {
                Presence::Ours(config) => config,
                Presence::MarkerLost => return Err(Halt::Failed(self.marker_lost())),
                _ => return Err(Halt::Lost),
            };
            if !context.node.is_running(self.order.vmid) && config.lock().is_none() {
                return Err(Halt::failed(
                    Reason::GuestFailed,
                    "it stopped before it was ready",
                    "`drover retry` starts it again",
                ));
            }
            let guest = GuestAgent { node: &context.node, vmid: self.order.vmid };
            let fixed = self.static_addresses(&config);
            let outcome = self.unless_superseded(probe.run(&guest, &config, &fixed)).await?;
            self.entry.report.ips = if probe.ips.is_empty() {
                fixed
            } else {
                probe.ips.iter().map(ToString::to_string).collect()
            };
            if let Some(failure) = probe.failure.take() {
                return Err(Halt::Failed(failure));
            }
            match outcome {
                Ok(()) => break,
                Err(NotYet { seen, hint, .. }) if began.elapsed() > limit => {
                    return Err(Halt::failed(
                        Reason::GuestTimeout,
                        format!("after {} it is running, but {seen}", spell(limit)),
                        hint,
                    ));
                }
                Err(NotYet { waiting_for, .. }) => {
                    self.say(format!("started; waiting for {waiting_for}"))
                }
            }
            self.unless_superseded(tokio::time::sleep(
                (began.elapsed() / 10).clamp(PAUSES.start, PAUSES.end),
            ))
            .await?;
        }
        self.set_condition("Ready", true);
        self.entry.report.swap.iter_mut().for_each(|swap| swap.proven = swap.installed);
        Ok(())
    }
}

struct Probe {
    ready: pb::Readiness,
    /// As the guest last reported them.
    ips: Vec<IpAddr>,
    /// The guest agent has answered at some time.
    answered: bool,
    /// The `cloud-init status` that runs in the guest.
    command: Option<Value>,
    /// Waiting longer would not help.
    failure: Option<pb::Failure>,
}

impl Probe {
    async fn run(
        &mut self,
        guest: &GuestAgent<'_>,
        config: &Config,
        fixed: &[String],
    ) -> Result<(), NotYet> {
        match self.ready.kind() {
            Kind::Started => Ok(()),
            Kind::Agent => self.ask_addresses(guest, config).await,
            Kind::CloudInit => {
                self.ask_addresses(guest, config).await?;
                self.ask_cloud_init(guest).await
            }
            Kind::Tcp => {
                let target = SocketAddr::new(
                    self.address(guest, config, fixed).await?,
                    self.ready.port.try_into().unwrap_or_default(),
                );
                let connected =
                    tokio::time::timeout(PROBE_LIMIT, tokio::net::TcpStream::connect(target)).await;
                let connected = connected.map_err(io::Error::from).flatten();
                connected.map(drop).map_err(|error| {
                    not_yet(
                        target.to_string(),
                        format!("{target} cannot be reached from the node: {error}"),
                    )
                })
            }
            Kind::Http => {
                let mut url = WebUrl::from(&self.ready.url);
                if url.expose().contains("{ip}") {
                    let host = match self.address(guest, config, fixed).await? {
                        IpAddr::V4(address) => address.to_string(),
                        IpAddr::V6(address) => format!("[{address}]"),
                    };
                    url = url.expose().replace("[{ip}]", "{ip}").replace("{ip}", &host).into();
                }
                get(&url).await.map_err(|seen| not_yet(url.to_string(), format!("{url} {seen}")))
            }
        }
    }

    async fn address(
        &mut self,
        guest: &GuestAgent<'_>,
        config: &Config,
        fixed: &[String],
    ) -> Result<IpAddr, NotYet> {
        if let Some(address) = fixed.first().and_then(|address| address.parse().ok()) {
            return Ok(address);
        }
        self.ask_addresses(guest, config).await?;
        self.ips
            .first()
            .copied()
            .ok_or_else(|| not_yet("an address", "it has no network interface to probe"))
    }

    async fn ask_addresses(
        &mut self,
        guest: &GuestAgent<'_>,
        config: &Config,
    ) -> Result<(), NotYet> {
        let macs = config.macs();
        match guest.addresses(&macs).await {
            Ok(ips) => (self.ips, self.answered) = (ips, true),
            Err(error) if error.kind() == io::ErrorKind::Unsupported => {
                return Err(not_yet(
                    "its guest agent",
                    format!("its guest agent will not list addresses: {error}"),
                ));
            }
            Err(_) if self.answered => {
                return Err(not_yet(
                    "its guest agent to return",
                    "its guest agent answered and then fell silent",
                ));
            }
            Err(_) => {
                let hint = "add qemu-guest-agent to `cloud_init.packages`, or use `ready: started` or `ready: {tcp: 22}`";
                return Err(NotYet {
                    hint,
                    ..not_yet(
                        "its guest agent",
                        "no guest agent answered: does the image have one?",
                    )
                });
            }
        }
        if self.ips.is_empty() && !macs.is_empty() {
            let hint = "is there a DHCP server on that bridge and VLAN? Or give the network a `subnet` and `range`";
            return Err(NotYet {
                hint,
                ..not_yet(
                    "an address",
                    format!("the guest has no usable address on {}", macs.join(" or ")),
                )
            });
        }
        Ok(())
    }

    async fn ask_cloud_init(&mut self, guest: &GuestAgent<'_>) -> Result<(), NotYet> {
        let waiting = |seen: String| not_yet("cloud-init to finish", seen);
        let unasked = |error: io::Error| {
            let seen = format!("its guest agent could not run `cloud-init status`: {error}");
            if error.kind() != io::ErrorKind::Unsupported {
                return waiting(seen);
            }
            let hint = "the guest must have cloud-init and allow guest-exec, which Red Hat's images forbid; else use `ready: agent` or `{tcp: 22}`";
            NotYet { hint, ..waiting(seen) }
        };
        let command = match self.command.take() {
            Some(command) => command,
            None => guest.ask_cloud_init().await.map_err(unasked)?,
        };
        let Some(output) = guest.output(&command).await.map_err(unasked)? else {
            self.command = Some(command);
            return Err(waiting("cloud-init has not finished".into()));
        };
        let status = output
            .lines()
            .find_map(|line| line.strip_prefix("status: "))
            .unwrap_or("unknown")
            .trim();
        if matches!(status, "error" | "disabled") {
            let hint = "`cloud-init status --long` and /var/log/cloud-init-output.log in the guest say why";
            self.failure = Some(pb::Failure::new(
                Reason::GuestFailed,
                format!("cloud-init in the guest ended as `{status}`"),
                hint,
            ));
        }
        if status.ends_with("done") {
            Ok(())
        } else {
            Err(waiting(format!("cloud-init has not finished: it is `{status:.40}`")))
        }
    }
}

/// Any answer below 400 counts. A new guest's certificate is self-signed, and nothing is sent or believed.
async fn get(url: &WebUrl) -> Result<(), String> {
    #[expect(deprecated, reason = "ring has no post-quantum key exchange, but is our one provider")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let client = reqwest::Client::builder()
        .no_proxy()
        .redirect(reqwest::redirect::Policy::none())
        .timeout(PROBE_LIMIT);
    let client = client.tls_danger_accept_invalid_certs(true);
    let answer = async { client.build()?.get(url.expose()).send().await }.await;
    let status = answer
        .map_err(reqwest::Error::without_url)
        .map_err(|error| {
            format!("cannot be reached from the node: {}", anyhow::Error::from(error).root_cause())
        })?
        .status();
    if status.is_client_error() || status.is_server_error() {
        Err(format!("answers {status}"))
    } else {
        Ok(())
    }
}
