//! What a VM is cloned from: its image or template, and the base, replica or preset in between.

mod bases_and_replicas;
mod checks;
mod clone_strategy;
mod dependents;
mod lookup;
mod presets;

pub use bases_and_replicas::{CopyKey, TemplateCopies, copy_name, template_guest_spec};
pub use checks::{allows_node, check_node_names, check_pool, check_spec, mac_without_nic};
pub use clone_strategy::{CloneStrategy, CloneVia, StrategyChooser, can_migrate, default_storage};
pub use dependents::users_of;
pub use lookup::{ResolvedImage, ResolvedSource, Template, find_templates, resolve_source};
pub use presets::Presets;
