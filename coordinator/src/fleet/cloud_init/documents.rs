//! The cloud-init documents of one VM.
//!
//! Proxmox generates user data with the hostname, user, password and keys, and a custom user data
//! file replaces all of it. So `mode: merge` sends ours as vendor data, which cloud-init lays
//! *under* the user data. Lists that are in both can be joined; any other key that is in both is
//! lost, and `conflicts` reports it.

use drover_proto::pb;

use super::config::{self, HEADER};
use super::conflicts::{self, Findings, Lists};
use super::part::{Part, in_part};
use super::split::{self, is_plain, needs_windows};
use super::template::Template;
use super::variables::{Context, Lookup, Scope, Variable};
use super::yaml::too_large;
use super::{inspect, render, vendor, windows};
use crate::fleet::read::Reader;
use crate::fleet::read::values::{Checked, ValueError, invalid};
use crate::fleet::text::quoted;
use crate::fleet::{CloudInit, Secret, Span, limits, placeholders};

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Documents {
    pub vendor: Option<Secret>,
    pub user: Option<Secret>,
}

/// For cloud-init, unless `user_data` has a script that only Windows runs.
pub fn documents(init: &CloudInit, context: &Context<'_>) -> Result<Documents, pb::Problem> {
    documents_for(needs_windows(init), init, context)
}

/// For Cloudbase-Init if `windows` is set, and else for cloud-init.
pub fn documents_for(
    windows: bool,
    init: &CloudInit,
    context: &Context<'_>,
) -> Result<Documents, pb::Problem> {
    if !init.needs_snippet() {
        return Ok(Documents::default());
    }
    let text = encode(windows, init, &|variable| variable.value(context)).map_err(|error| {
        let spec = &context.vm.spec;
        let whole = spec.place_of(spec.cloud_init.as_ref());
        problem(init.user_data.as_ref().map_or(whole, |data| &data.place), error)
    })?;
    let (text, is_user) = (Secret::new(text), init.raw || windows);
    Ok(Documents { user: is_user.then(|| text.clone()), vendor: (!is_user).then_some(text) })
}

/// Tries `user_data` with made-up values, and says whether it is usable. No message quotes it,
/// since it may hold secrets.
pub fn check(r: &mut Reader, init: &CloudInit, scope: &Scope) -> bool {
    let Some(data) = &init.user_data else { return true };
    if r.charge(&data.place, data.expose().len()).is_none() {
        return false;
    }
    let mut found = Findings::default();
    if !init.render
        && let Some(variable) = Template::first_variable(data.expose(), scope)
    {
        let why = format!("has {}, which is passed on as it is", quoted(variable));
        found.warnings.push(invalid(why, "to fill it in, add `render: true` beside `user_data`"));
    }
    found.warnings.extend(init.raw.then(|| split::butane(data.expose())).flatten());
    let tried = match init.raw || is_plain(init) {
        true => check_document(init, data.expose(), scope, &mut found),
        false => check_parts(init, scope, &mut found),
    };
    found.errors.extend(tried.err());
    let usable = found.errors.is_empty();
    found.errors.into_iter().for_each(|error| r.errors.add(problem(&data.place, error)));
    found.warnings.into_iter().for_each(|warning| r.warnings.add(problem(&data.place, warning)));
    usable
}

fn made_up(_: &Variable<'_>) -> Checked<String> {
    Ok("0".into())
}

fn check_document(
    init: &CloudInit,
    data: &str,
    scope: &Scope,
    found: &mut Findings,
) -> Checked<()> {
    if init.render {
        found.errors = Template::errors(placeholders::pieces(data), scope);
    }
    if !found.errors.is_empty() {
        return Ok(());
    }
    let text = encode(false, init, &made_up)?;
    if !init.raw
        && text.starts_with(HEADER)
        && let Ok(config) = config::parse(&text)
    {
        let lists =
            if conflicts::shares_lists(init, &config) { Lists::Joined } else { Lists::Lost };
        conflicts::find(init, &config, lists, found);
    }
    Ok(())
}

fn check_parts(init: &CloudInit, scope: &Scope, found: &mut Findings) -> Checked<()> {
    let parts = split::parts_of(init)?;
    let count = parts.len();
    for (index, part) in parts.iter().enumerate().filter(|_| init.render) {
        let errors = render::errors(part, scope).into_iter();
        found.errors.extend(errors.map(|error| located(index, count, error)));
    }
    if !found.errors.is_empty() {
        return Ok(());
    }
    let parts = rendered_parts(init, &made_up)?;
    for (index, part) in parts.iter().enumerate() {
        let Findings { errors, warnings } = inspect::inspect(init, part, &parts);
        found.errors.extend(errors.into_iter().map(|error| located(index, count, error)));
        found.warnings.extend(warnings.into_iter().map(|error| located(index, count, error)));
    }
    encode(needs_windows(init), init, &made_up).map(drop)
}

fn located(index: usize, count: usize, error: ValueError) -> ValueError {
    if count > 1 { in_part(index, error) } else { error }
}

fn problem(place: &Span, error: ValueError) -> pb::Problem {
    place.problem(format!("{} {}", place.path, error.why)).hint(error.hint)
}

fn encode(windows: bool, init: &CloudInit, lookup: &Lookup<'_>) -> Checked<String> {
    let written = init.user_data.as_ref().map_or(HEADER, |data| data.expose());
    let filled = |text: &str| match init.render {
        true => Template::parse(text)?.render(lookup),
        false => Ok(text.to_owned()),
    };
    let text = if init.raw {
        filled(written)?
    } else if windows {
        windows::message(init, rendered_parts(init, lookup)?, &lookup(&Variable::Name)?)?
    } else if is_plain(init) {
        vendor::document(init, filled(written.trim_start())?)?
    } else {
        vendor::message(init, rendered_parts(init, lookup)?)?
    };
    if text.len() > limits::REFERENCED_FILE_BYTES { Err(too_large()) } else { Ok(text) }
}

fn rendered_parts(init: &CloudInit, lookup: &Lookup<'_>) -> Checked<Vec<Part>> {
    let parts = split::parts_of(init)?;
    if !init.render {
        return Ok(parts);
    }
    let (count, mut bytes) = (parts.len(), 0);
    let render = |(index, part)| {
        let part = render::rendered(part, lookup).map_err(|error| located(index, count, error))?;
        bytes += part.bytes().len();
        if bytes > limits::REFERENCED_FILE_BYTES { Err(too_large()) } else { Ok(part) }
    };
    parts.into_iter().enumerate().map(render).collect()
}
