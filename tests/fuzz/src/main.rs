//! The fuzz targets; `FUZZ_TARGET` chooses one.
#![no_main]

mod list_server;
mod targets;

use std::sync::LazyLock;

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
