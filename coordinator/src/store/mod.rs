//! What the coordinator remembers: whole records and an event log, behind one narrow interface.

mod backend;
mod change;
mod hook_calls;
mod index;
mod lease;
mod lifecycle;
mod model;
mod postgres;
mod records;
mod rows;
mod sealing;
mod sqlite;
#[cfg(test)]
pub(crate) mod tests;

pub use backend::Store;
pub use change::{Change, SealedSecret};
pub use index::Index;
pub use lease::Lease;
pub use lifecycle::{EndState, Lifecycle, MAX_COLLISIONS, Work};
pub use model::clock::Clock;
pub use model::expiry::Expiry;
pub use model::fleet::{FleetRecord, ScaledGroup};
pub use model::guest::{GroupKey, GuestRecord, QueuedChange, Reservation, Role, VmRole, VmVersion};
pub use model::hooks::{Cause, HookCall, HookState};
pub use model::image::{BakeRecord, BakeState, ImageRecord, ImageSource};
pub use model::node::{NodeRecord, TokenRecord, TokenScope};
pub use model::operator::{OperatorRecord, Scope};
pub use model::url_key::UrlKey;
pub use postgres::{Candidate, Contents, Postgres, PostgresUrl, RosterEntry, is_transient};
pub use records::Records;
pub use rows::{Dump, Row};
pub use sealing::SealingStore;
pub use sqlite::{Sqlite, SqliteDamage};

// The names under which earlier releases exported these.
pub use self::{
    QueuedChange as Queued, Reservation as Promise, RosterEntry as Member, SealingStore as Sealing,
    SqliteDamage as Damage, TokenScope as TokenReach, VmVersion as Version,
    is_transient as is_passing,
};
