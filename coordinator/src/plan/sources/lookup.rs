//! Finds the image or template that a spec names.

use drover_proto::{Size, pb};

use super::checks::allows_node;
use crate::fleet::{Source, Span, TemplateRef, VmSpec};
use crate::plan::cluster::{Cluster, Node, is_named};
use crate::plan::model::{ImageFacts, Input, list, no_quorum, problem_at, typo_or};

pub enum ResolvedSource<'a> {
    Image(ResolvedImage<'a>),
    /// Every reachable template that has the name.
    Templates(Vec<Template<'a>>),
}

impl<'a> ResolvedSource<'a> {
    /// Each template that a VM of the spec may be cloned from. An image counts as one that is unset.
    pub fn templates_for(&self, spec: &VmSpec) -> Vec<Option<&'a pb::Guest>> {
        let Self::Templates(all) = self else { return vec![None] };
        let used = all.iter().filter(|it| !it.is_ambiguous || allows_node(spec, it.home.name()));
        used.map(|it| Some(it.guest)).collect()
    }
}

#[derive(Clone, Copy)]
pub struct ResolvedImage<'a> {
    pub name: &'a str,
    pub facts: &'a ImageFacts,
    pub size: Option<Size>,
}

#[derive(Clone, Copy)]
pub struct Template<'a> {
    pub guest: &'a pb::Guest,
    pub home: &'a Node<'a>,
    /// Other templates have its name, so it serves only its own node.
    pub is_ambiguous: bool,
}

impl<'a> Template<'a> {
    pub fn label(&self) -> String {
        match self.guest.name.as_str() {
            "" => format!("template {}", self.guest.vmid),
            name => format!("template {name} ({})", self.guest.vmid),
        }
    }

    /// Cloud-init drives and TPM state are copied even by a linked clone.
    pub fn linked_disks(&self) -> impl Iterator<Item = &'a pb::Disk> + use<'a> {
        let linked = |kind| matches!(kind, pb::disk::Kind::Data | pb::disk::Kind::Efi);
        self.guest.disks.iter().filter(move |disk| linked(disk.kind()))
    }

    /// A disk that rules out linked clones.
    pub fn unlinkable_disk(&self) -> Option<&'a pb::Disk> {
        let links =
            |disk: &pb::Disk| self.home.storage(&disk.storage).is_some_and(|s| s.linked_clones);
        let refused = self.guest.disks.iter().find(|disk| !disk.linkable);
        refused.or_else(|| self.linked_disks().find(|disk| !links(disk)))
    }

    /// Whether the spec puts a clone's disks on another storage than the template's.
    pub fn is_moved_by(&self, spec: &VmSpec) -> bool {
        let storage = spec.storage.as_ref();
        storage.is_some_and(|id| self.linked_disks().any(|disk| disk.storage != id.as_str()))
    }
}

pub fn resolve_source<'a>(
    input: &Input<'a>,
    cluster: &'a Cluster<'a>,
    spec: &'a VmSpec,
) -> Result<ResolvedSource<'a>, pb::Problem> {
    match &spec.source.value {
        Source::Image(image) => {
            let own = &image.origin.place;
            let place = if own.path.is_empty() { &spec.source.place } else { own };
            let Some(lookup) = input.image(image, cluster.name) else {
                let (origin, cluster) = (&*image.origin, cluster.name);
                let problem = place
                    .problem(format!("nothing is known of image {origin} on cluster {cluster}"));
                return Err(problem.because(pb::Reason::ImageUnavailable).hint("plan again"));
            };
            let facts = lookup.as_ref().map_err(|failure| problem_at(place, failure))?;
            let size =
                facts.virtual_size.or_else(|| input.records.images.get(&facts.key)?.virtual_size);
            Ok(ResolvedSource::Image(ResolvedImage { name: &image.name, facts, size }))
        }
        Source::Template(named) => find_templates(cluster, named, &spec.source.place),
        Source::None => Err((spec.place.place)
            .problem("an adopted VM without `image` or `template` cannot be rebuilt")
            .hint("give it one")),
    }
}

