//! An image's `bake`, and the VM that carries it out.

use std::sync::Arc;
use std::time::Duration;

use drover_proto::vm_settings::Key;
use drover_proto::{ClusterName, pb};

use super::layers::{GroupLayer, SpecLayer, memory};
use super::networks::{self, Networks};
use super::vm_spec;
use crate::fleet::bake::{Bake, Recipe};
use crate::fleet::read::values::{self, boolean};
use crate::fleet::read::{Field, Reader, references};
use crate::fleet::text::{quoted, suggest};
use crate::fleet::{CloudInit, Group, Image, ImageOrigin, Secret, Source, Span, Spanned, VmSpec};
use crate::fleet::{known_keys, limits};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30 * 60);

/// A `bake` as written.
pub struct BakeLayer {
    place: Spanned<()>,
    pub recipe: Recipe,
    /// Only the keys that a `bake` has.
    spec: SpecLayer,
    cores: Option<Spanned<u32>>,
    timeout: Duration,
}

/// A baked image whose `from` has been found.
pub struct BakeDraft {
    pub image: Arc<Image>,
    pub from: Spanned<Source>,
    pub layer: BakeLayer,
}

impl BakeLayer {
    pub fn read(r: &mut Reader, field: &Field, networks: Option<&Networks>) -> Option<Self> {
        let (place, f) = (r.key_span(field), r.map(field, known_keys::BAKE)?);
        let packages =
            f.read("packages", |it| r.list(it, 2000, |r, it| r.unspanned(it, values::package)));
        let commands =
            f.read("run", |it| r.list(it, 200, |r, it| references::secret(r, it).map(Secret::new)));
        let upgrade = f.read("upgrade", |it| r.unspanned(it, boolean));
        let spec = SpecLayer {
            disk: f.read(Key::Disk, |it| r.value(it, values::disk)),
            memory: f.read(Key::Memory, |it| memory(r, it)),
            storage: f.read(Key::Storage, |it| r.value(it, values::name)),
            networks: f
                .read("network", |it| r.text(it).and_then(|_| networks::used(r, it, networks))),
            ..Default::default()
        };
        let cores = f.read("cores", |it| r.number(it)).into_option();
        let timeout = f.read("timeout", |it| r.unspanned(it, values::duration));
        if packages.is_invalid() || commands.is_invalid() || upgrade.is_invalid() {
            return None;
        }
        let recipe = Recipe {
            packages: packages.into_option().into_iter().flatten().collect(),
            upgrade: upgrade.into_option().unwrap_or(false),
            commands: commands.into_option().unwrap_or_default(),
            disk: spec.disk.get().map(|disk| disk.value),
        };
        if recipe.packages.is_empty() && recipe.commands.is_empty() && !recipe.upgrade {
            let hint = "give it `packages`, `run` or `upgrade: true`";
            return r.refuse(field, format!("{} does nothing", field.path), hint);
        }
        if recipe.user_data().expose().len() > limits::REFERENCED_FILE_BYTES {
            let hint = "Proxmox takes 1 MiB of user data, which holds about 700 KiB of commands; download the rest";
            return r.refuse(field, format!("{}.run is too long", field.path), hint);
        }
        let timeout = timeout.into_option().unwrap_or(DEFAULT_TIMEOUT);
        Some(Self { place: Spanned { value: (), place }, recipe, spec, cores, timeout })
    }
}

impl BakeDraft {
    /// `user` is the spec that the baking VM takes after, where `bake` is silent.
    fn finish(self, user: &VmSpec, cluster: Option<Spanned<ClusterName>>) -> Option<Bake> {
        let BakeLayer { place, recipe, spec: own, cores, timeout } = self.layer;
        let init = CloudInit {
            user_data: Some(place.with(recipe.user_data())),
            raw: true,
            storage: user.cloud_init.as_ref().and_then(|init| init.storage.clone()),
            ..Default::default()
        };
        let inherited = user.networks.as_ref().map(|all| all.iter().take(1).cloned().collect());
        let checked =
            [(Key::Networks, own.networks.is_invalid()), (Key::Storage, own.storage.is_invalid())];
        let spec = VmSpec {
            source: self.from,
            cores,
            memory: own.memory.into_option(),
            disk: own.disk.into_option(),
            storage: own.storage.into_option().or(user.storage.clone()),
            networks: own.networks.into_option().or(inherited),
            nodes: user.nodes.clone(),
            cpu: user.cpu.clone(),
            bios: user.bios.clone(),
            machine: user.machine.clone(),
            cloud_init: Some(place.with(init)),
            // The guest reports on it.
            options: [("serial1".to_owned(), place.with("socket".to_owned()))].into(),
            ready_timeout: timeout,
            broken: checked
                .iter()
                .filter(|(_, invalid)| *invalid)
                .map(|(key, _)| key.name())
                .collect(),
            place,
            ..VmSpec::of_source(Source::None)
        };
        Bake::new(self.image, recipe, spec, cluster)
    }

    fn is_named(&self, name: &str) -> bool {
        matches!(&self.image.origin.value, ImageOrigin::Baked(baked) if baked.name == name)
    }
}

/// What the rest of the file gives to a bake.
pub struct Users<'a> {
    pub groups: &'a [Group],
    pub defaults: &'a GroupLayer,
    pub cluster: Option<&'a Spanned<ClusterName>>,
    pub request: Option<&'a pb::BakeRequest>,
}

/// The bakes that a group or the request needs. Both lists have each image after the one it is baked from.
pub fn in_use(drafts: Vec<BakeDraft>, users: &Users) -> Vec<Bake> {
    let mut bakes: Vec<Bake> = Vec::new();
    for draft in drafts.into_iter().rev() {
        let groups = users.groups.iter().chain(bakes.iter().map(|bake| &bake.group));
        let mut specs = groups.flat_map(|group| group.specs().map(move |spec| (group, spec)));
        let uses_it = |spec: &VmSpec| matches!(&*spec.source, Source::Image(it) if it.origin == draft.image.origin);
        let bake = match specs.find(|(_, spec)| uses_it(spec)) {
            Some((group, spec)) => draft.finish(spec, group.cluster.clone()),
            None if users.request.is_some_and(|it| draft.is_named(&it.image)) => {
                let (defaults, here) = (users.defaults, draft.layer.place.clone());
                let spec = vm_spec::with_defaults(&defaults.spec, draft.from.clone(), None, here);
                draft.finish(&spec, defaults.cluster.cloned().or(users.cluster.cloned()))
            }
            None => None,
        };
        drop(specs);
        bakes.extend(bake);
    }
    bakes.reverse();
    bakes
}

pub fn check_request(r: &mut Reader, request: &pb::BakeRequest, drafts: &[BakeDraft]) {
    if drafts.iter().any(|draft| draft.is_named(&request.image)) {
        return;
    }
    let hint = match drafts {
        [] => "give an entry of `images` a `from` and a `bake`".to_owned(),
        _ => suggest(
            &request.image,
            "images with `bake`",
            drafts.iter().map(|it| it.image.name.as_str()),
        ),
    };
    let message = format!("the file bakes no image {}", quoted(&request.image));
    r.error(&Span::default(), message, hint);
}
