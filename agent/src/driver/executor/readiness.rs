//! `Ready`: waits until a started guest is usable. Probes run from the node, which can reach what the operator may not.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use drover_proto::pb::readiness::Kind;
use drover_proto::{WebUrl, pb};
use serde_json::Value;

use super::Executor;
use crate::driver::{Condition, Goal, OperationKind, Reason, Result, fail};
use crate::pve::{Config, GuestAgent};
use crate::settings::format_duration;

/// A guest sends no event when it is up, so it is polled, and a slow one less and less often.
const PAUSES: std::ops::Range<Duration> = Duration::from_millis(50)..Duration::from_secs(1);
const PROBE_LIMIT: Duration = Duration::from_secs(3);

pub async fn wait(exec: &mut Executor) -> Result {
    let (context, vmid) = (exec.context.clone(), exec.guest.vmid());
    let ready = exec.guest.order.spec.ready.clone().unwrap_or_default();
    let (began, limit) = (Instant::now(), Duration::from_secs(ready.timeout_seconds.into()));
    let agent = GuestAgent { node: &context.node, vmid };
    let mut probe = Probe { ready, agent, ips: Vec::new(), answered: false, command: None };
    loop {
        let config = exec.own_config()?;
        if !exec.is_running() && config.lock().is_none() {
            let message = "it stopped before it was ready";
            return fail(Reason::GuestFailed, message, "`drover retry` starts it again");
        }
        let outcome = exec.unless_superseded(probe.run(&config)).await?;
        exec.guest.entry.report.ips = match &probe.ips[..] {
            [] => config.cloud_init_addresses(),
            ips => ips.iter().map(ToString::to_string).collect(),
        };
        match outcome {
            Ok(()) => break,
            Err(NotReady { fatal: true, seen, hint, .. }) => {
                return fail(Reason::GuestFailed, &seen, hint);
            }
            Err(NotReady { seen, hint, .. }) if began.elapsed() > limit => {
                let message = format!("after {} it is running, but {seen}", format_duration(limit));
                return fail(Reason::GuestTimeout, &message, hint);
            }
            Err(NotReady { awaited, .. }) => exec.show(format!("started; waiting for {awaited}")),
        }
        let pause = (began.elapsed() / 10).clamp(PAUSES.start, PAUSES.end);
        exec.unless_superseded(tokio::time::sleep(pause)).await?;
    }
    exec.guest.set(Condition::Ready, true);
    exec.guest.entry.report.swap.iter_mut().for_each(|swap| swap.proven = swap.installed);
    Ok(())
}

/// A recovered VM is not probed, so this is the only way to learn the addresses that DHCP gave it.
pub async fn read_recovered_addresses(exec: &mut Executor) -> Result {
    let (order, node) = (&exec.guest.order, &exec.context.node);
    let recovered = order.is(OperationKind::Adopt) && order.operation.digest.is_empty();
    if !recovered || order.goal != Goal::Present || !exec.is_running() {
        return Ok(());
    }
    let config = exec.config()?;
    let mut ips = config.cloud_init_addresses();
    if ips.is_empty() && config.has_guest_agent() {
        let reported = GuestAgent { node, vmid: order.vmid }.addresses(&config.macs()).await;
        ips.extend(reported.iter().flatten().map(ToString::to_string));
    }
    exec.guest.entry.report.ips = ips;
    Ok(())
}

struct NotReady {
    awaited: String,
    /// For the failure, should this be the last thing seen.
    seen: String,
    hint: &'static str,
    /// Waiting longer would not help.
    fatal: bool,
}

fn not_ready(awaited: impl ToString, seen: impl Into<String>) -> NotReady {
    let hint =
        "look at its console; `drover retry` waits again, and `ready.timeout` sets for how long";
    NotReady { awaited: awaited.to_string(), seen: seen.into(), hint, fatal: false }
}

struct Probe<'a> {
    ready: pb::Readiness,
    agent: GuestAgent<'a>,
    /// As the guest last reported them.
    ips: Vec<IpAddr>,
    /// The guest agent has answered at some time.
    answered: bool,
    /// The `cloud-init status` that runs in the guest.
    command: Option<Value>,
}

