//! The `params` of all files, and the values that `--set` gives them.

use std::collections::BTreeMap;
use std::rc::Rc;

use drover_proto::pb;
use drover_proto::vm_settings::Shape;

use super::merge;
use crate::fleet::read::{Field, Reader, values};
use crate::fleet::text::{quoted, suggest};
use crate::fleet::yaml::tree::{Kind, Node, Position};
use crate::fleet::{Input, limits};

/// What a name may hold besides letters and digits.
pub const NAME_MARKS: &str = "_-";

pub type Params = BTreeMap<String, Param>;

pub struct Param {
    pub value: Rc<Node>,
    /// It is from `--set`, and so is text that names no other param.
    pub is_set: bool,
}

/// `None` unless each has a value.
pub fn read(r: &mut Reader, roots: &[Rc<Node>], source: &pb::FleetSource) -> Option<Params> {
    let section_of = |root: &Rc<Node>| {
        let entries = root.entries().iter().filter(|(key, _)| key.text() == Some("params"));
        root.with(Kind::Map(entries.cloned().collect()))
    };
    let merged = merge::files(r, roots.iter().map(section_of))?;
    let declared = match merged.entries().first() {
        Some((key, node)) => declared(
            r,
            &Field { node, key: key.position, path: "params".into(), shape: Shape::Text },
        )?,
        None => Vec::new(),
    };

    let mut params = Params::new();
    for (input, number) in Input::all(source).zip(0..) {
        let Input::Set { name, value, .. } = input else { continue };
        let position = Position { input: number, ..Position::default() };
        let names = declared.iter().map(|(name, _)| *name);
        if names.clone().any(|it| it == name) {
            let kind = Kind::Scalar { text: value.into(), plain: false };
            let value = Rc::new(Node { position, tag: None, kind });
            params.insert(name.to_owned(), Param { value, is_set: true });
        } else {
            let message = format!("--set names {}, which is no param", quoted(name));
            r.error(&r.sources.span("--set", position), message, suggest(name, "params", names));
        }
    }
    for (name, field) in &declared {
        if params.contains_key(*name) {
            continue;
        } else if field.node.is_blank() || field.node.is_null() {
            let hint = format!("add `--set {name}=VALUE`, or give it a value under `params`");
            r.error(
                &r.key_span(field),
                format!("{} has no default, and is not set", field.path),
                hint,
            );
        } else {
            let value = Rc::new(field.node.clone());
            params.insert((*name).to_owned(), Param { value, is_set: false });
        }
    }
    (params.len() == declared.len()).then_some(params)
}

fn declared<'a>(r: &mut Reader, field: &Field<'a>) -> Option<Vec<(&'a str, Field<'a>)>> {
    let mut entries = r.entries(field)?;
    if entries.len() > limits::PARAMS {
        let hint = format!("a fleet has at most {}", limits::PARAMS);
        return r.refuse(field, format!("the fleet has {} params", entries.len()), hint);
    }
    entries.retain(|(name, entry)| {
        let is_valid = values::made_of(name, NAME_MARKS) && name.len() <= limits::PARAM_NAME_BYTES;
        if !is_valid {
            // Its name goes unsaid: in `{key:hunter2}` the value is part of it.
            let hint = format!(
                "use up to {} letters, digits, `_` and `-`, and a space after the colon",
                limits::PARAM_NAME_BYTES
            );
            r.error(&r.sources.span("params", entry.key), "a param's name is not valid", hint);
        }
        is_valid
    });
    Some(entries)
}
