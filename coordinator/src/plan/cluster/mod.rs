//! The clusters as they are now, assembled from the nodes' inventories and the records.

mod guests;
mod joined;
mod obstacle;
mod unread;
mod unrecorded;
mod view;

pub use guests::*;
pub use joined::Joined;
pub use obstacle::{Obstacle, OrObstacle, allow_content_command, usable_storage};
pub use unread::UnreadGuests;
pub use unrecorded::{UnrecordedGuest, is_ca_live, unrecorded_guests, unrecorded_vms};
pub use view::{Cluster, Clusters, Node, SizedDisk, cluster_guests, most_free};
