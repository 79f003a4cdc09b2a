//! The identities of new guests on one cluster: uids for all, and VMIDs for drover's own guests.

use drover_proto::{Uid, Vmid, VmidRange, pb};
use sha2::{Digest, Sha256};

use super::vmids::VmidAllocator;
use crate::fleet::{Fleet, Span, Vm};
use crate::plan::model::Input;

pub struct IdAllocator<'a> {
    pub vmids: VmidAllocator<'a>,
    /// The range for bases, replicas, presets and scratch VMs.
    pub base_vmids: VmidRange,
    /// Where the error points when that range is full.
    base_span: Span,
    nonce: [u8; 16],
}

impl<'a> IdAllocator<'a> {
    pub fn new(vmids: VmidAllocator<'a>, base_vmids: VmidRange, nonce: [u8; 16]) -> Self {
        Self { vmids, base_vmids, base_span: Span::default(), nonce }
    }

    pub fn for_fleet(input: &Input, vmids: VmidAllocator<'a>) -> Self {
        let Fleet { base_vmids, name, .. } = input.fleet;
        let base_span = base_vmids.as_ref().map_or(&name.place, |range| &range.place).clone();
        Self { base_span, ..Self::new(vmids, input.base_vmids(), input.nonce) }
    }

    pub fn uid(&self, vmid: Vmid, name: &str) -> Uid {
        let identity = format!("{}/{vmid}/{name}", self.vmids.cluster.name);
        let hash = Sha256::new().chain_update(self.nonce).chain_update(identity).finalize();
        Uid::from(std::array::from_fn::<u8, 16, _>(|i| hash[i]))
    }

    pub fn vm_uid(&self, vmid: Vmid, fleet: &Fleet, vm: &Vm) -> Uid {
        self.uid(vmid, &format!("{}/{}", *fleet.name, *vm.name))
    }

    /// The lowest free VMID of `base_vmids`.
    pub fn base_vmid(&mut self) -> Result<Vmid, pb::Problem> {
        self.vmids.lowest(self.base_vmids, None).ok_or_else(|| {
            let message = format!(
                "{} has too few free VMIDs for bases, replicas and scratch VMs on cluster {}",
                self.base_vmids, self.vmids.cluster.name
            );
            (self.base_span.problem(message).because(pb::Reason::VmidTaken))
                .hint("give `base_vmids` a wider range, or run `drover image prune`")
        })
    }
}
