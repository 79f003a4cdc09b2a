//! What each step needs, as a pure function of the guest's order, its journal entry and what was `Seen`.
//!
//! Nothing here does I/O. A step that lacks a fact returns the `Question`; the executor reads the answer and
//! calls the step again. So a fact is read only on the path that uses it, and at most once per decision.
//! A step may be called many times, and so changes the entry only in ways that can be repeated.

pub mod checks;
pub mod erase_rules;

mod adopt;
mod configure;
mod create;
mod decision;
mod delete;
mod discard;
mod dispatch;
mod membership;
mod moves;
mod observed;
mod power;
mod record;
mod replace;
mod replicate;
mod revert;
mod sequence;
mod template;

pub use self::create::vmid_taken;
pub use self::decision::{Action, Decision, Need, Undecided};
pub use self::dispatch::{need, recheck};
pub use self::moves::check_claim;
pub use self::observed::{Answer, Question, Seen};
pub use self::power::{needs_probe, no_boot_disk, should_start};
pub use self::record::record;
pub use self::replace::attach;
pub use self::sequence::{steps_for, steps_to_delete, steps_to_release};
pub use self::template::has_renamed_disks;
