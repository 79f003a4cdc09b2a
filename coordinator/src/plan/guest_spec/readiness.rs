//! How an agent tells that a VM is ready, and whether that needs the QEMU guest agent.

use std::time::Duration;

use drover_proto::pb;
use drover_proto::pb::readiness::Kind;

use crate::fleet::{Probe, VmSpec};
use crate::plan::allocate::pools_of;

pub fn seconds(duration: Duration) -> u32 {
    duration.as_secs().try_into().unwrap_or(u32::MAX)
}

fn installs_guest_agent(spec: &VmSpec) -> bool {
    let is_baked_in = spec.source.has_guest_agent() && spec.bakes.is_none();
    is_baked_in || spec.cloud_init.as_ref().is_some_and(|init| init.installs_guest_agent())
}

pub fn has_guest_agent(spec: &VmSpec, template: Option<&pb::Guest>) -> bool {
    let is_on =
        |part: &str| matches!(part.trim_start_matches("enabled="), "1" | "on" | "yes" | "true");
    match spec.options.get("agent") {
        Some(option) => option.split(',').any(is_on),
        None => installs_guest_agent(spec) || template.is_some_and(|template| template.guest_agent),
    }
}

/// The probe dials an address that only the guest knows.
pub fn probes_unknown_address(spec: &VmSpec, template: Option<&pb::Guest>) -> bool {
    let dials = match spec.ready.as_deref() {
        Some(Probe::Tcp(_)) => true,
        Some(Probe::Http(url)) => url.expose().contains("{ip}"),
        _ => false,
    };
    let inherited = spec.networks.is_none() && template.is_some_and(|t| !t.addresses.is_empty());
    dials && !inherited && pools_of(spec).next().is_none()
}

pub struct Readiness {
    pub probe: pb::Readiness,
    /// The guest-agent channel has to be on.
    pub guest_agent: bool,
}

pub fn readiness(spec: &VmSpec, template: Option<&pb::Guest>) -> Readiness {
    let mut ready =
        pb::Readiness { timeout_seconds: seconds(spec.ready_timeout), ..Default::default() };
    let kind = match spec.ready.as_deref() {
        None if has_guest_agent(spec, template) => Kind::Agent,
        None | Some(Probe::Started) => Kind::Started,
        Some(Probe::Agent) => Kind::Agent,
        Some(Probe::CloudInit) => Kind::CloudInit,
        Some(Probe::Tcp(port)) => {
            ready.port = (*port).into();
            Kind::Tcp
        }
        Some(Probe::Http(url)) => {
            url.expose().clone_into(&mut ready.url);
            Kind::Http
        }
    };
    ready.set_kind(kind);
    let asks_agent = matches!(spec.ready.as_deref(), Some(Probe::Agent | Probe::CloudInit));
    let guest_agent =
        asks_agent || installs_guest_agent(spec) || probes_unknown_address(spec, template);
    Readiness { probe: ready, guest_agent }
}
