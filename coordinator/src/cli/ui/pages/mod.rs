//! The pages: data in, HTML out. Templates escape all they print, and every list has a limit.
//! A template calls the functions of its page's module as `self::name`.

mod applies;
mod nodes;
mod overview;
#[cfg(test)]
mod tests;
mod vm;
mod vms;
mod widgets;

pub use self::applies::{Applies, Apply, Commands};
pub use self::nodes::Nodes;
pub use self::overview::Overview;
pub use self::vm::Vm;
pub use self::vms::{Filter, Vms};
pub use self::widgets::{Fetched, NotFound, ROWS};
