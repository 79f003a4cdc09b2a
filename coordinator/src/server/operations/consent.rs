//! Whether the operator has agreed to what a command would do: to each kind of disruption with
//! `--allow`, and to these very actions by their digest.

use drover_proto::pb::action::Kind;
use drover_proto::{Allow, pb};
use prost::Message;
use sha2::{Digest, Sha256};

pub fn covers(allow: &[String], actions: &[pb::Action]) -> bool {
    let granted = Allow::granted(allow);
    actions.iter().all(|action| action.is_covered_by(&granted))
}

/// Stands for what an operator was shown. Only a deletion's reason counts: the others quote free space,
/// which never stands still.
pub fn digest(context: &str, actions: &[pb::Action]) -> String {
    let mut hash = Sha256::new_with_prefix(context);
    for action in actions {
        let why = if action.kind() == Kind::Delete { action.why.clone() } else { String::new() };
        hash.update(pb::Action { why, ..action.clone() }.encode_length_delimited_to_vec());
    }
    hex::encode(hash.finalize())
}

/// Whether the operator was shown other actions. A request without a digest agrees to any.
pub fn is_stale(shown: &str, digest: &str) -> bool {
    !shown.is_empty() && shown != digest
}
