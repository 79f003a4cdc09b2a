//! Where a VM's system disks come from, as far as its record tells, for new ones without a fleet file.

use std::collections::HashSet;
use std::sync::Arc;

use drover_proto::pb;
use drover_proto::pb::recipe::Origin;
use drover_proto::vm_settings::Key;

use super::checks::check_handover;
use super::scratch::{scratch_needs, scratch_vm};
use crate::fleet::{CloneMode, Image, ImageOrigin, Source, Span, Spanned, TemplateRef, VmSpec};
use crate::plan::allocate::{IdAllocator, VmidAllocator};
use crate::plan::cluster::{Cluster, Node};
use crate::plan::context::Resources;
use crate::plan::diff::{AppliedConfig, IMAGE_CONTENT, applied_config, value_of};
use crate::plan::model::{ImageFacts, Plan, Policy, target_of};
use crate::plan::placement::{Capacity, fit_on_node, no_room};
use crate::plan::sources::{
    CloneStrategy, ResolvedImage, ResolvedSource, Template, TemplateCopies, find_templates,
};
use crate::store::{GuestRecord, ImageRecord, Records, Role, VmVersion};

pub struct RecordedSource {
    spec: VmSpec,
    facts: Option<ImageFacts>,
    /// Unset once the image has been pruned.
    image: Option<ImageRecord>,
}

pub fn resources_for_replace<'a>(
    cluster: &'a Cluster<'a>,
    policy: &Policy,
    nonce: [u8; 16],
) -> Resources<'a> {
    let ids =
        IdAllocator::new(VmidAllocator::new(cluster, &HashSet::new()), policy.base_vmids, nonce);
    Resources {
        capacity: Capacity::new(cluster, policy, &HashSet::new()),
        copies: TemplateCopies::new(cluster),
        ids,
    }
}

impl RecordedSource {
    pub fn of(record: &GuestRecord, records: &Records) -> Result<Self, pb::Failure> {
        let config = record.vm().map(|vm| vm.asked.clone()).unwrap_or_default();
        Self::of_config(&config, &target_of(record), records)
    }

    pub fn of_config(
        config: &AppliedConfig,
        target: &str,
        records: &Records,
    ) -> Result<Self, pb::Failure> {
        let facts = config.get(IMAGE_CONTENT).and_then(|key| key.parse().ok());
        let facts = facts.map(|key| ImageFacts { key, virtual_size: None, on_node: None });
        let image = facts.as_ref().and_then(|facts| records.images.get(&facts.key)).cloned();
        Ok(Self { spec: spec_of(config, target)?, facts, image })
    }

    /// How the VM would get new disks on `node`.
    pub fn fit<'a>(
        &'a self,
        cluster: &'a Cluster<'a>,
        node: &'a Node<'a>,
        record: &GuestRecord,
        guest: &pb::Guest,
    ) -> Result<CloneStrategy<'a>, pb::Failure> {
        let source = match (&self.spec.source.value, &self.facts) {
            (Source::Template(named), _) => find_templates(cluster, named, &Span::default())
                .or_else(|problem| {
                    replica_on(cluster, node, named).ok_or_else(|| to_failure(problem))
                })?,
            (Source::Image(image), Some(facts)) => ResolvedSource::Image(ResolvedImage {
                name: self.image.as_ref().map_or(&image.name, |known| &known.name),
                facts,
                size: self.image.as_ref().and_then(|known| known.virtual_size),
            }),
            _ => return Err(image_gone(record)),
        };
        let fit = fit_on_node(cluster, node, &self.spec, Some(&source), Some(guest));
        let fit = fit.map_err(|all| {
            to_failure(all.first().map(|it| it.problem(&[node.name()])).unwrap_or_default())
        })?;
        check_handover(record, &fit.strategy).map(|()| fit.strategy)
    }

    /// The scratch VM for `version` on `node`. Its base or replica is added to `plan` if that node has none.
    pub fn scratch_vm<'a>(
        &'a self,
        node: &'a Node<'a>,
        (record, guest): (&GuestRecord, &pb::Guest),
        version: &mut VmVersion,
        resources: &mut Resources<'a>,
        plan: &mut Plan,
    ) -> Result<(GuestRecord, CloneStrategy<'a>), pb::Failure> {
        let cluster = resources.capacity.cluster;
        let strategy = self.fit(cluster, node, record, guest)?;
        let reserved = resources.capacity.reserve(scratch_needs(&strategy, resources));
        reserved.map_err(|need| no_room(&resources.capacity, need, &record.name, node.name()))?;

        // The range that the fleet's file named is known only from the copies made in it.
        let used = record.source_uid().and_then(|uid| cluster.copies.get(uid)?.vmids);
        let usual = resources.ids.base_vmids;
        resources.ids.base_vmids = used.unwrap_or(usual);
        let scratch = scratch_vm(record, version, &strategy, resources, plan);
        resources.ids.base_vmids = usual;
        let mut scratch = scratch.map_err(to_failure)?;
        if self.facts.is_some() && self.image.is_none() && !plan.guests.is_empty() {
            return Err(image_gone(record));
        }
        // Cloned from a replica as if that were the template, it is still on record as the template's.
        if let Some(mark) = strategy
            .template_guest()
            .and_then(|it| it.mark.as_ref())
            .filter(|it| it.fleet.is_empty())
        {
            for origin in [&mut scratch.recipe.origin, &mut version.recipe.origin] {
                if let Some(Origin::FromTemplate(origin)) = origin {
                    (origin.vmid, origin.uid) = (0, mark.uid.clone());
                }
            }
            applied_config::set_template(&mut version.role.asked, cluster.template_of(record));
        }
        Ok((scratch, strategy))
    }
}

