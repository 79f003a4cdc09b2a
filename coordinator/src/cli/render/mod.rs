//! Text for people. Everything here is pure: data in, a string out.

pub mod cluster;
pub mod drift;
pub mod history;
pub mod lines;
pub mod live;
pub mod plan;
pub mod problems;
#[cfg(test)]
mod tests;
pub mod text;
pub mod trouble;
pub mod vms;

use drover_proto::pb;

/// A list longer than this is folded by group.
const FOLD_ABOVE: usize = 40;

pub fn error(message: &str, hint: &str) -> String {
    if hint.is_empty() {
        format!("error: {message}\n")
    } else {
        format!("error: {message}\nhint: {hint}\n")
    }
}

pub fn goes_on(target: &str) -> String {
    format!("Work goes on; `{}` re-attaches.", format!("drover watch {target}").trim_end())
}

/// It is where a command can leave it and call that done.
pub fn is_well(vm: &pb::VmStatus) -> bool {
    matches!(vm.phase(), pb::Phase::Ready | pb::Phase::Stopped)
}

/// It will not get better by waiting.
fn is_ill(vm: &pb::VmStatus) -> bool {
    matches!(vm.phase(), pb::Phase::Failed | pb::Phase::Missing | pb::Phase::Unknown)
}

/// Such as `17 ready, 1 failed, 2 provisioning`. Trouble comes early, where no window cuts it off.
fn phase_counts<'a>(vms: impl IntoIterator<Item = &'a pb::VmStatus>) -> String {
    let mut counts = text::grouped(vms, |vm| vm.phase());
    counts.sort_by_key(|(phase, vms)| {
        (*phase != pb::Phase::Ready, !vms.iter().all(|vm| is_ill(vm)), *phase)
    });
    text::joined(counts.iter().map(|(phase, vms)| format!("{} {}", vms.len(), text::lower(phase))))
}
