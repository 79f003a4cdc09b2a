//! One write to the store. `rows.rs` says how each is stored.

use drover_proto::{FleetName, ImageKey, NodeId, Uid, pb};
use serde::{Deserialize, Serialize};

use super::{
    Clock, FleetRecord, GuestRecord, ImageRecord, NodeRecord, OperatorRecord, TokenRecord,
};

#[derive(Clone, Debug)]
pub enum Change {
    PutGuest(Box<GuestRecord>),
    /// Its events go with it.
    DropGuest(Uid),
    PutNode(NodeRecord),
    DropNode(NodeId),
    PutFleet(FleetRecord),
    DropFleet(FleetName),
    PutImage(ImageRecord),
    DropImage(ImageKey),
    PutToken(TokenRecord),
    DropToken(String),
    PutOperator(OperatorRecord),
    /// Only [`super::SealingStore`] makes these two.
    PutSecret(SealedSecret),
    DropSecret(String),
    SetEpoch(u64),
    SetClock(Clock),
    Log(Uid, pb::Event),
    /// The entry outlives its fleet.
    History(pb::HistoryEntry),
    /// Takes the place of the entry with the same fleet and time, if the history still has that.
    Outcome(pb::HistoryEntry),
    /// Drops the events and history from before this time, in ms.
    Expire(i64),
}

impl Change {
    pub fn log(guest: &Uid, text: impl Into<String>) -> Self {
        Self::Log(guest.clone(), pb::Event { at_ms: drover_proto::now_ms(), text: text.into() })
    }
}

impl From<GuestRecord> for Change {
    fn from(record: GuestRecord) -> Self {
        Self::PutGuest(Box::new(record))
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SealedSecret {
    pub digest: String,
    /// Nonce, ciphertext and tag, in Base64.
    pub(super) sealed: String,
}
