//! What an apply stores of the groups with `count: {min, max}`, so that `scale` needs no file.

use std::collections::BTreeMap;

use drover_proto::Allow;
use drover_proto::pb::action::Kind;
use prost::Message;
use sha2::{Digest, Sha256};

use super::facts::Facts;
use super::targets::Targets;
use crate::fleet::{Bounds, Fleet, Group, ImageOrigin, Secret};
use crate::period::Period;
use crate::plan::Joined;
use crate::server::prelude::*;
use crate::store::ScaledGroup;

pub type ScaledGroups = BTreeMap<GroupName, ScaledGroup>;

/// The source without what holds for one command only, and the digest under which it is stored.
fn definition(facts: &Facts) -> (String, Vec<u8>) {
    let (counts, targets, delete_snapshots) = Default::default();
    let bytes = pb::FleetSource { counts, targets, delete_snapshots, ..facts.source.clone() }
        .encode_to_vec();
    let hash = Secret::new(format!("definition {}", hex::encode(Sha256::digest(&bytes))));
    (facts.coordinator.secret_key.digest(&hash), bytes)
}

/// Must come before the commit of the fleet's record.
pub fn save_definition(facts: &Facts, groups: &ScaledGroups) -> Result<()> {
    if groups.is_empty() {
        return Ok(());
    }
    let (digest, bytes) = definition(facts);
    facts.coordinator.secrets.put(&digest, &bytes).map_err(internal)
}

pub fn load_definition(coordinator: &Coordinator, group: &ScaledGroup) -> Result<pb::FleetSource> {
    let bytes = coordinator.secrets.get(&group.definition).map_err(internal)?;
    pb::FleetSource::decode(&bytes[..]).map_err(internal)
}

/// `fleet` has its members chosen. A group that the targets leave out stays as it is `held`.
pub fn after_apply(
    facts: &Facts,
    fleet: &Fleet,
    targets: &Targets,
    held: &ScaledGroups,
) -> ScaledGroups {
    let mut groups = held.clone();
    groups.retain(|name, _| !targets.covers_group(name));
    let digest = std::cell::LazyCell::new(|| definition(facts).0);
    for group in fleet.groups.iter().filter(|group| targets.covers_group(&group.name)) {
        let Some(Bounds { min, max }) = group.bounds else { continue };
        let images =
            fleet.images().filter(|(of, _)| of.name == group.name).filter_map(|(_, image)| {
                match &image.origin.value {
                    ImageOrigin::File(path) => facts.source.images.get(path)?.sha256.parse().ok(),
                    origin => facts.images.baked.get(origin).cloned(),
                }
            });
        let expires = group.specs().filter_map(|spec| spec.expires.as_deref().copied()).collect();
        let scaled = ScaledGroup {
            min,
            max,
            size: *group.count,
            definition: digest.clone(),
            images: images.collect(),
            expires,
        };
        groups.insert(group.name.value.clone(), scaled);
    }
    groups
}

/// For each group that keeps its older definition, although the targets name VMs of it.
pub fn left(
    facts: &Facts,
    fleet: &Fleet,
    targets: &Targets,
    stored: &ScaledGroups,
) -> Vec<pb::Action> {
    let is_left = |group: &&Group| {
        !targets.covers_group(&group.name)
            && group.vms.iter().any(|vm| targets.covers(&group.name, &vm.name))
            && stored.get(&group.name.value).is_some_and(|it| it.definition != definition(facts).0)
    };
    let why = "`scale` still makes its VMs as the group was last applied";
    fleet.groups.iter().filter(is_left).map(|it| of_group_itself(&it.name, why.into())).collect()
}

/// An action for each group whose bounds, size or `expires` change without any action on its VMs to show it.
pub fn actions(
    fleet: &Fleet,
    records: &Records,
    (old, new): (&ScaledGroups, &ScaledGroups),
    planned: &[pb::Action],
) -> Vec<pb::Action> {
    let action = |group: &Group| {
        let (old, new) = (old.get(&group.name.value), new.get(&group.name.value)?);
        let of_group = || planned.iter().filter(|it| it.group == group.name.as_str());
        let sizes = |it: &ScaledGroup| (it.min, it.max, it.size);
        let resized = old.map(sizes) != Some(sizes(new)) && of_group().next().is_none();
        let is_agreed = |seconds: &&u32| {
            old.is_some_and(|it| it.expires.contains(seconds))
                || of_group().any(|it| it.expiry.as_ref().is_some_and(|it| it.seconds == **seconds))
        };
        let expires = new.expires.iter().find(|seconds| !is_agreed(seconds));
        let mut why =
            format!("has {} VMs, and `scale` may give it {} to {}", new.size, new.min, new.max);
        why.extend(
            expires.map(|it| {
                format!("; those that it adds expire {} after they are built", Period(*it))
            }),
        );
        (resized || expires.is_some()).then(|| pb::Action {
            cluster: Joined::of(records)
                .cluster_of(group)
                .map(|it| it.to_string())
                .unwrap_or_default(),
            needs: Allow::names(expires.map(|_| Allow::Delete)),
            expiry: expires
                .map(|seconds| pb::PlannedExpiry { seconds: *seconds, volumes: Vec::new() }),
            ..of_group_itself(&group.name, why)
        })
    };
    fleet.groups.iter().filter_map(action).collect()
}

/// An action that is about no one VM.
pub fn of_group_itself(group: &str, why: String) -> pb::Action {
    pb::Action {
        kind: Kind::Amend.into(),
        name: group.to_owned(),
        group: group.to_owned(),
        why,
        ..Default::default()
    }
}
