//! The forms that a setting is written in, and the value of a plain one.

use std::fmt;

/// What a key takes, for the parser and the JSON Schema.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shape {
    Text,
    Flag,
    Size,
    /// Both ends are included.
    Number(u32, u32),
    Words(&'static [&'static str]),
    /// A Proxmox property string such as `qxl,memory=32`. The first property may omit its name.
    Properties(&'static [(&'static str, Shape)]),
    /// A list, or one item alone.
    List(&'static Shape),
    /// A map with keys of the user's choice.
    MapOf(&'static Shape),
    /// A map with fixed keys, by the name of its definition in the JSON Schema.
    Map(&'static str),
    Either(&'static Shape, &'static Shape),
    Null,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Value {
    Flag(bool),
    Number(u32),
    Text(String),
}

impl Value {
    /// As it stands in a VM's config.
    pub fn for_qm(&self) -> String {
        match self {
            Self::Flag(on) => u8::from(*on).to_string(),
            other => other.to_string(),
        }
    }
}

/// As a fleet file and a plan spell it.
impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Flag(on) => on.fmt(f),
            Self::Number(number) => number.fmt(f),
            Self::Text(text) => text.fmt(f),
        }
    }
}

macro_rules! conversions {
    ($($variant:ident $type:ty),*) => {$(
        impl From<$type> for Value {
            fn from(value: $type) -> Self {
                Self::$variant(value)
            }
        }

        impl TryFrom<Value> for $type {
            type Error = Value;

            fn try_from(value: Value) -> Result<Self, Value> {
                if let Value::$variant(inner) = value { Ok(inner) } else { Err(value) }
            }
        }
    )*};
}

conversions!(Flag bool, Number u32, Text String);
