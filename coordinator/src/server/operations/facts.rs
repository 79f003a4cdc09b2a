//! What the planner needs to know of nodes and images. It is gathered before the lock is taken.

use crate::fleet::Fleet;
use crate::plan::{Input, Plan, options_to_try};
use crate::server::agents;
use crate::server::images::lookup::{self, FleetImages};
use crate::server::prelude::*;

pub struct Facts<'a> {
    pub coordinator: &'a Coordinator,
    pub source: &'a pb::FleetSource,
    pub fleet: Fleet,
    pub inventories: Inventories,
    pub images: FleetImages,
}

impl<'a> Facts<'a> {
    /// `fleet` is what `source` parses to.
    pub async fn gather(
        coordinator: &'a Coordinator,
        source: &'a pb::FleetSource,
        fleet: Fleet,
    ) -> Self {
        let inventories = agents::inventories_trying(coordinator, &options_to_try(&fleet)).await;
        let images = lookup::images(coordinator, &fleet, source, &inventories).await;
        Self { coordinator, source, fleet, inventories, images }
    }

    pub fn input(&'a self, records: &'a Records, nonce: [u8; 16]) -> Input<'a> {
        Input {
            fleet: &self.fleet,
            records,
            inventories: &self.inventories,
            images: &self.images.lookups,
            policy: &self.coordinator.settings.placement,
            secrets: &self.coordinator.secret_key,
            nonce,
        }
    }

    /// Must come before the commit of the records that name them.
    pub fn save_secrets(&self, plan: &Plan) -> Result<()> {
        for (digest, secret) in &plan.secrets {
            self.coordinator.secrets.put(digest, secret.expose().as_bytes()).map_err(internal)?;
        }
        Ok(())
    }
}
