//! Finds the image or template that a spec names.

use drover_proto::{Size, pb};

use super::view::{Cluster, Node, describe_guest};
use super::words::{list, typo_or};
use super::{ImageFacts, Input};
use crate::fleet::{Image, Place, Source, TemplateRef, VmSpec};

pub enum Origin<'a> {
    Image(KnownImage<'a>),
    /// All that have the name and can be reached.
    Templates(Vec<Template<'a>>),
}

#[derive(Clone, Copy)]
pub struct KnownImage<'a> {
    pub name: &'a str,
    pub facts: &'a ImageFacts,
    pub size: Option<Size>,
}

#[derive(Clone, Copy)]
pub struct Template<'a> {
    pub guest: &'a pb::Guest,
    pub home: &'a Node<'a>,
    /// Others have its name, so it serves only its own node.
    pub has_namesakes: bool,
}

impl<'a> Template<'a> {
    pub fn label(&self) -> String {
        match self.guest.name.as_str() {
            "" => format!("template {}", self.guest.vmid),
            name => format!("template {name} ({})", self.guest.vmid),
        }
    }

    pub fn boot_disk(&self) -> Option<&'a pb::Disk> {
        self.guest.disks.iter().find(|disk| disk.key == self.guest.boot_disk)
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

    /// Whether the spec puts a clone's disks somewhere else than the template's are.
    pub fn is_moved_by(&self, spec: &VmSpec) -> bool {
        let storage = spec.storage.as_ref();
        storage.is_some_and(|id| self.linked_disks().any(|disk| disk.storage != id.as_str()))
    }
}

pub fn resolve<'a>(
    input: &Input<'a>,
    cluster: &'a Cluster<'a>,
    spec: &'a VmSpec,
) -> Result<Origin<'a>, pb::Problem> {
    match &spec.source.value {
        Source::Image(named) => image(input, cluster, named, &spec.source.place).map(Origin::Image),
        Source::Template(named) => {
            templates(cluster, named, &spec.source.place).map(Origin::Templates)
        }
        Source::None => Err((spec.place.place)
            .problem("an adopted VM without `image` or `template` cannot be made anew")
            .hint("give it one")),
    }
}

fn image<'a>(
    input: &Input<'a>,
    cluster: &Cluster,
    image: &'a Image,
    used_at: &Place,
) -> Result<KnownImage<'a>, pb::Problem> {
    let place = if image.origin.place.path.is_empty() { used_at } else { &image.origin.place };
    match input.images.get(&(image.origin.value.clone(), cluster.name.clone())) {
        Some(Ok(facts)) => {
            let recorded = || input.records.images.get(&facts.key)?.virtual_size;
            Ok(KnownImage { name: &image.name, facts, size: facts.virtual_size.or_else(recorded) })
        }
        Some(Err(failure)) => {
            Err(place.problem(&failure.message).because(failure.reason()).hint(&failure.hint))
        }
        None => Err(place
            .problem(format!(
                "nothing is known of image {} on cluster {}",
                image.origin.value, cluster.name
            ))
            .because(pb::Reason::ImageUnavailable)
            .hint("plan again")),
    }
}

/// Those of the user's templates that a reference fits, wherever they are.
pub fn named<'a>(cluster: &Cluster<'a>, named: &TemplateRef) -> Vec<&'a pb::Guest> {
    let fits = |guest: &&pb::Guest| match named {
        TemplateRef::Name(name) => guest.name == *name,
        TemplateRef::Vmid(vmid) => guest.vmid == vmid.get(),
    };
    cluster.templates.iter().copied().filter(fits).collect()
}

pub fn templates<'a>(
    cluster: &'a Cluster<'a>,
    named: &TemplateRef,
    place: &Place,
) -> Result<Vec<Template<'a>>, pb::Problem> {
    let usable = self::named(cluster, named);
    let Some(first) = usable.first() else {
        let other = match named {
            TemplateRef::Name(name) => cluster.guests.values().find(|guest| guest.name == *name),
            TemplateRef::Vmid(vmid) => cluster.guests.get(&vmid.get()),
        };
        return Err(match other {
            Some(other) => not_a_template(other, place),
            None => not_found(cluster, named, place),
        });
    };
    let reachable = usable.iter().filter_map(|guest| {
        let home = cluster.node(&guest.node).filter(|home| !cluster.is_cut_off(home))?;
        Some(Template { guest, home, has_namesakes: usable.len() > 1 })
    });
    match reachable.collect::<Vec<_>>() {
        found if found.is_empty() && cluster.node(&first.node).is_some() => {
            Err(super::checks::no_quorum(&first.node))
        }
        found if found.is_empty() => Err(no_agent(&describe_guest(first), &first.node, place)),
        found => Ok(found),
    }
}

fn not_a_template(guest: &pb::Guest, place: &Place) -> pb::Problem {
    let (what, hint) = if guest.container {
        (
            "is not a VM template",
            "drover makes VMs only; name a VM template or an `image`".to_owned(),
        )
    } else if guest.template {
        (
            "is drover's own copy and may be pruned",
            "name the image or template it was made from".to_owned(),
        )
    } else {
        (
            "is not a template",
            format!(
                "`qm template {}` on {} would turn it into one, for good",
                guest.vmid, guest.node
            ),
        )
    };
    place.problem(format!("{} {what}", describe_guest(guest))).hint(hint)
}

fn no_agent(what: &str, node: &str, place: &Place) -> pb::Problem {
    place.problem(format!("{what} cannot be cloned: {node} has no connected agent")).hint(format!(
        "start or join drover-agent on {node}, or move the template to a node that has one"
    ))
}

fn not_found(cluster: &Cluster, named: &TemplateRef, place: &Place) -> pb::Problem {
    let written = match named {
        TemplateRef::Name(name) => name.clone(),
        TemplateRef::Vmid(vmid) => match cluster.node_of(vmid.get()) {
            Some(node) if cluster.node(node).is_none() => {
                return no_agent(&format!("guest {vmid}"), node, place);
            }
            _ => vmid.to_string(),
        },
    };
    let known = || cluster.templates.iter();
    let labels = list(known().map(|guest| format!("{} ({})", guest.name, guest.vmid)));
    let names = known().map(|guest| guest.name.as_str());
    place
        .problem(format!(
            "no template `{}` on cluster {}; it has {labels}",
            written.escape_debug(),
            cluster.name
        ))
        .hint(typo_or(&written, names, "name a template by its name or VMID, or use an `image`"))
}
