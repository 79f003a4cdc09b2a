//! Images that drover bakes: one VM boots once from another image, and its disk becomes the new one.

mod recipe;

use std::sync::Arc;

use drover_proto::{ClusterName, ImageKey};

pub use self::recipe::Recipe;
use super::{Group, Image, Source, Spanned, Spread, Vm, VmSpec};

/// An entry of `images` that has `from` and `bake`.
#[derive(Clone, Debug, PartialEq)]
pub struct Bake {
    pub image: Arc<Image>,
    pub from: Arc<Image>,
    pub recipe: Recipe,
    /// The group of the one VM that bakes it, under a provisional name.
    pub group: Group,
}

impl Bake {
    /// `spec` is that of the baking VM.
    pub(super) fn new(
        image: Arc<Image>,
        recipe: Recipe,
        spec: VmSpec,
        cluster: Option<Spanned<ClusterName>>,
    ) -> Option<Self> {
        let Source::Image(from) = spec.source.value.clone() else { return None };
        Some(Self { image, from, recipe, group: group_of_one("bake", spec, cluster)? })
    }

    /// The group that bakes the image with this key, in a VM of this name.
    pub fn group_for(&self, key: &ImageKey, name: &str) -> Option<Group> {
        let spec = VmSpec { bakes: Some(key.clone()), ..(*self.group.spec).clone() };
        group_of_one(name, spec, self.group.cluster.clone())
    }

    /// Such as `debian with nginx, 1 command`.
    pub fn summary(&self) -> String {
        format!("{} with {}", self.from.name, self.recipe.summary())
    }
}

fn group_of_one(name: &str, spec: VmSpec, cluster: Option<Spanned<ClusterName>>) -> Option<Group> {
    let (here, spec) = (spec.place.clone(), Arc::new(spec));
    let (vmid, node, ips, mac, more_macs) = Default::default();
    let vm_name = here.with(name.parse().ok()?);
    let vm = Vm { name: vm_name, index: 0, vmid, node, ips, mac, more_macs, spec: spec.clone() };
    let (apart_from, after, bounds, spare, flawed) = Default::default();
    let (name, count, spread) =
        (here.with(name.parse().ok()?), here.with(1), here.with(Spread::Even));
    let vms = vec![vm];
    Some(Group {
        name,
        cluster,
        count,
        spread,
        apart_from,
        after,
        spec,
        vms,
        bounds,
        spare,
        flawed,
    })
}
