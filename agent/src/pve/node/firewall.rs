//! Reads and writes the files of Proxmox's firewall, which Proxmox documents as an interface.

use std::time::UNIX_EPOCH;
use std::{fs, io};

use drover_proto::Vmid;

use super::Node;
use crate::pve::firewall::FirewallFile;

impl Node {
    /// `owner` is a VMID or `cluster`.
    pub(crate) fn firewall(&self, owner: impl std::fmt::Display) -> io::Result<FirewallFile> {
        Ok(FirewallFile::parse(
            &self.read(format!("/etc/pve/firewall/{owner}.fw"))?.unwrap_or_default(),
        ))
    }

    /// Edits a VM's file under the lock that Proxmox's own edits take. False while someone else has that.
    pub(crate) fn edit_firewall(
        &self,
        vmid: Vmid,
        edit: impl Fn(&mut FirewallFile),
    ) -> io::Result<bool> {
        let edited = || {
            let held = self.firewall(vmid)?;
            let mut wanted = held.clone();
            edit(&mut wanted);
            io::Result::Ok((wanted != held).then(|| wanted.text()))
        };
        if edited()?.is_none() {
            return Ok(true);
        }
        let lock = self.path(format!("/etc/pve/priv/lock/firewall-vm-{vmid}"));
        if !self.access(&lock, take_lock)? {
            return Ok(false);
        }
        let path = self.path(format!("/etc/pve/firewall/{vmid}.fw"));
        let written = edited().and_then(|text| {
            self.access(&path, move |path| {
                let (Some(text), Some(folder)) = (text, path.parent()) else { return Ok(()) };
                let draft = path.with_extension("fw.tmp.drover");
                fs::create_dir_all(folder)?;
                fs::write(&draft, text).and_then(|()| fs::rename(draft, path))
            })
        });
        let released = self.access(&lock, |lock| fs::remove_dir(lock));
        let failed = |why| io::Error::other(format!("cannot write {}: {why}", path.display()));
        written.and(released).map(|()| true).map_err(failed)
    }
}

fn take_lock(lock: &std::path::Path) -> io::Result<bool> {
    lock.parent().map(fs::create_dir_all).transpose()?;
    match fs::create_dir(lock) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
            // To pmxcfs, this time is a request to drop the lock if it has expired.
            let times = fs::FileTimes::new().set_accessed(UNIX_EPOCH).set_modified(UNIX_EPOCH);
            _ = fs::File::open(lock).and_then(|lock| lock.set_times(times));
            Ok(false)
        }
        made => made.map(|()| true),
    }
}
