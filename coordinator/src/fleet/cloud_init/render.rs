//! Fills in the variables of one part, in the way that its form needs.

use super::jinja;
use super::part::{Body, CONFIG, JINJA, PATCH, Part};
use super::template::Template;
use super::variables::{Lookup, Scope};
use crate::fleet::placeholders;
use crate::fleet::read::values::{Checked, ValueError};

pub fn errors(part: &Part, scope: &Scope) -> Vec<ValueError> {
    let text = part.text().unwrap_or_default();
    match part.content_type.as_str() {
        JINJA => Template::errors(jinja::pieces(text), scope),
        _ => Template::errors(placeholders::pieces(text), scope),
    }
}

pub fn rendered(part: Part, lookup: &Lookup<'_>) -> Checked<Part> {
    let Some(text) = part.text() else { return Ok(part) };
    let text = match part.content_type.as_str() {
        CONFIG => Template::parse(text)?.render(lookup)?,
        PATCH => Template::parse(operations(text))?.json(lookup)?,
        JINJA => {
            let yields_config = jinja::yields_config(text);
            let inert: &Lookup<'_> = &|variable| jinja::inert(lookup(variable)?, yields_config);
            Template::of_pieces(text, jinja::pieces(text))?.text(inert)?
        }
        _ => Template::parse(text)?.text(lookup)?,
    };
    Ok(Part { body: Body::Text(text), ..part })
}

/// The JSON of a `#cloud-config-jsonp`.
pub fn operations(patch: &str) -> &str {
    patch.trim_start().strip_prefix("#cloud-config-jsonp").unwrap_or(patch)
}
