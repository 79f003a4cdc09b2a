//! Where the parser gets the files and variables that a fleet file refers to.

use drover_proto::pb;
use drover_proto::pb::local_value::Outcome;

use crate::fleet::limits;

/// An error completes a sentence about the file or variable.
pub trait Resolver {
    fn file(&mut self, written: &str, purpose: Purpose) -> Result<Vec<u8>, String>;
    fn env(&mut self, name: &str, purpose: Purpose) -> Result<Vec<u8>, String>;
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    PublicKeys,
    /// May be gzipped.
    UserData,
    Other,
}

pub const PRIVATE_KEY: &str = "holds a private key";
pub const USE_PUBLIC_KEY: &str = "give the public key, usually the file ending in .pub";

/// Answers from what `load` recorded.
impl Resolver for &pb::FleetSource {
    fn file(&mut self, written: &str, _: Purpose) -> Result<Vec<u8>, String> {
        outcome(self.files.get(written))
    }

    fn env(&mut self, name: &str, _: Purpose) -> Result<Vec<u8>, String> {
        outcome(self.env.get(name))
    }
}

pub fn outcome(recorded: Option<&pb::LocalValue>) -> Result<Vec<u8>, String> {
    match recorded.and_then(|value| value.outcome.as_ref()) {
        Some(Outcome::Value(bytes)) if bytes.len() > limits::REFERENCED_FILE_BYTES => {
            Err(too_large())
        }
        Some(Outcome::Value(bytes)) => Ok(bytes.clone()),
        Some(Outcome::Error(error)) => Err(error.clone()),
        None => Err("was not sent with the fleet file".into()),
    }
}

pub fn too_large() -> String {
    format!("is larger than {}", limits::mib(limits::REFERENCED_FILE_BYTES))
}
