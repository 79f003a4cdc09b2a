//! A fleet passing between hands: saved plans, history, exports, adoption and release.
#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]

mod adopt;
mod environments;
mod exports;
mod round_trip;
mod saved_plans;
mod verbs;

use drover_e2e::Bed;

/// One node, with the template `base`.
fn bed() -> Bed {
    let bed = Bed::up(&["--nodes", "1"]);
    let template = "boot: order=scsi0\nide2: local-lvm:vm-9000-cloudinit,media=cdrom\nmemory: 512\n\
                    name: base\nnet0: virtio=BC:24:11:00:90:00,bridge=vmbr0\n\
                    scsi0: local-lvm:base-9000-disk-0,size=1G\ntemplate: 1\n";
    bed.place("pve1", 9000, template);
    bed
}

/// A VM made by hand. `more` are further lines of its config.
fn by_hand(vmid: u32, name: &str, more: &str) -> String {
    format!(
        "boot: order=scsi0\ncores: 2\nmemory: 1024\nname: {name}\nscsi0: local-lvm:vm-{vmid}-disk-0,size=8G\n\
         smbios1: uuid=00000000-0000-4000-8000-{vmid:012}\n{more}"
    )
}
