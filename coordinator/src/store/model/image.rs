//! Where an image comes from. Its bytes are in the image store, or on their way there.

use drover_proto::{ImageKey, NodeId, Size, pb};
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
}
