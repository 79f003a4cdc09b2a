//! The commands that give VMs work: `apply` and `recover`, which read a file, and the verbs and moves,
//! which need none. Each decides and stores under one lock, and leaves the rest to the reconciler.

pub mod apply;
mod consent;
mod facts;
pub mod history;
pub mod moves;
pub mod recover;
pub mod run_verb;
mod verbs;
