//! The volumes of one VMID on another node.

use std::time::Duration;

use drover_proto::Vmid;
use serde::Deserialize;

use super::{Call, Runner};

/// `pvesh` loads the whole API, once on each node.
const LOADING_TIME: Duration = Duration::from_secs(45);

#[derive(Deserialize)]
struct Content {
    volid: String,
    content: String,
}

pub async fn volumes(
    runner: &Runner,
    (node, storages): (&str, &[String]),
    vmid: Vmid,
    limit: Duration,
) -> Result<Vec<String>, String> {
    let mut volumes = Vec::new();
    for storage in storages {
        let failed = |why: String| format!("cannot list storage {storage} on {node}: {why}");
        let call = Call::list_volumes_on(node, storage, vmid);
        let printed = runner.query(&call, limit + LOADING_TIME).await.map_err(failed)?;
        let listed: Vec<Content> = serde_json::from_str(printed.lines().last().unwrap_or_default())
            .map_err(|error| failed(error.to_string()))?;
        volumes.extend(listed.into_iter().filter(|it| it.content == "images").map(|it| it.volid));
    }
    Ok(volumes)
}

/// `pvesh` hands its path to the other node's shell as it is.
pub fn is_safe_to_name(volume: &str) -> bool {
    volume.chars().all(|c| c.is_ascii_alphanumeric() || "-_.:/".contains(c))
}
