//! The keys `ha` and `replicate`. A map turns either on, whatever it holds.

use drover_proto::tuning::HA;

use super::tuning::{self, OptionsLayer};
use crate::fleet::read::values::{self, Checked, boolean, invalid, is_digits, made_of};
use crate::fleet::read::{Field, Layered, Reader};
use crate::fleet::{Replicas, Replicate, Spanned, known_keys};

#[derive(Clone, Default)]
pub struct HaLayer {
    pub on: bool,
    pub rules: Layered<bool>,
    pub options: OptionsLayer,
    /// `true` and `false` stand alone; a map merges with the one below.
    is_map: bool,
}

impl HaLayer {
    pub fn read(r: &mut Reader, field: &Field) -> Option<Spanned<Self>> {
        if field.node.text().is_some() {
            return r.value(field, |text| Ok(Self { on: boolean(text)?, ..Self::default() }));
        }
        let f = r.map(field, &known_keys::HA)?;
        let (rules, options) =
            (f.read("rules", |it| r.unspanned(it, boolean)), tuning::read(r, &f, HA));
        Some(r.spanned(field, Self { on: true, rules, options, is_map: true }))
    }

    pub fn over(&self, lower: &Self) -> Self {
        if !self.is_map {
            return self.clone();
        }
        Self {
            rules: self.rules.over(&lower.rules),
            options: tuning::over(&self.options, &lower.options),
            ..*self
        }
    }
}

#[derive(Clone, Default)]
pub struct ReplicateLayer {
    off: bool,
    to: Layered<Spanned<Replicas>>,
    schedule: Layered<String>,
    rate: Layered<String>,
}

impl ReplicateLayer {
    pub fn read(r: &mut Reader, field: &Field) -> Option<Spanned<Self>> {
        if field.node.text().is_some() {
            let hint = "write `true`, or a map such as `{to: 2}`";
            let on = r.value(field, |text| boolean(text).map_err(|it| invalid(it.why, hint)))?;
            return Some(on.with(Self { off: !on.value, ..Self::default() }));
        }
        let f = r.map(field, known_keys::REPLICATE)?;
        let layer = Self {
            off: false,
            to: f.read("to", |it| replicas(r, it)),
            schedule: f.read("schedule", |it| r.unspanned(it, schedule)),
            rate: f.read("rate", |it| r.unspanned(it, rate)),
        };
        Some(r.spanned(field, layer))
    }

    pub fn over(&self, lower: &Self) -> Self {
        Self {
            off: self.off,
            to: self.to.over(&lower.to),
            schedule: self.schedule.over(&lower.schedule),
            rate: self.rate.over(&lower.rate),
        }
    }

    pub fn finish(layer: &Spanned<Self>) -> Option<Spanned<Replicate>> {
        (!layer.off).then(|| {
            layer.with(Replicate {
                to: layer.to.cloned().unwrap_or_else(|| layer.with(Replicas::Count(1))),
                schedule: layer.schedule.cloned().unwrap_or_else(|| "*/15".into()),
                rate: layer.rate.cloned().filter(|rate| rate != "0"),
            })
        })
    }
}

fn replicas(r: &mut Reader, field: &Field) -> Option<Spanned<Replicas>> {
    let hint = "give a number from 1 to 16, or a list of nodes; `replicate: false` turns it off";
    if field.node.text().is_some_and(is_digits) {
        return r.value(field, |text| {
            let count = text.parse().ok().filter(|count| (1..=16).contains(count));
            count.map(Replicas::Count).ok_or_else(|| invalid("is out of range", hint))
        });
    }
    match r.list(field, 16, |r, it| r.value(it, values::name))? {
        nodes if nodes.is_empty() => r.refuse(field, format!("{} names no node", field.path), hint),
        nodes => Some(r.spanned(field, Replicas::Nodes(nodes))),
    }
}

fn rate(text: &str) -> Checked<String> {
    let rate = tuning::rate(text)?;
    if rate.starts_with("0.") {
        Err(invalid("is less than Proxmox takes", "use 1M or more"))
    } else {
        Ok(rate)
    }
}

/// The part of Proxmox's calendar events that repeats every week: `[DAYS] [[HOURS:]MINUTES]`.
fn schedule(text: &str) -> Checked<String> {
    const DAYS: [&str; 7] = ["mon", "tue", "wed", "thu", "fri", "sat", "sun"];
    let text = Vec::from_iter(text.split_whitespace()).join(" ").to_ascii_lowercase();
    let are_days =
        |list: &str| list.split(',').flat_map(|it| it.splitn(2, "..")).all(|it| DAYS.contains(&it));
    let are_below = |list: &str, limit: u8| {
        let number =
            |it: &str| it.parse::<u8>().ok().filter(|number| is_digits(it) && *number < limit);
        list.split(',').all(|item| match (item.split_once('/'), item.split_once("..")) {
            (Some((first, step)), None) => {
                (first == "*" || number(first).is_some()) && number(step).is_some_and(|it| it > 0)
            }
            (None, Some((first, last))) => {
                number(first).zip(number(last)).is_some_and(|(a, b)| a <= b)
            }
            _ => item == "*" || number(item).is_some(),
        })
    };
    let is_time = |time: &str| match time.split_once(':') {
        Some((hours, minutes)) => are_below(hours, 24) && are_below(minutes, 60),
        None => are_below(time, 60),
    };
    let is_valid = match text.split_once(' ') {
        Some((days, time)) => are_days(days) && is_time(time),
        None => {
            ["hourly", "daily", "weekly"].contains(&text.as_str())
                || are_days(&text)
                || is_time(&text)
        }
    };
    let hint =
        "write it as Proxmox does: `*/15` for minutes, `*/2:00`, `mon..fri 22:30` or `daily`";
    match is_valid && made_of(&text, " */:.,") && text.len() <= 128 {
        true => Ok(text),
        false => Err(invalid("is not a schedule", hint)),
    }
}
