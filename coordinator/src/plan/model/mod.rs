//! The planner's input and output, and the helpers that every stage uses to write them.

mod input;
mod output;
mod policy;
mod problems;
mod records;
mod text;

pub use input::{ImageFacts, ImageLookups, Input, Inventories, SecretKey};
pub use output::{Plan, action};
pub use policy::{NodePolicy, Policy, Ratio};
pub use problems::{Problems, from_inventory, no_quorum, problem_at};
pub use records::*;
pub use text::{count, join, list, typo_or};
