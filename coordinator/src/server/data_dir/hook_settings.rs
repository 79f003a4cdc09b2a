//! The `[hooks.NAME]` tables of the coordinator's settings.

use std::collections::BTreeMap;
use std::num::NonZeroU16;
use std::path::Path;

use anyhow::{anyhow, ensure};
use drover_proto::{WebUrl, pb};
use serde::Deserialize;

use crate::fleet::Fleet;
use crate::period::Period;
use crate::store::Scope;

#[derive(Clone, Debug, Default, Deserialize)]
pub struct Hooks(BTreeMap<String, Hook>);

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Hook {
    /// A program and its arguments.
    #[serde(default)]
    pub command: Vec<String>,
    pub url: Option<WebUrl>,
    #[serde(default = "default_timeout")]
    pub timeout: Period,
    /// How many of its runs may be under way.
    #[serde(default = "default_at_once")]
    pub at_once: NonZeroU16,
    fleets: Scope,
}

fn default_timeout() -> Period {
    Period(600)
}

fn default_at_once() -> NonZeroU16 {
    NonZeroU16::MIN.saturating_add(7)
}

impl Hook {
    fn check(&self) -> anyhow::Result<()> {
        ensure!(self.command.is_empty() != self.url.is_none(), "needs either `command` or `url`");
        if let Some(program) = self.command.first() {
            ensure!(
                Path::new(program).is_absolute(),
                "runs `{}`; write its whole path, and each argument as an item of its own",
                program.escape_debug()
            );
        }
        let is_http = |url: &WebUrl| {
            reqwest::Url::parse(url.expose())
                .is_ok_and(|it| ["http", "https"].contains(&it.scheme()))
        };
        ensure!(
            self.url.as_ref().is_none_or(is_http),
            "has a `url` that is not an http or https URL"
        );
        ensure!(
            !self.fleets.is_unlimited(),
            "has no pattern in `fleets`; `[\"*\"]` lets every fleet name it"
        );
        Scope::new(self.fleets.patterns().to_vec())
            .map(drop)
            .map_err(|why| anyhow!("has a mistake in `fleets`: {why}"))
    }
}

impl Hooks {
    pub fn check(&self) -> anyhow::Result<()> {
        self.0.iter().try_for_each(|(name, hook)| {
            hook.check().map_err(|why| anyhow!("[hooks.{name}] {why}"))
        })
    }

    /// Unset also if the fleet may not name it.
    pub fn get(&self, fleet: &str, name: &str) -> Option<&Hook> {
        self.0.get(name).filter(|hook| hook.fleets.covers(fleet))
    }

    /// An error for each hook that the fleet names and may not. It tells of no other fleet's hooks.
    pub fn refusals(&self, fleet: &Fleet) -> Vec<pb::Problem> {
        let specs = fleet.groups.iter().flat_map(|group| group.specs());
        let named = specs.flat_map(|spec| spec.hooks.values().flatten());
        let unknown = named.filter(|name| self.get(&fleet.name, name).is_none());
        let by_path = BTreeMap::from_iter(unknown.map(|name| (&name.place.path, name)));
        let problems = by_path.into_values().map(|name| {
            let known = Vec::from_iter(
                self.0.keys().filter(|it| self.get(&fleet.name, it).is_some()).cloned(),
            );
            let known = if known.is_empty() {
                String::new()
            } else {
                format!("it may name {}; ", known.join(", "))
            };
            let message =
                format!("the coordinator has no hook `{}` for fleet {}", name.value, *fleet.name);
            let hint = format!(
                "{known}its administrator defines hooks, and their `fleets`, in coordinator.toml"
            );
            name.place.problem(message).hint(hint)
        });
        problems.collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hook_that_could_not_run_or_that_any_fleet_could_name_by_accident_is_refused() {
        let error = |table: &str| {
            let hooks =
                toml::from_str::<Hooks>(&format!("[drain]\n{table}")).map_err(|it| anyhow!("{it}"));
            hooks.and_then(|it| it.check()).err().map(|it| it.to_string()).unwrap_or_default()
        };
        assert_eq!(error("command = ['/bin/true']\nfleets = ['a-*']"), "");
        for (table, words) in [
            ("command = ['/bin/true']", "missing field `fleets`"),
            ("command = ['/bin/true']\nfleets = []", "no pattern"),
            ("command = ['/bin/true']\nfleets = ['a b']", "no fleet name can match"),
            ("command = ['kubectl drain']\nfleets = ['a']", "whole path"),
            ("fleets = ['a']", "either"),
            ("command = ['/bin/true']\nurl = 'http://a'\nfleets = ['a']", "either"),
            ("url = 'ftp://a'\nfleets = ['a']", "not an http"),
            ("url = 'http://a'\nfleets = ['a']\ntimeout = '10'", "a number and a unit"),
        ] {
            assert!(error(table).contains(words), "{table}: {}", error(table));
        }
    }
}
