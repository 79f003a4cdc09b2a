//! The kinds of option value, and Proxmox's words for a wrong one.

use super::formats::{NIC_MODELS, boolean};
use super::props::split_list;
use crate::node::Node;
use crate::units::is_digits;

pub type Field = (&'static str, Kind);

#[derive(Clone, Copy)]
pub enum Kind {
    Bool,
    Int(i64, i64),
    Number(f64, f64),
    /// One of these words, separated by spaces.
    OneOf(&'static str),
    /// Any text up to this length.
    Text(usize),
    /// Read from stdin when given with no value.
    Password,
    Pattern(fn(&str) -> bool),
    /// A test, and the complaint when it fails.
    Format(fn(&str) -> bool, &'static str),
    /// As `Format`, for each item of a list.
    List(fn(&str) -> bool, &'static str),
    Props(&'static Shape),
    /// A property string, and a test of the whole once its fields have passed.
    Judged(&'static Shape, fn(&Node, &str) -> Result<(), String>),
    /// Unknown before VE 9.
    Since9(&'static Kind),
    /// Another name of this field.
    Alias(&'static str),
}

/// A property string's fields.
pub struct Shape {
    /// The field that may omit its key.
    pub head: &'static str,
    pub fields: &'static [&'static [Field]],
    /// A field, and the one it cannot be given without; `""` is always given.
    pub needs: &'static [(&'static str, &'static str)],
}

pub const TEXT: Kind = Kind::Text(usize::MAX);

pub const fn at_least(minimum: i64) -> Kind {
    Kind::Int(minimum, i64::MAX)
}

pub fn lookup(fields: &[&[Field]], name: &str) -> Option<Kind> {
    fields.iter().copied().flatten().find(|(known, _)| *known == name).map(|(_, kind)| *kind)
}

fn in_range<T: PartialOrd + std::fmt::Display>(
    value: T,
    minimum: T,
    maximum: T,
) -> Result<(), String> {
    if value < minimum {
        return Err(format!("value must have a minimum value of {minimum}"));
    }
    if value > maximum {
        return Err(format!("value must have a maximum value of {maximum}"));
    }
    Ok(())
}

impl Kind {
    pub fn is_known_to(self, node: &Node) -> bool {
        node.is_pve9() || !matches!(self, Self::Since9(_))
    }

    /// `path` is the option's name, which the complaint repeats for nested fields.
    pub fn check(self, node: &Node, path: &str, value: &str) -> Result<(), String> {
        let wrong_type = |name: &str| format!("type check ('{name}') failed - got '{value}'");
        let require =
            |ok: bool, complaint: &dyn Fn() -> String| if ok { Ok(()) } else { Err(complaint()) };
        match self {
            Self::Bool => boolean(value).map(drop).ok_or_else(|| wrong_type("boolean")),
            Self::Int(minimum, maximum) => {
                in_range(value.parse().map_err(|_| wrong_type("integer"))?, minimum, maximum)
            }
            Self::Number(minimum, maximum) => {
                let number = value.parse::<f64>().ok().filter(|number| number.is_finite());
                in_range(number.ok_or_else(|| wrong_type("number"))?, minimum, maximum)
            }
            Self::OneOf(words) => require(words.split(' ').any(|word| word == value), &|| {
                format!(
                    "value '{value}' does not have a value in the enumeration '{}'",
                    words.replace(' ', ", ")
                )
            }),
            Self::Text(limit) => require(value.chars().count() <= limit, &|| {
                format!("value may only be {limit} characters long")
            }),
            Self::Password | Self::Alias(_) => Ok(()),
            Self::Since9(kind) => kind.check(node, path, value),
            Self::Pattern(test) => {
                require(test(value), &|| "value does not match the regex pattern".into())
            }
            Self::Format(test, complaint) => require(test(value), &|| {
                format!("invalid format - {}\n", complaint.replace("{}", value))
            }),
            Self::List(test, complaint) => split_list(value)
                .try_for_each(|item| Self::Format(test, complaint).check(node, path, item)),
            Self::Props(shape) => {
                shape.check(node, path, value).map_err(|error| format!("invalid format - {error}"))
            }
            Self::Judged(shape, test) => {
                Self::Props(shape).check(node, path, value)?;
                test(node, value).map_err(|error| format!("invalid format - {error}\n"))
            }
        }
    }
}

impl Shape {
    fn check(&self, node: &Node, path: &str, text: &str) -> Result<(), String> {
        let mut given: Vec<(&str, &str)> = Vec::new();
        for part in text.split(',').filter(|part| !part.trim().is_empty()) {
            let pairs = match part.split_once('=') {
                None if self.head.is_empty() => {
                    return Err(
                        "value without key, but schema does not define a default key\n".into()
                    );
                }
                None => vec![(self.head, part)],
                Some(("", _) | (_, "")) => {
                    return Err("missing key in comma-separated list property\n".into());
                }
                Some(("volume", value)) if self.head == "file" => vec![("file", value)],
                Some((model, mac))
                    if self.head == "model"
                        && NIC_MODELS.split(' ').any(|known| known == model) =>
                {
                    vec![("model", model), ("macaddr", mac)]
                }
                Some((key, value)) => match lookup(self.fields, key) {
                    Some(Kind::Alias(name)) => vec![(name, value)],
                    _ => vec![(key, value)],
                },
            };
            for (key, value) in pairs {
                if given.iter().any(|(earlier, _)| *earlier == key) {
                    return Err(format!("duplicate key in comma-separated list property: {key}\n"));
                }
                given.push((key, value));
            }
        }
        let has = |key: &str| key.is_empty() || given.iter().any(|(name, _)| *name == key);
        let mut errors = String::new();
        for (key, value) in &given {
            let outcome = match lookup(self.fields, key).filter(|kind| kind.is_known_to(node)) {
                Some(kind) => kind.check(node, key, value),
                None => Err("property is not defined in schema and the schema does not allow additional properties".into()),
            };
            if let Err(complaint) = outcome {
                errors += &format!("{path}.{key}: {complaint}\n");
            }
        }
        for (key, needed) in self.needs.iter().filter(|(key, needed)| has(key) && !has(needed)) {
            errors += &match *key {
                "" => format!("{path}.{needed}: property is missing and it is not optional\n"),
                _ => {
                    format!("{path}.{needed}: missing property - '{key}' requires this property\n")
                }
            };
        }
        if errors.is_empty() { Ok(()) } else { Err(format!("format error\n{errors}")) }
    }
}

/// Splits a key such as `scsi12` into its family and index.
pub fn indexed(key: &str) -> Option<(&str, u32)> {
    let (family, index) = key.split_at(key.find(|c: char| c.is_ascii_digit())?);
    let plain = is_digits(index) && (index == "0" || !index.starts_with('0'));
    Some((family, index.parse().ok().filter(|_| plain)?))
}
