//! `--targetstorage`: `1`, one storage for all, or `a:b,c:d` with or without one for the rest.

use std::collections::BTreeMap;

use anyhow::{Result, bail};

use crate::node::Node;
use crate::pve::args::{self, Args};
use crate::pve::props::split_list;
use crate::pve::storage::Storage;

#[derive(Default)]
pub struct StorageMap {
    pairs: BTreeMap<String, String>,
    rest: Option<String>,
}

impl StorageMap {
    pub fn of(args: &Args) -> Result<Self> {
        Self::parse(args.get("targetstorage").unwrap_or_default()).map_err(|error| {
            args::invalid("targetstorage", format!("failed to parse storage map: {error}"))
        })
    }

    fn parse(text: &str) -> Result<Self> {
        let mut map = Self::default();
        for entry in split_list(text).filter(|_| text != "1") {
            if entry == "1" {
                bail!("identity mapping cannot be combined with other mappings");
            } else if let Some((from, to)) = entry.split_once(':') {
                if map.pairs.insert(from.to_owned(), to.to_owned()).is_some() {
                    bail!("duplicate mapping for source '{from}'");
                }
            } else if map.rest.replace(entry.to_owned()).is_some() {
                bail!("default target ID can only be provided once");
            }
        }
        Ok(map)
    }

    /// The storages that it maps to.
    pub fn named(&self) -> Vec<&String> {
        self.pairs.values().chain(&self.rest).collect()
    }

    /// Where the volumes of `source` go on `node`. Those of a shared storage stay.
    pub fn target<'a>(&self, node: &'a Node, source: &Storage) -> Result<Storage<'a>> {
        let mapped = self.pairs.get(source.id()).or(self.rest.as_ref());
        let id = mapped.filter(|_| !source.is_shared()).map_or(source.id(), String::as_str);
        let storage = Storage::find(node, id)?;
        storage.check_enabled()?;
        Ok(storage)
    }
}
