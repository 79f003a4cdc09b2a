//! The keys that say how a group is run once it exists: `count`, `rollout`, `hooks` and `expires`.

use std::collections::{BTreeMap, BTreeSet};

use crate::fleet::read::values::{self, Checked, invalid};
use crate::fleet::read::{Field, Layered, Reader};
use crate::fleet::text::quoted;
use crate::fleet::{Bounds, HookEvent, Rollout, Spanned, known_keys};
use crate::period::Period;

const MAX_HOOKS_PER_EVENT: usize = 8;

#[derive(Clone, Copy)]
pub enum Count {
    Fixed(u32),
    Within(Bounds),
}

pub fn count(r: &mut Reader, field: &Field) -> Option<Spanned<Count>> {
    if field.node.entries().is_empty() {
        let whole = Field { shape: known_keys::VM_COUNT, ..field.clone() };
        return r.number(&whole).map(|it| it.with(Count::Fixed(it.value)));
    }
    let f = r.map(field, known_keys::COUNT)?;
    let [min, max] = [("min", "2"), ("max", "40")]
        .map(|(key, example)| r.required(field, &f, key, example).and_then(|it| r.number(it)));
    let (min, max) = (min?.value, max?.value);
    if min > max {
        return r.refuse(
            field,
            format!("{} has a `min` of {min}, above its `max` of {max}", field.path),
            "swap them",
        );
    }
    Some(r.spanned(field, Count::Within(Bounds { min, max })))
}

/// What one layer says of `rollout`.
#[derive(Clone)]
pub enum RolloutLayer {
    All,
    InTurn { canary: Layered<u32>, max_unavailable: Layered<u32>, pause: Layered<u32> },
}

impl RolloutLayer {
    pub fn read(r: &mut Reader, field: &Field) -> Option<Self> {
        if let Some(text) = field.node.text() {
            if text.eq_ignore_ascii_case("all") {
                return Some(Self::All);
            }
            let message = format!("{} is {}, which is not a rollout", field.path, quoted(text));
            return r.refuse(field, message, "write `all` or `{canary: 1, max_unavailable: 1}`");
        }
        let f = r.map(field, known_keys::ROLLOUT)?;
        Some(Self::InTurn {
            canary: f.read("canary", |it| Some(r.number(it)?.value)),
            max_unavailable: f.read("max_unavailable", |it| Some(r.number(it)?.value)),
            pause: f.read("pause", |it| r.unspanned(it, pause)),
        })
    }

    pub fn over(&self, lower: &Self) -> Self {
        let (
            Self::InTurn { canary, max_unavailable, pause },
            Self::InTurn { canary: first, max_unavailable: most, pause: wait },
        ) = (self, lower)
        else {
            return self.clone();
        };
        Self::InTurn {
            canary: canary.over(first),
            max_unavailable: max_unavailable.over(most),
            pause: pause.over(wait),
        }
    }

    pub fn finish(&self) -> Rollout {
        let Self::InTurn { canary, max_unavailable, pause } = self else { return Rollout::ALL };
        let default = Rollout::default();
        Rollout {
            canary: canary.cloned().unwrap_or(default.canary),
            max_unavailable: max_unavailable.cloned().unwrap_or(default.max_unavailable),
            pause_seconds: pause.cloned().unwrap_or(default.pause_seconds),
        }
    }
}

fn pause(text: &str) -> Checked<u32> {
    match text {
        "0" | "0s" => Ok(0),
        _ => values::duration(text).map(|it| it.as_secs().try_into().unwrap_or(u32::MAX)),
    }
}

/// The events that one layer mentions.
pub type HooksLayer = BTreeMap<HookEvent, Layered<Vec<Spanned<String>>>>;

pub fn hooks(r: &mut Reader, field: &Field) -> Option<HooksLayer> {
    let f = r.map(field, known_keys::HOOKS)?;
    let name = |text: &str| match values::made_of(text, "_-.") && text.len() <= 64 {
        true => Ok(text.to_owned()),
        false => Err(invalid(
            "is not the name of a hook",
            "name one of the `[hooks]` in the coordinator's settings; a fleet file holds no command",
        )),
    };
    let events = known_keys::names(known_keys::HOOKS).filter_map(|key| {
        let names = f.read(key, |it| r.list(it, MAX_HOOKS_PER_EVENT, |r, it| r.value(it, name)));
        Some((key.parse().ok()?, names)).filter(|(_, names)| !names.is_unset())
    });
    Some(events.collect())
}

/// A hook that an event names twice runs once.
pub fn finish_hooks(layer: &HooksLayer) -> BTreeMap<HookEvent, Vec<Spanned<String>>> {
    let events = layer.iter().filter_map(|(event, names)| {
        let (mut names, mut seen) = (names.cloned()?, BTreeSet::new());
        names.retain(|name| seen.insert(name.value.clone()));
        (!names.is_empty()).then_some((*event, names))
    });
    events.collect()
}

pub fn expires(text: &str) -> Checked<u32> {
    text.parse()
        .map(|Period(seconds)| seconds)
        .map_err(|rule| invalid("is not a length of time", rule))
}