impl Probe<'_> {
    async fn run(&mut self, config: &Config) -> Result<(), NotReady> {
        match self.ready.kind() {
            Kind::Started => Ok(()),
            Kind::Agent => self.ask_addresses(config).await,
            Kind::CloudInit => {
                self.ask_addresses(config).await?;
                self.ask_cloud_init().await
            }
            Kind::Tcp => {
                let port = self.ready.port.try_into().unwrap_or_default();
                let target = SocketAddr::new(self.address(config).await?, port);
                let connect =
                    tokio::time::timeout(PROBE_LIMIT, tokio::net::TcpStream::connect(target));
                connect.await.map_err(io::Error::from).flatten().map(drop).map_err(|error| {
                    not_ready(target, format!("{target} cannot be reached from the node: {error}"))
                })
            }
            Kind::Http => {
                let mut url = WebUrl::from(&self.ready.url);
                if url.expose().contains("{ip}") {
                    let host = match self.address(config).await? {
                        IpAddr::V4(address) => address.to_string(),
                        IpAddr::V6(address) => format!("[{address}]"),
                    };
                    url = url.expose().replace("[{ip}]", "{ip}").replace("{ip}", &host).into();
                }
                get(&url).await.map_err(|seen| not_ready(&url, format!("{url} {seen}")))
            }
        }
    }

    async fn address(&mut self, config: &Config) -> Result<IpAddr, NotReady> {
        if let Some(Ok(address)) = config.cloud_init_addresses().first().map(|it| it.parse()) {
            return Ok(address);
        }
        self.ask_addresses(config).await?;
        let first = self.ips.first().copied();
        first.ok_or_else(|| not_ready("an address", "it has no network interface to probe"))
    }

    async fn ask_addresses(&mut self, config: &Config) -> Result<(), NotReady> {
        let macs = config.macs();
        match self.agent.addresses(&macs).await {
            Ok(ips) => (self.ips, self.answered) = (ips, true),
            Err(error) if error.kind() == io::ErrorKind::Unsupported => {
                let seen = format!("its guest agent will not list addresses: {error}");
                return Err(not_ready("its guest agent", seen));
            }
            Err(_) if self.answered => {
                let seen = "its guest agent has stopped answering";
                return Err(not_ready("its guest agent to return", seen));
            }
            Err(_) => {
                let seen = "no guest agent answered: does the image have one?";
                let hint = "add qemu-guest-agent to `cloud_init.packages`, or use `ready: started` or `ready: {tcp: 22}`";
                return Err(NotReady { hint, ..not_ready("its guest agent", seen) });
            }
        }
        if self.ips.is_empty() && !macs.is_empty() {
            let seen = format!("the guest has no usable address on {}", macs.join(" or "));
            let hint = "is there a DHCP server on that bridge and VLAN? Or give the network a `subnet` and `range`";
            return Err(NotReady { hint, ..not_ready("an address", seen) });
        }
        Ok(())
    }

    async fn ask_cloud_init(&mut self) -> Result<(), NotReady> {
        let waiting = |seen: String| not_ready("cloud-init to finish", seen);
        let cannot_run = |error: io::Error| {
            let seen = format!("its guest agent could not run `cloud-init status`: {error}");
            if error.kind() != io::ErrorKind::Unsupported {
                return waiting(seen);
            }
            let hint = "the guest must have cloud-init and allow guest-exec, which Red Hat's images forbid; else use `ready: agent` or `{tcp: 22}`";
            NotReady { hint, ..waiting(seen) }
        };
        let command = match self.command.take() {
            Some(command) => command,
            None => self.agent.ask_cloud_init().await.map_err(cannot_run)?,
        };
        let Some(output) = self.agent.output(&command).await.map_err(cannot_run)? else {
            self.command = Some(command);
            return Err(waiting("cloud-init has not finished".into()));
        };
        let status = output.lines().find_map(|line| line.strip_prefix("status: "));
        match status.unwrap_or("unknown").trim() {
            status @ ("error" | "disabled") => {
                let seen = format!("cloud-init in the guest ended as `{status}`");
                let hint = "`cloud-init status --long` and /var/log/cloud-init-output.log in the guest say why";
                Err(NotReady { hint, fatal: true, ..waiting(seen) })
            }
            status if status.ends_with("done") => Ok(()),
            status => Err(waiting(format!("cloud-init has not finished: it is `{status:.40}`"))),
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
    match answer.map(|answer| answer.status()) {
        Ok(status) if status.is_client_error() || status.is_server_error() => {
            Err(format!("answers {status}"))
        }
        Ok(_) => Ok(()),
        Err(error) => {
            let error = anyhow::Error::from(error.without_url());
            Err(format!("cannot be reached from the node: {}", error.root_cause()))
        }
    }
}
