//! The commands that give VMs work: `apply` and `recover`, which read a file, and `scale`, the verbs and the moves,
//! which need none. Each decides and stores under one lock, and leaves the rest to the reconciler.

pub mod apply;
mod bakes;
pub mod command;
mod consent;
mod facts;
pub mod history;
pub mod moves;
pub mod recover;
pub mod run_verb;
pub mod scale;
mod scaled_groups;
mod targets;
mod verbs;
