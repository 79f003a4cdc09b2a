//! What the stages of a plan share.

use std::net::IpAddr;

use drover_proto::{Vmid, pb};

use super::allocate::{Addresses, IdAllocator};
use super::diff::Diff;
use super::guest_spec::{PlannedSettings, is_for_cloudbase, vm_settings};
use super::model::{Input, Plan, Problems};
use super::placement::Capacity;
use super::sources::TemplateCopies;
use crate::fleet::cloud_init::Documents;
use crate::fleet::{Group, Vm, cloud_init};

/// One run of the planner, once the diff and the addresses of the whole fleet are settled.
pub struct Context<'a, 'b> {
    pub input: &'b Input<'a>,
    pub diff: &'b Diff<'a>,
    pub addresses: &'b Addresses,
    pub plan: Plan,
    pub problems: Problems,
}

impl Context<'_, '_> {
    /// A VM's rendered cloud-init documents. Unset when it has no such settings, or after an error.
    /// `source` is its template, or the guest that is taken over.
    pub fn documents(
        &mut self,
        group: &Group,
        vm: &Vm,
        vmid: Vmid,
        ips: &[IpAddr],
        source: Option<&pb::Guest>,
    ) -> Option<Documents> {
        // Addresses that ran out, or that an error took away, would only be reported again as missing.
        let init = vm.spec.cloud_init.as_ref().filter(|_| self.addresses.complete)?;
        let (fleet, group_ips) = (self.input.fleet, &self.addresses.of_groups);
        let context = cloud_init::Context { fleet, vm, group, vmid, ips, group_ips };
        let report = |problem| self.problems.errors.of_vm(group, vm, "documents", || problem);
        cloud_init::documents_for(is_for_cloudbase(&vm.spec, source), init, &context)
            .map_err(report)
            .ok()
    }

    /// A VM's settings. Its secrets go into the plan, and the settings hold their digests.
    pub fn settings(&mut self, vm: &Vm, planned: PlannedSettings) -> pb::Settings {
        vm_settings(vm, planned, |secret| {
            let digest = self.input.secrets.digest(&secret);
            self.plan.secrets.insert(digest.clone(), secret);
            digest
        })
    }
}

/// What a plan hands out on one cluster.
pub struct Resources<'a> {
    pub capacity: Capacity<'a>,
    pub copies: TemplateCopies<'a>,
    pub ids: IdAllocator<'a>,
}
