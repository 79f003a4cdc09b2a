//! The background process that stands for pmxcfs, pvestatd and the HA manager of every cluster.

use std::os::fd::AsFd;
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::Result;
use inotify::{Inotify, WatchMask};
use nix::poll::{PollFd, PollFlags, poll};

use crate::layout::Sandbox;
use crate::node::Node;
use crate::pve::cfs;
use crate::pve::ha::manager::Manager;
use crate::pve::rrd::Report;

/// Changes that come closer together than this share one rescan.
const SETTLE: Duration = Duration::from_millis(25);
const REPORT_WHEN_BUSY: Duration = Duration::from_millis(250);
const REPORT_WHEN_IDLE: Duration = Duration::from_secs(2);

struct Cluster {
    node: Node,
    report: Report,
    manager: Manager,
}

/// One node of each cluster.
pub fn clusters(sandbox: &Rc<Sandbox>) -> Vec<Node> {
    let mut nodes = Node::all(sandbox);
    nodes.dedup_by(|a, b| a.spec.cluster == b.spec.cluster);
    nodes
}

pub fn run(sandbox: &Rc<Sandbox>) -> Result<()> {
    let cluster = |node| Cluster { node, report: Report::default(), manager: Manager::default() };
    let mut clusters: Vec<Cluster> = clusters(sandbox).into_iter().map(cluster).collect();
    // A user may open only so many inotify instances; with none, every pass rescans.
    let mut inotify =
        watch(sandbox).inspect_err(|error| warn!("polling, as inotify failed: {error}")).ok();
    let (mut reported, mut stale, mut changed) = (Instant::now(), true, true);
    while sandbox.still_exists() {
        stale |= changed;
        let due = reported.elapsed() >= if stale { REPORT_WHEN_BUSY } else { REPORT_WHEN_IDLE };
        for cluster in &mut clusters {
            if let Err(error) = cluster.pass(changed, due) {
                warn!("{error:#}");
            }
        }
        if due {
            (reported, stale) = (Instant::now(), false);
        }
        std::thread::sleep(SETTLE);
        changed = inotify.as_mut().is_none_or(wait_for_change);
    }
    Ok(())
}

fn watch(sandbox: &Rc<Sandbox>) -> std::io::Result<Inotify> {
    let inotify = Inotify::init()?;
    let mask = WatchMask::CLOSE_WRITE | WatchMask::MOVE | WatchMask::DELETE | WatchMask::CREATE;
    for node in Node::all(sandbox) {
        inotify.watches().add(node.common("pve"), mask)?;
        for folder in ["", "ha", "mapping", "qemu-server", "lxc"] {
            inotify.watches().add(node.path("etc/pve").join(folder), mask)?;
        }
    }
    Ok(inotify)
}

/// Whether anything changed other than the status files that the sandbox writes itself.
fn wait_for_change(inotify: &mut Inotify) -> bool {
    let _ = poll(&mut [PollFd::new(inotify.as_fd(), PollFlags::POLLIN)], 200u8);
    let (mut buffer, mut changed) = ([0; 16384], false);
    while let Ok(mut events) = inotify.read_events(&mut buffer) {
        let is_status = |name: &std::ffi::OsStr| {
            name != ".refresh" && name.as_encoded_bytes().starts_with(b".")
        };
        changed |= events.any(|event| !event.name.is_some_and(is_status));
    }
    changed
}

impl Cluster {
    fn pass(&mut self, changed: bool, report: bool) -> Result<()> {
        if changed || report {
            cfs::rescan(&self.node)?;
        }
        if report {
            self.report.publish(&self.node)?;
            self.manager.pass(&self.node)?;
        }
        Ok(())
    }
}
