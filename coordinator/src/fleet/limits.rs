//! What a fleet file may not exceed. `docs/fleet-file.md` states the same numbers.

const MIB: usize = 1 << 20;

/// A fleet's files and the values of `--set`, together.
pub const FILE_BYTES: usize = 4 * MIB;
/// Files that are merged into one fleet.
pub const FILES: usize = 32;
pub const PARAMS: usize = 1_000;
pub(super) const PARAM_NAME_BYTES: usize = 64;
/// One key, secret or user-data file. Proxmox reads no larger snippet.
pub const REFERENCED_FILE_BYTES: usize = MIB;
/// All of them together, so that they fit in one message to the coordinator.
pub const REFERENCED_BYTES: usize = 8 * MIB;
/// Of a MIME message or an archive.
pub const USER_DATA_PARTS: usize = 200;
pub const DEPTH: usize = 64;
/// Keys and values, an alias or param counting as all it stands for.
pub const NODES: usize = 250_000;
/// Their text, counted likewise.
pub const EXPANDED_BYTES: usize = 16 * MIB;
/// Files and inherited settings, counted once for each group or override that uses them.
pub const SETTINGS_BYTES: usize = 96 * MIB;
/// Images with `bake`.
pub const BAKES: usize = 100;
pub const GROUPS: usize = 1_000;
pub const VMS: u32 = drover_proto::vm_settings::MAX_VMS;
/// A longer line, as in minified JSON, is not quoted: that takes far more memory than the line.
pub(super) const QUOTED_LINE_BYTES: usize = 16 << 10;
/// Errors listed, and warnings too.
pub const PROBLEMS: usize = 500;

pub(super) fn mib(bytes: usize) -> String {
    format!("{} MiB", bytes / MIB)
}
