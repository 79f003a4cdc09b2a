//! What the agent knows of coordinators: the version of its own, and which ones reach this node now.

use std::fs::File;

use drover_proto::Version;
use drover_proto::files::create_private_dir;
use tonic::metadata::MetadataMap;

use crate::context::Context;
use crate::pve::file_names;

/// One file per CA, locked while an agent is connected to that coordinator. It lies outside the
/// state folder, since each coordinator's agent has its own.
const LIVE: &str = "/run/drover-coordinators";

/// Checks the coordinator's answer to `Attach`. While the file is kept, its lock shows other agents
/// that this one's coordinator is alive.
pub fn on_attach(context: &Context, headers: &MetadataMap) -> anyhow::Result<Option<File>> {
    let (own, coordinator) = (Version::own(), Version::of_header(headers));
    own.check("this agent", coordinator).map_err(anyhow::Error::msg)?;
    if let Some(remark) = own.remark("this agent", coordinator) {
        tracing::warn!("{remark}");
    }
    let dir = context.node.path(LIVE);
    let lock = create_private_dir(&dir)
        .and_then(|()| File::create(dir.join(&context.ca)))
        .and_then(|file| file.lock_shared().map(|()| file))
        .inspect_err(|error| tracing::warn!("cannot write in {}: {error}", dir.display()));
    Ok(lock.ok())
}

pub fn live_cas(Context { node, ca: own, .. }: &Context) -> Vec<String> {
    let mut cas = file_names(&node.path(LIVE)).unwrap_or_default();
    cas.retain(|ca| ca == own || node.flock(&format!("{LIVE}/{ca}")).is_some());
    cas
}
