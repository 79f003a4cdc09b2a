//! The bakes that a plan needs, and what `image bake` adds to it.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};

use drover_proto::pb::action::Kind;
use drover_proto::pb::bake_request::Choice;

use super::facts::{Facts, needed_images};
use crate::fleet::Fleet;
use crate::plan::{Joined, Plan, bakes};
use crate::server::prelude::*;

type Planned = Result<Plan, Vec<pb::Problem>>;

/// Only a plan tells which images it imports, so it is made again with a VM for each that has to be baked
/// first. `also` are images to have whether or not a base needs them.
pub fn plan_with_bakes(
    facts: &Facts,
    fleet: &Fleet,
    records: &Records,
    also: &BTreeSet<&ImageKey>,
    mut plan: impl FnMut(&Fleet) -> Planned,
) -> Planned {
    let (mut with_bakers, mut added) = (Cow::Borrowed(fleet), BTreeMap::new());
    loop {
        let mut planned = plan(&with_bakers);
        let needed = planned.as_ref().map(needed_images);
        let is_needed = |key: &ImageKey| match &needed {
            Ok(needed) => {
                needed.contains(key) || also.contains(key) || requested(facts) == Some(key)
            }
            // The errors of a first bake should come with the others.
            Err(_) => !records.images.contains_key(key),
        };
        let is_missing = |key: &ImageKey| {
            facts.coordinator.images.get(key).is_none() && records.baker_of(key).is_none()
        };
        let before = added.len();
        for bake in &fleet.bakes {
            let key = facts
                .images
                .key_of(bake)
                .filter(|key| is_needed(key) && is_missing(key) && !added.contains_key(key));
            if let Some((key, group)) =
                key.and_then(|key| Some((key, bakes::baking_group(bake, key)?)))
            {
                with_bakers.to_mut().groups.push(group.clone());
                added.insert(key, (group, bake));
            }
        }
        if added.len() == before {
            if let Ok(plan) = &mut planned {
                added.values().for_each(|(group, bake)| bakes::announce(plan, group, bake));
                plan.actions.extend(going_back(facts, records));
            }
            return planned;
        }
    }
}

/// The image that `image bake` results in.
pub fn requested<'a>(facts: &'a Facts) -> Option<&'a ImageKey> {
    facts.images.key_of(facts.source.bake.as_ref().and(facts.fleet.bakes.last())?)
}

/// Why `image bake` cannot tell which image it is about. No group is there to report that.
pub fn request_error(facts: &Facts, records: &Records) -> Option<pb::Problem> {
    let bake = facts.source.bake.as_ref().and(facts.fleet.bakes.last())?;
    let origin = &bake.image.origin;
    let cluster = match Joined::of(records).cluster_of(&bake.group) {
        Ok(cluster) => cluster,
        Err(problem) => return Some(problem),
    };
    let failure = facts.images.lookups.get(&(origin.value.clone(), cluster))?.as_ref().err()?;
    Some(origin.place.problem(&failure.message).because(failure.reason()).hint(&failure.hint))
}

/// The action of `--previous`. What it changes is in the images' records.
fn going_back(facts: &Facts, records: &Records) -> Option<pb::Action> {
    let bake = facts.fleet.bakes.last();
    let bake = bake
        .filter(|_| facts.source.bake.as_ref().is_some_and(|it| it.choice() == Choice::Previous))?;
    let earlier = facts.images.records.get(requested(facts)?)?.bake()?;
    Some(pb::Action {
        kind: Kind::Amend.into(),
        name: bake.image.name.clone(),
        cluster: Joined::of(records).cluster_of(&bake.group).ok()?.to_string(),
        why: format!("stands for bake {} of its recipe again", u64::from(earlier.serial) + 1),
        ..Default::default()
    })
}
