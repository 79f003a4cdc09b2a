//! Brings the nodes to what the records say, and the records to what the nodes report.
//!
//! Only `control_loop`, `assignments::send` and `reports::take` touch the coordinator. All else is a
//! pure function from records to changes.

mod address_sets;
mod assignments;
mod bakes;
pub mod control_loop;
pub mod dependencies;
mod give_up;
mod ha_rules;
pub mod reports;
pub mod rollout;
#[cfg(test)]
mod tests;
mod vmid_collisions;
