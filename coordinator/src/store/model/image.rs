//! Where an image comes from. Its bytes are in the image store, or on their way there.

use drover_proto::{FleetName, ImageKey, NodeId, Size, pb};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ImageRecord {
    pub key: ImageKey,
    #[serde(deserialize_with = "drover_proto::web_url::read_without_credentials")]
    pub name: String,
    pub source: ImageSource,
    pub virtual_size: Option<Size>,
    /// What nodes were told to pull. Kept when the bytes are not: a new leader lacks them, yet a node may have them.
    #[serde(default)]
    pub blob: Option<pb::Blob>,
}

impl ImageRecord {
    /// The node that has it, if it comes from a volume.
    pub fn node(&self) -> Option<&NodeId> {
        if let ImageSource::Volume { node, .. } = &self.source { Some(node) } else { None }
    }

    pub fn bake(&self) -> Option<&BakeRecord> {
        if let ImageSource::Baked(bake) = &self.source { Some(bake) } else { None }
    }
}

/// One baking of a recipe. The fleet uses the last that is `Done`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct BakeRecord {
    pub fleet: FleetName,
    /// A keyed digest of the fleet's name, the source's key and the recipe.
    pub recipe: String,
    /// Counts the recipe's bakes, from 0.
    pub serial: u32,
    pub state: BakeState,
    /// The source and the recipe, in words.
    pub summary: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum BakeState {
    /// It is under way, or has failed.
    Planned,
    /// Also once its bytes are pruned.
    Done,
    /// By `image bake --previous`.
    Withdrawn,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ImageSource {
    Url {
        url: drover_proto::WebUrl,
        /// `sha256:HEX` or `sha512:HEX`: stated, read from a list, or of the first download.
        checksum: Option<String>,
        /// The URL stands for these bytes until `image update`.
        pinned: bool,
    },
    File {
        path: String,
    },
    Volume {
        node: NodeId,
        file: pb::VolumeFile,
        shared: bool,
        /// Needs unpacking, so even its own node gets it from the image store.
        packed: bool,
        /// Verified on the way into the image store, so its own node gets it from there too.
        #[serde(default)]
        checksum: Option<String>,
        /// No connected node had it at the last apply.
        #[serde(default)]
        gone: bool,
    },
    Baked(BakeRecord),
}
