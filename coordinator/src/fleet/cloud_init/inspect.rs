//! Finds what in a part would not reach the guest.

use std::rc::Rc;

use serde_json::Value;

use super::conflicts::{self, Findings, Lists};
use super::part::{self, BOOTHOOK, CONFIG, HANDLER, JINJA, PATCH, Part, SCRIPT};
use super::{config, jinja, render};
use crate::fleet::CloudInit;
use crate::fleet::read::values::{Checked, invalid};
use crate::fleet::text::quoted;
use crate::fleet::yaml::tree::Node;

/// `part` is one of `all`, which are rendered.
pub fn inspect(init: &CloudInit, part: &Part, all: &[Part]) -> Findings {
    let mut found = Findings::default();
    let text = part.text().unwrap_or_default();
    let config = match part.content_type.as_str() {
        CONFIG => config::parse(text).map(Some),
        PATCH => patched_keys(text).map(Some),
        JINJA => template_keys(text, &mut found),
        _ => Ok(None),
    };
    match config {
        Err(error) => found.errors.push(error),
        Ok(None) => {}
        Ok(Some(config)) => {
            conflicts::find(init, &config, Lists::Joined, &mut found);
            let has_files = all.iter().any(|part| part.script_folder().is_some());
            let added = [
                ("packages", !init.packages.is_empty()),
                ("runcmd", init.installs_guest_agent()),
                ("write_files", has_files),
            ];
            for (key, _) in added.into_iter().filter(|(_, is_added)| *is_added) {
                conflicts::require_list(&config, key, &mut found);
            }
        }
    }
    if !part.is_known() && !all.iter().any(|part| part.content_type == HANDLER) {
        let why = format!("has the type {}, which cloud-init skips", quoted(&part.content_type));
        let hint = "give it a type or a first line that cloud-init knows, or add a `#part-handler`";
        found.warnings.push(invalid(why, hint));
    }
    found
}

fn template_keys(template: &str, found: &mut Findings) -> Checked<Option<Rc<Node>>> {
    let hint = "follow `## template: jinja` with a line `#cloud-config` or `#!`";
    let outline = jinja::outline(template);
    match part::type_of(&outline).filter(|_| part::type_of(template) == Some(JINJA)) {
        Some(CONFIG) => Ok(Some(jinja::keys(&outline))),
        Some(SCRIPT) if outline.trim_start().starts_with("#!") => Ok(None),
        Some(BOOTHOOK) => {
            let why = "is a jinja template of a boothook, which older cloud-init skips";
            found.warnings.push(invalid(why, "check that the image's cloud-init runs it"));
            Ok(None)
        }
        _ => Err(invalid("is a jinja template of neither a cloud-config nor a script", hint)),
    }
}

/// The top-level keys that a JSON patch sets.
fn patched_keys(patch: &str) -> Checked<Rc<Node>> {
    let operations: Vec<Value> = serde_json::from_str(render::operations(patch)).map_err(|it| {
        let why = format!("is not a JSON list of operations, on its line {}", it.line());
        invalid(why, "write a JSON Patch after `#cloud-config-jsonp`")
    })?;
    let set = operations.iter().filter(|it| it["op"] == "add" || it["op"] == "replace");
    let keys = set.filter_map(|it| {
        let key = it["path"].as_str()?.strip_prefix('/').filter(|key| !key.contains('/'))?;
        Some((key.to_owned(), it["value"].clone()))
    });
    config::parse(&Value::Object(keys.collect()).to_string())
}
