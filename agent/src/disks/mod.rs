//! Who made each of a guest's disks, known by identity and never by slot, serial or name alone.
//!
//! ```text
//! config + stamps ─▶ volumes ─┐
//! notes ─▶ ledger ────────────┼─▶ identify ─▶ Disks
//! or else history ────────────┘
//! ```

mod copies;
mod history;
mod identify;
mod ledger;
mod list;
mod read;
#[cfg(test)]
pub mod tests;
mod volume;

pub use drover_proto::pb::owned_volume::{Attachment, Role, Side};

pub use self::history::History;
pub use self::ledger::{Ledger, LedgerEntry};
pub use self::list::{Disk, Disks};
pub use self::read::{are_all_stamped, read, read_stamps};
