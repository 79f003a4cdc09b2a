//! The commands that act on existing VMs without a file. A new one takes a protobuf variant, whose
//! name the history and events use, a file here, and a line in [`operation`].

mod cancel;
mod destroy;
mod extend;
mod operation;
mod power;
mod release;
mod replace;
mod restart;
mod retry;
#[cfg(test)]
mod tests;

use drover_proto::pb::act_request::Verb;
pub use operation::{Context, Operation};

pub fn operation(verb: Verb) -> Option<Operation> {
    Some(match verb {
        Verb::Unspecified => return None,
        Verb::Cancel => cancel::CANCEL,
        Verb::Destroy => destroy::DESTROY,
        Verb::Release => release::RELEASE,
        Verb::Replace => replace::REPLACE,
        Verb::ReplaceRolling => replace::ROLLING,
        Verb::Restart => restart::RESTART,
        Verb::Extend => extend::EXTEND,
        Verb::Retry => retry::RETRY,
        Verb::Start => power::START,
        Verb::Stop => power::STOP,
    })
}
