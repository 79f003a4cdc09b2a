//! Which stored image a `bake` stands for.

use drover_proto::pb::bake_request::Choice;
use sha2::{Digest, Sha256};

use crate::fleet::Secret;
use crate::fleet::bake::Bake;
use crate::images::ImageStore;
use crate::plan::SecretKey;
use crate::server::prelude::*;
use crate::store::{BakeRecord, BakeState};

pub struct BakeLookup<'a> {
    pub fleet: &'a FleetName,
    pub known: &'a Records,
    pub store: &'a ImageStore,
    pub secrets: &'a SecretKey,
}

pub struct Chosen {
    pub image: ImageRecord,
    /// The later bakes, which `--previous` goes back from.
    pub withdrawn: Vec<ImageRecord>,
}

/// Keyed, as commands may hold secrets, and so that nobody can work out the key of another fleet's image.
fn recipe_digest(secrets: &SecretKey, fleet: &str, from: &ImageKey, bake: &Bake) -> String {
    let recipe = bake.recipe.canonical_text();
    secrets.digest(&Secret::new(format!("bake {fleet} {from} {}", recipe.expose())))
}

fn key_of(recipe: &str, serial: u32) -> ImageKey {
    <[u8; 32]>::from(Sha256::digest(format!("bake {recipe} {serial}"))).into()
}

impl BakeLookup<'_> {
    /// `from` is the image that it is baked from.
    pub fn choose(
        &self,
        bake: &Bake,
        from: &ImageRecord,
        choice: Choice,
    ) -> Result<Chosen, Failure> {
        let recipe = recipe_digest(self.secrets, self.fleet, &from.key, bake);
        let is_stored = |serial: &u32| self.store.get(&key_of(&recipe, *serial)).is_some();
        let bakes = || {
            self.known
                .images
                .values()
                .filter_map(ImageRecord::bake)
                .filter(|it| it.recipe == recipe)
        };
        // An image may have arrived just as its VM was deleted.
        let state_of = |it: &BakeRecord| match it.state {
            BakeState::Planned if is_stored(&it.serial) => BakeState::Done,
            state => state,
        };
        let done = || bakes().filter(|it| state_of(it) == BakeState::Done).map(|it| it.serial);
        let record = |serial, state| {
            let key = key_of(&recipe, serial);
            let held = self.known.images.get(&key);
            let (fleet, recipe, summary) = (self.fleet.clone(), recipe.clone(), bake.summary());
            ImageRecord {
                name: bake.image.name.clone(),
                source: ImageSource::Baked(BakeRecord { fleet, recipe, serial, state, summary }),
                virtual_size: held
                    .and_then(|it| it.virtual_size)
                    .or(bake.recipe.disk)
                    .or(from.virtual_size),
                blob: held.and_then(|it| it.blob.clone()),
                key,
            }
        };
        let only = |image| Ok(Chosen { image, withdrawn: Vec::new() });
        match (choice, done().max()) {
            (Choice::IfMissing, Some(current)) => only(record(current, BakeState::Done)),
            (Choice::IfMissing, None) => only(record(0, BakeState::Planned)),
            (Choice::Again, _) => {
                let ended = bakes().filter(|it| state_of(it) != BakeState::Planned);
                let first = ended.map(|it| it.serial.saturating_add(1)).max().unwrap_or(0);
                let serial = (first..u32::MAX).find(|serial| !is_stored(serial));
                only(record(serial.unwrap_or(first), BakeState::Planned))
            }
            (Choice::Previous, current) => {
                let earlier =
                    done().filter(|serial| Some(*serial) < current).filter(is_stored).max();
                let Some((earlier, current)) = earlier.zip(current) else {
                    let message =
                        format!("no earlier bake of this recipe of {} is stored", bake.image.name);
                    let hint = "to go back to an earlier recipe, apply the file that has it";
                    return Err(Failure::new(Reason::ImageUnavailable, message, hint));
                };
                let withdrawn = (earlier + 1..=current).filter(|it| done().any(|done| done == *it));
                let withdrawn =
                    withdrawn.map(|serial| record(serial, BakeState::Withdrawn)).collect();
                Ok(Chosen { image: record(earlier, BakeState::Done), withdrawn })
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn key(fleet: &str, from: u8, bake: &str) -> String {
        let text = format!(
            "version: 1\nfleet: f\nimages:\n  a: {{from: ./a.qcow2, bake: {{{bake}}}}}\ngroups:\n  g: {{image: a}}"
        );
        let parsed = crate::fleet::parse(&pb::FleetSource { text, ..Default::default() });
        assert_eq!(parsed.errors, []);
        let (secrets, from) = (SecretKey::new(b"k"), ImageKey::from([from; 32]));
        key_of(&recipe_digest(&secrets, fleet, &from, &parsed.fleet.unwrap().bakes[0]), 0)
            .to_string()
    }

    #[test]
    fn an_image_is_known_by_its_fleet_source_and_recipe() {
        let recipe = "packages: [jq, nginx], run: [a, b]";
        let known = key("f", 1, recipe);
        // Another value here would have every baked fleet replaced.
        assert_eq!(&known[..16], "320740acf451a3c7");
        let elsewhere =
            "packages: [nginx, jq], run: [a, b], memory: 4G, cores: 1, timeout: 1m, storage: nfs";
        assert_eq!(key("f", 1, elsewhere), known);
        for other in [
            key("g", 1, recipe),
            key("f", 2, recipe),
            key("f", 1, "packages: [jq], run: [a, b]"),
            key("f", 1, "packages: [jq, nginx], run: [b, a]"),
            key("f", 1, &format!("{recipe}, upgrade: true")),
            key("f", 1, &format!("{recipe}, disk: 9G")),
        ] {
            assert_ne!(other, known);
        }
    }
}
