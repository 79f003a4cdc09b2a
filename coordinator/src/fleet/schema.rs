//! The JSON Schema of a fleet file, for editors. It takes every form that the parser does.

use drover_proto::vm_settings::Shape;
use serde_json::{Value, json};

use super::known_keys::{self, MapKey};

/// Each `Shape::Map`: its name, its keys, and which of them it requires.
fn definitions() -> [(&'static str, &'static [MapKey], &'static [&'static str]); 22] {
    [
        ("group", &known_keys::GROUP, &[]),
        ("override", &known_keys::OVERRIDE, &[]),
        ("image", known_keys::IMAGE, &[]),
        ("bake", known_keys::BAKE, &[]),
        ("network", &known_keys::NETWORK, &["bridge"]),
        ("cloud_init", known_keys::CLOUD_INIT, &[]),
        ("ready", known_keys::READY, &[]),
        ("disk_options", &known_keys::DISK_OPTIONS, &[]),
        ("data_disk", known_keys::DATA_DISK, &["name", "size"]),
        ("pci", known_keys::PCI, &["mapping"]),
        ("rollout", known_keys::ROLLOUT, &[]),
        ("count", known_keys::COUNT, &["min", "max"]),
        ("hooks", known_keys::HOOKS, &[]),
        ("ha", &known_keys::HA, &[]),
        ("pci_options", &known_keys::PCI_OPTIONS, &[]),
        ("template", known_keys::TEMPLATE, &["tags"]),
        ("smbios", known_keys::SMBIOS, &[]),
        ("replicate", known_keys::REPLICATE, &[]),
        ("firewall", known_keys::FIREWALL, &[]),
        ("rule", known_keys::RULE, &[]),
        ("peer", known_keys::PEER, &[]),
        ("reference", known_keys::REFERENCE, &[]),
    ]
}

pub fn schema() -> Value {
    let mut root = object(known_keys::TOP, &["version", "fleet", "groups"]);
    root["$schema"] = "http://json-schema.org/draft-07/schema#".into();
    root["title"] = "drover fleet file".into();
    root["type"] = "object".into();
    root["patternProperties"] = json!({ "^x-": { "description": "Ignored; a place for anchors" } });
    root["properties"]["params"]["additionalProperties"] = true.into();
    let maps = definitions().map(|(name, keys, required)| (name, object(keys, required)));
    root["definitions"] = Value::from_iter(maps);
    root
}

/// Any key may be `null`, which takes back what is inherited.
fn object(keys: &[MapKey], required: &[&str]) -> Value {
    let property = |(name, help, shape): &MapKey| {
        let mut property = nullable(of_shape(shape));
        property["description"] = (*help).into();
        (*name, property)
    };
    let properties: Value = keys.iter().map(property).collect();
    let mut object = json!({ "type": ["object", "null"], "properties": properties, "additionalProperties": false });
    if !required.is_empty() {
        object["required"] = json!(required);
    }
    object
}

fn of_shape(shape: &Shape) -> Value {
    match *shape {
        // An editor takes `007` for a number and `no` for a boolean; drover keeps their text.
        Shape::Text | Shape::Properties(_) => json!({ "type": ["string", "number", "boolean"] }),
        Shape::Flag => any([
            json!({ "type": "boolean" }),
            json!({ "type": "integer", "minimum": 0, "maximum": 1 }),
            any_case(&["true", "false", "yes", "no", "on", "off", "y", "n", "1", "0"]),
        ]),
        Shape::Size => {
            json!({ "type": ["string", "number"], "pattern": "^[0-9]+(\\.[0-9]+)? *([KMGTPkmgtp][Ii]?)?[Bb]?$|\\$\\{" })
        }
        Shape::Number(only, most) if only == most => json!({ "enum": [only, only.to_string()] }),
        Shape::Number(least, most) => {
            json!({ "type": ["integer", "string"], "minimum": least, "maximum": most, "pattern": "^[0-9]+$|\\$\\{" })
        }
        Shape::Words(words) => any([json!({ "enum": words }), any_case(words)]),
        Shape::List(item) => {
            any([json!({ "type": "array", "items": of_shape(item) }), of_shape(item)])
        }
        Shape::MapOf(value) => json!({ "type": "object", "additionalProperties": of_shape(value) }),
        Shape::Map(name) => json!({ "$ref": format!("#/definitions/{name}") }),
        Shape::Either(first, second) => any([first, second].map(of_shape)),
        Shape::Null => json!({ "type": "null" }),
    }
}

/// Avoids `anyOf` around a map, or an editor would mark all of it for one bad key inside.
fn nullable(mut shape: Value) -> Value {
    if shape.get("$ref").is_some() {
        return json!({ "allOf": [shape] });
    }
    match shape.get_mut("type") {
        Some(Value::Array(types)) => types.push("null".into()),
        Some(single) if single != "null" => *single = json!([single, "null"]),
        Some(_) => {}
        None => return any([shape, json!({ "type": "null" })]),
    }
    shape
}

fn any<const N: usize>(shapes: [Value; N]) -> Value {
    json!({ "anyOf": shapes.as_slice() })
}

fn any_case(words: &[&str]) -> Value {
    let letter = |c: char| match c {
        '-' => "[-_]".to_owned(),
        _ => format!("[{c}{}]", c.to_ascii_uppercase()),
    };
    let words: Vec<String> = words.iter().map(|word| word.chars().map(letter).collect()).collect();
    json!({ "type": "string", "pattern": format!("^({})$|\\$\\{{", words.join("|")) })
}

#[cfg(test)]
mod tests {
    use drover_proto::pb;
    use drover_proto::vm_settings::{Key, Level};

    use super::*;

    #[test]
    fn every_reference_has_a_definition() {
        let text = schema().to_string();
        for name in text.split("#/definitions/").skip(1).filter_map(|it| it.split('"').next()) {
            assert!(definitions().iter().any(|(defined, ..)| *defined == name), "{name}");
        }
    }

    #[test]
    fn the_parser_reads_every_key_of_the_table() {
        for key in Key::ALL {
            let pair = format!("{}: [[[]]]", key.name());
            let (pair, path) = match key.setting().level {
                Level::Override => {
                    (format!("overrides: {{a-1: {{{pair}}}}}"), "groups.a.overrides.a-1")
                }
                _ => (pair, "groups.a"),
            };
            let text = format!(
                "version: 1\nfleet: f\ndefaults: {{template: t}}\ngroups:\n  a: {{{pair}}}"
            );
            let errors =
                crate::fleet::parse(&pb::FleetSource { text, ..Default::default() }).errors;
            let path = format!("{path}.{}", key.name());
            assert!(errors.iter().any(|error| error.path.starts_with(&path)), "{path}: {errors:?}");
        }
    }

    #[test]
    fn the_manual_names_every_key() {
        let manual = concat!(
            include_str!("../../../docs/fleet-file.md"),
            include_str!("../../../docs/baking.md"),
            include_str!("../../../docs/hardware.md"),
            include_str!("../../../docs/firewall.md")
        );
        let maps = definitions().into_iter().filter(|(name, ..)| *name != "reference");
        for key in maps
            .flat_map(|(_, map, _)| known_keys::names(map))
            .chain(known_keys::names(known_keys::TOP))
        {
            assert!(manual.contains(&format!("`{key}`")), "{key}");
        }
    }
}
