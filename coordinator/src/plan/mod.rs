//! The planner: a pure function of the fleet, the records and what the nodes report.

mod model;

pub use model::*;
