//! The VMs that every contestant is to make.

use std::cell::Cell;

use anyhow::{Context, Result, ensure};
use drover_acceptance::tally::interrupted;
use drover_proto::{Vmid, VmidRange};
use futures_util::{StreamExt, stream};

pub const CORES: u8 = 2;
pub const MEMORY_MIB: u16 = 768;
pub const DISK: &str = "8G";
pub const USER: &str = "bench";
/// A /24 that is set aside for documentation.
pub const NETWORK: &str = "198.51.100";
/// What drover gives a VM from an image, so the others must too.
pub const HARDWARE: [(&str, &str); 5] = [
    ("ostype", "l26"),
    ("cpu", "x86-64-v2-AES"),
    ("scsihw", "virtio-scsi-single"),
    ("boot", "order=scsi0"),
    ("serial0", "socket"),
];
const BASES: usize = 3;

pub struct Vm {
    pub vmid: Vmid,
    pub name: String,
    pub ipconfig: String,
}

pub struct Work {
    pub template: Vmid,
    pub vms: Vec<Vm>,
    /// For the templates that drover makes.
    pub bases: VmidRange,
    pub bridge: String,
    pub ssh_key: String,
}

impl Work {
    pub fn new(run: &str, vmids: VmidRange, count: u8, bridge: &str) -> Result<Self> {
        let needed = 1 + usize::from(count) + BASES;
        let ids = Vec::from_iter(vmids.iter().take(needed));
        ensure!(ids.len() == needed, "--vmids {vmids} is too few; {count} VMs need {needed}");
        let vms = (1..=count).zip(&ids[1..]).map(|(n, &vmid)| Vm {
            vmid,
            name: format!("{run}-{n}"),
            ipconfig: format!("ip={NETWORK}.{}/24,gw={NETWORK}.1", n + 9),
        });
        Ok(Self {
            template: vmids.first(),
            vms: vms.collect(),
            bases: VmidRange::new(ids[needed - BASES], vmids.last()).context("no VMID is left")?,
            bridge: bridge.to_owned(),
            ssh_key: drover_acceptance::samples::ssh_key()?,
        })
    }

    pub fn nic(&self) -> String {
        format!("virtio,bridge={}", self.bridge)
    }

    /// All but the key, which `qm` and the API take in different forms.
    pub fn settings(&self, vm: &Vm) -> Vec<(&'static str, String)> {
        vec![
            ("cores", CORES.to_string()),
            ("memory", MEMORY_MIB.to_string()),
            ("net0", self.nic()),
            ("ciuser", USER.to_owned()),
            ("ipconfig0", vm.ipconfig.clone()),
        ]
    }
}

pub fn go_on() -> Result<()> {
    ensure!(!interrupted(), "interrupted");
    Ok(())
}

/// After a failure or Ctrl-C it begins no further VM, but finishes those begun, so none stays locked.
pub async fn for_each(
    vms: &[Vm],
    at_once: usize,
    make: impl AsyncFn(&Vm) -> Result<()>,
) -> Result<()> {
    let failed = Cell::new(false);
    let results = stream::iter(vms).map(async |vm| {
        if failed.get() {
            return Ok(());
        }
        go_on()?;
        make(vm).await.inspect_err(|_| failed.set(true)).with_context(|| format!("VM {}", vm.vmid))
    });
    results.buffer_unordered(at_once).collect::<Vec<_>>().await.into_iter().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn work(vmids: &str) -> Result<Work> {
        Work::new("run", vmids.parse().unwrap(), 3, "vmbr0")
    }

    #[test]
    fn the_range_is_shared_out_without_overlap() {
        let work = work("100-106").unwrap();
        assert_eq!(work.template.get(), 100);
        assert_eq!(Vec::from_iter(work.vms.iter().map(|vm| vm.vmid.get())), [101, 102, 103]);
        assert_eq!(work.bases.to_string(), "104-106");
        assert!(self::work("100-105").is_err());
    }

    #[tokio::test]
    async fn a_failure_lets_begun_vms_finish_and_begins_no_other() {
        let (work, finished) = (work("100-106").unwrap(), Cell::new(0));
        let result = for_each(&work.vms, 2, async |vm| {
            ensure!(vm.vmid.get() != 102, "refused");
            tokio::task::yield_now().await;
            finished.set(finished.get() + vm.vmid.get());
            Ok(())
        });
        assert_eq!(format!("{:#}", result.await.unwrap_err()), "VM 102: refused");
        assert_eq!(finished.get(), 101);
    }
}
