//! The fuzz targets; `FUZZ_TARGET` chooses one. The parsers are included by path, and this crate
//! stands in for `drover-proto`, so that neither gRPC nor TLS is built.
#![no_main]
#![allow(dead_code, reason = "the included modules do more than parse")]

extern crate self as drover_proto;

#[path = "../../coordinator/src/images/checksum_list.rs"]
mod checksum_list;
#[path = "../../proto/src/names.rs"]
mod names;
#[path = "../../proto/src/options.rs"]
pub mod options;
mod pve;
#[path = "../../proto/src/size.rs"]
mod size;
mod targets;
#[path = "../../coordinator/src/images/text.rs"]
mod text;
#[path = "../../proto/src/vmid.rs"]
mod vmid;

pub mod pb {
    include!(concat!(env!("OUT_DIR"), "/drover.v1.rs"));
}

use std::sync::LazyLock;

pub use names::StorageId;
pub use size::Size;
pub use vmid::Vmid;

static TARGET: LazyLock<fn(&[u8])> =
    LazyLock::new(|| match std::env::var("FUZZ_TARGET").as_deref() {
        Ok("config") => targets::config,
        Ok("storage") => targets::storage,
        Ok("task-log") => targets::task_log,
        Ok("checksums") => targets::checksums,
        Ok("size") => targets::size,
        _ => panic!("set FUZZ_TARGET to config, storage, task-log, checksums or size"),
    });

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| TARGET(bytes));
