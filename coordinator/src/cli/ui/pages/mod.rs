//! The pages: data in, HTML out. Templates escape all they are given, and every list has a limit.

mod applies;
mod nodes;
mod overview;
mod parts;
#[cfg(test)]
mod tests;
mod vm;
mod vms;

use askama::Template;
use drover_proto::pb::Phase;

pub use self::applies::{Applies, Apply, Commands};
pub use self::nodes::Nodes;
pub use self::overview::Overview;
use self::parts::Frame;
pub use self::vm::Vm;
pub use self::vms::{Filter, Vms};
use super::feed::Picture;

/// On one page of a long list.
pub const ROWS: u32 = 100;

/// What the coordinator answered, or why it did not.
pub type Asked<T> = Result<T, String>;

pub fn is_busy(phase: Phase) -> bool {
    matches!(phase, Phase::Pending | Phase::Provisioning | Phase::Updating | Phase::Deleting)
}

/// For a link to what is no longer there.
#[derive(Template)]
#[template(path = "absent.html")]
pub struct Absent {
    frame: Frame,
    text: String,
}

impl Absent {
    pub fn new(picture: &Picture, text: String) -> Self {
        Self { frame: Frame::new(picture, "", "Not found"), text }
    }
}
