//! The pages: data in, HTML out. Templates escape all they print, and every list has a limit.
//! A template calls the functions of its page's module as `self::name`. Whatever can come, go or
//! change places has an `id` from `widgets::key`, by which the browser patches the page.

mod applies;
mod attention;
mod gauges;
mod listings;
mod marks;
mod nodes;
mod overview;
mod quotas;
#[cfg(test)]
mod tests;
mod vm;
mod vms;
mod widgets;

pub use self::applies::{Applies, Apply, Commands, has_ended};
pub use self::nodes::Nodes;
pub use self::overview::Overview;
pub use self::vm::Vm;
pub use self::vms::{Filter, Vms};
pub use self::widgets::{Fetched, Notice, ROWS};
