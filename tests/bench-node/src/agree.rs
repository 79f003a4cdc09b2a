//! Whether the contestants made the same VMs, and the ones asked for.

use anyhow::{Context, Result, ensure};
use drover_acceptance::config::Config;

use crate::work::{CORES, DISK, MEMORY_MIB, USER, Vm, Work};

/// Checked against the work instead, since they have several spellings or differ from VM to VM.
const CHECKED_APART: [&str; 2] = ["sshkeys", "ipconfig0"];

/// Holds each VM of a scenario against the first one seen.
#[derive(Default)]
pub struct Judge {
    first: Option<(String, Config)>,
}

impl Judge {
    /// `file` is the VM's config file.
    pub fn check(&mut self, maker: &str, work: &Work, vm: &Vm, file: &str) -> Result<()> {
        ensure!(!file.contains("\n[PENDING]"), "it has pending changes");
        let current = file.lines().take_while(|line| !line.starts_with('['));
        let current = Vec::from_iter(current.filter(|line| !line.starts_with('#')));
        let config = Config::parse(&current.join("\n"));
        as_asked(work, vm, &config)?;
        let shared = config.inherited(&CHECKED_APART);
        let (first_maker, first) = self.first.get_or_insert_with(|| (maker.into(), shared.clone()));
        shared.expect_same(first).with_context(|| format!("it differs from those of {first_maker}"))
    }
}

fn as_asked(work: &Work, vm: &Vm, config: &Config) -> Result<()> {
    config.expect("name", &vm.name)?;
    config.expect("cores", &CORES.to_string())?;
    config.expect("memory", &MEMORY_MIB.to_string())?;
    config.expect("ciuser", USER)?;
    config.expect_part("scsi0", &format!("size={DISK}"))?;
    config.expect_part("net0", &format!("bridge={}", work.bridge))?;
    vm.ipconfig.split(',').try_for_each(|part| config.expect_part("ipconfig0", part))?;
    ensure!(config.get("template").is_err(), "it is a template");
    let keys = config.decoded("sshkeys")?;
    ensure!(keys.trim() == work.ssh_key, "`sshkeys` is `{keys}`");
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    const BY_QM: &str = "ciuser: bench\ncores: 2\nide2: s:101/vm-101-cloudinit.qcow2,media=cdrom,size=4M\n\
        ipconfig0: ip=198.51.100.10/24,gw=198.51.100.1\nmemory: 768\nmeta: ctime=1\nname: run-1\n\
        net0: virtio=BC:24:11:00:00:01,bridge=vmbr0\nscsi0: s:100/base-100-disk-0.qcow2/101/vm-101-disk-0.qcow2,discard=on,size=8G\n\
        serial0: socket\nsmbios1: uuid=1\nsshkeys: ssh-ed25519%20AAAA%0A\nvmgenid: 1\n";
    const BY_DROVER: &str = "#drover%3Av1 ca=c0ffee\nciuser: bench\ncores: 2\nide2: s:102/vm-102-cloudinit.qcow2,media=cdrom\n\
        ipconfig0: gw=198.51.100.1,ip=198.51.100.11/24\nmemory: 768\nmeta: ctime=2\nname: run-2\n\
        net0: virtio=BC:24:11:00:00:02,bridge=vmbr0\nscsi0: s:104/base-104-disk-0.qcow2/102/vm-102-disk-0.qcow2,discard=on,size=8G\n\
        serial0: socket\nsmbios1: uuid=2\nsshkeys: ssh%2Ded25519%20AAAA\ntags: drover\nvmgenid: 2\n\n[special:cloudinit]\nname: old\n";

    fn judge(second: &str) -> Result<()> {
        let mut work = Work::new("run", "100-109".parse().unwrap(), 2, "vmbr0").unwrap();
        work.ssh_key = "ssh-ed25519 AAAA".into();
        let mut judge = Judge::default();
        judge.check("qm4", &work, &work.vms[0], BY_QM).unwrap();
        judge.check("drover", &work, &work.vms[1], second)
    }

    #[test]
    fn identity_marker_and_spelling_are_no_difference() {
        judge(BY_DROVER).unwrap();
    }

    #[test]
    fn any_other_difference_is_named() {
        for (from, to, named) in [
            ("cores: 2", "cores: 1", "cores"),
            ("768", "512", "memory"),
            ("size=8G", "size=1G", "scsi0"),
            (",discard=on", "", "scsi0"),
            ("scsi0: s:", "scsi0: other:", "scsi0"),
            ("virtio=", "e1000=", "net0"),
            ("100.11", "100.10", "ipconfig0"),
            ("gw=198.51.100.1,", "", "ipconfig0"),
            ("AAAA", "BBBB", "sshkeys"),
            ("ciuser: bench\n", "", "ciuser"),
            ("run-2", "run-1", "name"),
            ("serial0: socket\n", "", "serial0"),
            ("ide2", "ide0", "ide2"),
            ("tags", "lock: clone\ntags", "lock"),
            ("tags", "template: 1\ntags", "template"),
            ("[special", "[PENDING]\nsockets: 2\n\n[special", "pending"),
        ] {
            let error = format!("{:#}", judge(&BY_DROVER.replace(from, to)).expect_err(named));
            assert!(error.contains(named), "{error}");
        }
    }
}