pub fn find_templates<'a>(
    cluster: &'a Cluster<'a>,
    named: &TemplateRef,
    place: &Span,
) -> Result<ResolvedSource<'a>, pb::Problem> {
    let usable = cluster.templates_named(named);
    let by_tags = matches!(named, TemplateRef::Tags(_));
    let Some(first) = usable.first() else {
        return Err(
            // Finding a VM by its name would confirm that name.
            match cluster.guests.values().find(|guest| {
                !by_tags
                    && is_named(guest, named)
                    && (matches!(named, TemplateRef::Vmid(_)) || !cluster.hides_name_of(guest))
            }) {
                Some(other) => not_a_template(cluster, other, place),
                None => not_found(cluster, named, place),
            },
        );
    };
    // Copies of one template on several nodes share its name.
    if by_tags && usable.iter().any(|guest| guest.name != first.name) {
        let labels = list(usable.iter().map(|guest| format!("{} ({})", guest.name, guest.vmid)));
        let problem = place.problem(format!("more than one template is {named}: {labels}"));
        return Err(problem.hint("add a tag that only one has, or take a tag off the others"));
    }
    let reachable = usable.iter().filter_map(|guest| {
        let home = cluster.usable_node(&guest.node)?;
        Some(Template { guest, home, is_ambiguous: usable.len() > 1 })
    });
    match (Vec::from_iter(reachable), cluster.node(&first.node)) {
        (found, _) if !found.is_empty() => Ok(ResolvedSource::Templates(found)),
        (_, Some(_)) => Err(no_quorum(&first.node)),
        (_, None) => Err(no_agent(&cluster.describe(first), &first.node, place)),
    }
}

fn not_a_template(cluster: &Cluster, guest: &pb::Guest, place: &Span) -> pb::Problem {
    let problem = |what: &str| place.problem(format!("{} {what}", cluster.describe(guest)));
    if guest.container {
        problem("is not a VM template")
            .hint("drover makes VMs only; name a VM template or an `image`")
    } else if guest.template {
        problem("is drover's own copy and may be pruned")
            .hint("name the image or template it was made from")
    } else {
        let (vmid, node) = (guest.vmid, &guest.node);
        problem("is not a template")
            .hint(format!("`qm template {vmid}` on {node} would turn it into one, for good"))
    }
}

fn no_agent(what: &str, node: &str, place: &Span) -> pb::Problem {
    place.problem(format!("{what} cannot be cloned: {node} has no connected agent")).hint(format!(
        "start or join drover-agent on {node}, or move the template to a node that has one"
    ))
}

fn not_found(cluster: &Cluster, named: &TemplateRef, place: &Span) -> pb::Problem {
    if let TemplateRef::Vmid(vmid) = named
        && let Some(node) = cluster.node_of(vmid.get()).filter(|node| cluster.node(node).is_none())
    {
        return no_agent(&format!("guest {vmid}"), node, place);
    }
    let written = named.to_string();
    let known = || cluster.templates.iter();
    let labels = list(known().map(|guest| format!("{} ({})", guest.name, guest.vmid)));
    if matches!(named, TemplateRef::Tags(_)) {
        let tagged = known().map(|guest| format!("{} [{}]", guest.name, guest.tags.join(";")));
        let message =
            format!("no template on cluster {} is {named}; it has {}", cluster.name, list(tagged));
        return place.problem(message).hint("one template must have all of the tags");
    }
    let names = known().map(|guest| guest.name.as_str());
    let (shown, name) = (written.escape_debug(), cluster.name);
    let message = format!("no template `{shown}` on cluster {name}; it has {labels}");
    let otherwise = "name a template by its name or VMID, or use an `image`";
    place.problem(message).hint(typo_or(&written, names, otherwise))
}
