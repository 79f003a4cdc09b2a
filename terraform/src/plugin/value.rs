//! Terraform's values, which may be null or not known until apply, and their encoding.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use super::{Diagnostics, Result, wire};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Value<T> {
    #[default]
    Null,
    Known(T),
    Unknown(Extension),
}

/// How MessagePack carries an unknown value. `rmp_serde` goes by this name.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename = "_ExtStruct")]
pub struct Extension((i8, ByteBuf));

impl<T> Value<T> {
    pub fn unknown() -> Self {
        Self::Unknown(Extension((0, ByteBuf::from([0]))))
    }

    pub fn is_unknown(&self) -> bool {
        matches!(self, Self::Unknown(_))
    }

    pub fn known(&self) -> Option<&T> {
        if let Self::Known(value) = self { Some(value) } else { None }
    }

    /// Itself, unless it is unknown: Terraform holds an apply to what the plan knew.
    pub fn or(self, actual: Self) -> Self {
        if self.is_unknown() { actual } else { self }
    }
}

impl<T> From<T> for Value<T> {
    fn from(value: T) -> Self {
        Self::Known(value)
    }
}

impl wire::Encoded {
    pub fn of(value: &impl Serialize) -> Option<Self> {
        rmp_serde::to_vec_named(value).ok().map(|msgpack| Self { msgpack })
    }

    pub fn decode<T: DeserializeOwned>(encoded: Option<Self>) -> Result<T> {
        rmp_serde::from_slice(&encoded.unwrap_or_default().msgpack).map_err(|error| {
            Diagnostics::error("The provider cannot read Terraform's request", error)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    type List = Value<Vec<Value<String>>>;

    fn decoded(msgpack: &[u8]) -> Result<List> {
        wire::Encoded::decode(Some(wire::Encoded { msgpack: msgpack.to_vec() }))
    }

    #[test]
    fn null_known_and_unknown_are_told_apart_and_written_back() {
        let msgpack = [0x93, 0xc0, 0xa1, b'a', 0xd4, 0, 0];
        let list = List::from(vec![Value::Null, "a".to_owned().into(), Value::unknown()]);
        assert_eq!(decoded(&msgpack).unwrap(), list);
        assert_eq!(wire::Encoded::of(&list).unwrap().msgpack, msgpack);
    }

    #[test]
    fn an_unknown_of_which_terraform_knows_something_is_unknown() {
        assert!(decoded(&[0xc7, 3, 12, 0x81, 1, 0xc2]).unwrap().is_unknown());
    }

    #[test]
    fn a_value_of_another_type_is_an_error() {
        assert!(decoded(&[0x07]).is_err() && decoded(&[]).is_err());
    }
}
