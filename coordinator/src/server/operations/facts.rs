//! What the planner needs to know of nodes and images. It is gathered before the lock is taken.

use std::collections::BTreeSet;

use tokio::task::block_in_place;

use crate::fleet::{self, Fleet, Parsed};
use crate::plan::{Input, Plan, options_to_try, quota, scaling};
use crate::server::agents;
use crate::server::auth::Caller;
use crate::server::images::fetch;
use crate::server::images::lookup::{self, FleetImages};
use crate::server::prelude::*;

pub struct Facts<'a> {
    pub coordinator: &'a Coordinator,
    pub source: &'a pb::FleetSource,
    /// Before the members of its scaled groups are chosen, which takes the lock.
    pub fleet: Fleet,
    pub inventories: Inventories,
    pub images: FleetImages,
}

pub fn parse(coordinator: &Coordinator, source: &pb::FleetSource) -> Parsed {
    let reach =
        |fleet: &str, group: &str| scaling::reach(&coordinator.read().records, fleet, group);
    block_in_place(|| fleet::parse_reaching(source, &reach))
}

impl<'a> Facts<'a> {
    /// `fleet` is what `source` parses to.
    pub async fn gather(
        coordinator: &'a Coordinator,
        source: &'a pb::FleetSource,
        fleet: Fleet,
    ) -> Self {
        Self::gather_from(coordinator, source, fleet, |_| true).await
    }

    /// The same from some clusters only.
    pub async fn gather_from(
        coordinator: &'a Coordinator,
        source: &'a pb::FleetSource,
        fleet: Fleet,
        is_wanted: impl Fn(&ClusterName) -> bool,
    ) -> Self {
        let inventories =
            agents::inventories_where(coordinator, is_wanted, &options_to_try(&fleet)).await;
        let images = lookup::images(coordinator, &fleet, source, &inventories).await;
        Self { coordinator, source, fleet, inventories, images }
    }

    pub fn input(&'a self, fleet: &'a Fleet, records: &'a Records, nonce: [u8; 16]) -> Input<'a> {
        Input {
            fleet,
            records,
            inventories: &self.inventories,
            images: &self.images.lookups,
            policy: &self.coordinator.settings.placement,
            secrets: &self.coordinator.secret_key,
            nonce,
        }
    }

    /// Why the plan is more than the caller may have.
    pub fn over_quota(&self, caller: &Caller, records: &Records, plan: &Plan) -> Vec<Failure> {
        let check =
            |limits| quota::check(limits, &caller.scope, &plan.guests, records, &self.inventories);
        caller.quota.as_ref().map(check).unwrap_or_default()
    }

    /// The records of the images that are on record or `needed`, where they have changed.
    pub fn image_changes(&self, records: &Records, needed: &BTreeSet<&ImageKey>) -> Vec<Change> {
        let changes = self.images.records.values().filter_map(|image| {
            let held = records.images.get(&image.key);
            let image = match self.coordinator.images.get(&image.key) {
                _ if held.is_none() && !needed.contains(&image.key) => return None,
                Some(stored) => fetch::completed(records, image.clone(), &stored),
                None => image.clone(),
            };
            (held != Some(&image)).then_some(Change::PutImage(image))
        });
        changes.collect()
    }

    /// Must come before the commit of the records that name them.
    pub fn save_secrets(&self, plan: &Plan) -> Result<()> {
        for (digest, secret) in &plan.secrets {
            self.coordinator.secrets.put(digest, secret.expose().as_bytes()).map_err(internal)?;
        }
        Ok(())
    }
}

/// The images of the bases that the plan makes.
pub fn needed_images(plan: &Plan) -> BTreeSet<&ImageKey> {
    plan.guests.iter().filter_map(GuestRecord::base_image).collect()
}