/// A replica on `node` of the template as it is now, for when the template's own node cannot be reached.
fn replica_on<'a>(
    cluster: &'a Cluster<'a>,
    node: &'a Node<'a>,
    named: &TemplateRef,
) -> Option<ResolvedSource<'a>> {
    let [original] = cluster.templates_named(named)[..] else { return None };
    let is_of_it = |record: &&&GuestRecord| matches!(&record.role, Role::Replica { template, digest, .. } if (template.get(), digest) == (original.vmid, &original.digest));
    let replicas = cluster
        .records
        .iter()
        .filter(is_of_it)
        .filter(|it| it.has_succeeded() && it.node() == node.name());
    let guest = replicas.filter_map(|record| cluster.marked_guest(record)).next()?;
    Some(ResolvedSource::Templates(vec![Template { guest, home: node, is_ambiguous: false }]))
}

/// Rebuilds as much of a VM's spec as decides where its disks come from.
fn spec_of(config: &AppliedConfig, target: &str) -> Result<VmSpec, pb::Failure> {
    let source = match (value_of(config, Key::Image), value_of(config, Key::Template)) {
        (Some(name), _) => {
            let origin = Spanned::nowhere(ImageOrigin::File(name.into()));
            Source::Image(Arc::new(Image { name: name.into(), origin, checksum: None }))
        }
        (_, Some(name)) => Source::Template(TemplateRef::from_text(name)),
        (None, None) => {
            let message = format!("{target} was adopted, and has no source to be rebuilt from");
            let hint = "give its group an `image` or `template` and apply the file";
            return Err(pb::Failure::new(pb::Reason::NotSupported, message, hint));
        }
    };
    let mut spec = VmSpec::of_source(source);
    // No check of whether it starts can go by the keys that are left out here.
    spec.broken.push(Key::Options.name());
    spec.storage =
        value_of(config, Key::Storage).and_then(|id| id.parse().ok()).map(Spanned::nowhere);
    spec.clone.value =
        value_of(config, Key::Clone).and_then(|it| it.parse().ok()).unwrap_or(CloneMode::Auto);
    // The VM keeps its own NICs and CPUs, so the source's need not suit the node.
    (spec.networks, spec.cores) = (Some(Vec::new()), Some(Spanned::nowhere(1)));
    Ok(spec)
}

pub fn to_failure(problem: pb::Problem) -> pb::Failure {
    pb::Failure::new(problem.reason(), problem.message, problem.hint)
}

fn image_gone(record: &GuestRecord) -> pb::Failure {
    let target = target_of(record);
    let message = format!("the image that {target} was built from is no longer kept");
    let hint = format!("run `drover destroy {target}` and apply the file again");
    pb::Failure::new(pb::Reason::ImageUnavailable, message, hint)
}
