//! Stops the VMs that were recovered elsewhere while this node, taken for dead, went on running them.

use drover_proto::{Vmid, pb};
use rustix::process::Signal;

use crate::pve::Node;

/// By SIGKILL, since anything that such a VM still wrote would corrupt the disks it shares with its successor.
pub fn stop_second_copies(node: &Node, evictions: &[pb::Eviction]) {
    for eviction in evictions {
        let Ok(vmid) = Vmid::try_from(eviction.vmid) else { continue };
        // A later process is that of a VM which has moved back, or is just doing so.
        let process = node.process_of(vmid).filter(|it| it.started_ms() < eviction.lost_ms);
        let Some(process) = process else { continue };
        // Without quorum the config may seem to be here long after it was taken.
        let is_quorate = node.members().is_ok_and(|members| members.quorate());
        if !is_quorate || matches!(node.config(vmid), Ok(None)) {
            tracing::warn!(
                "stopping VM {vmid}, which was recovered on another node while this one was lost"
            );
            process.signal(Signal::KILL);
        }
    }
}
