//! Cloud-init snippets as files on a storage. Proxmox reads them again at every start, on whichever node.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::PathBuf;

use drover_proto::files::write_private;
use drover_proto::{Vmid, pb};

use crate::context::Context;
use crate::pve::{Storage, file_names};

/// Named by coordinator, content and cluster, so VMs share one and nobody else's is ever touched,
/// even where several clusters mount one share.
fn file_name(context: &Context, content: &str) -> String {
    format!("drover-{}-{content}-{}.yaml", context.ca, context.cluster)
}

fn is_ours(context: &Context, name: &str) -> bool {
    let rest = name.strip_prefix(&format!("drover-{}-", context.ca));
    rest.and_then(|rest| rest.split_once('-'))
        .is_some_and(|(content, _)| file_name(context, content) == name)
}

pub fn volume(context: &Context, snippet: &pb::Snippet) -> String {
    format!("{}:snippets/{}", snippet.storage, file_name(context, &snippet.content))
}

fn folder(context: &Context, storage: &Storage) -> Option<PathBuf> {
    storage.folder("snippets").filter(|_| storage.holds("snippets")).map(|it| context.node.path(it))
}

pub enum PlaceError {
    /// The storage is not on this node, or takes no snippets.
    NoSuchStorage,
    Unavailable(String),
}

pub async fn place(context: &Context, snippet: &pb::Snippet) -> Result<(), PlaceError> {
    let unavailable = |error: std::io::Error| PlaceError::Unavailable(error.to_string());
    let storage = context.node.storage(&snippet.storage).map_err(unavailable)?;
    let folder = storage.and_then(|it| folder(context, &it)).ok_or(PlaceError::NoSuchStorage)?;
    let path = folder.join(file_name(context, &snippet.content));
    let body = context.secrets.get(&snippet.content).map_err(unavailable)?;
    // Proxmox makes the folder when it activates the storage; making it here could hide a missing mount.
    let write = move || match fs::read(&path) {
        Ok(held) if held == body => Ok(()),
        _ => fs::metadata(folder).and_then(|_| write_private(&path, &body)),
    };
    context.storages.visit(&snippet.storage, write).await.map_err(PlaceError::Unavailable)
}

/// Places the wanted snippets, and removes those of ours that are neither wanted nor in any VM's config.
/// Returns one VM for each unwanted snippet that stays, with the version of its config.
pub async fn sync(
    context: &Context,
    wanted: &[pb::Snippet],
) -> anyhow::Result<BTreeMap<Vmid, u64>> {
    for snippet in wanted {
        if let Err(PlaceError::Unavailable(error)) = place(context, snippet).await {
            anyhow::bail!(error);
        }
    }
    let node = &context.node;
    let needed: BTreeSet<String> =
        wanted.iter().map(|snippet| file_name(context, &snippet.content)).collect();
    let (mut users, mut read_configs) = (BTreeMap::new(), false);
    for storage in node.storages()? {
        let Some(folder) = folder(context, &storage) else { continue };
        let listed = folder.clone();
        let names = context.storages.visit(&storage.id, move || file_names(&listed)).await;
        let mut names = names.map_err(anyhow::Error::msg)?;
        names.retain(|name| is_ours(context, name) && !needed.contains(name));
        if !names.is_empty() && !std::mem::replace(&mut read_configs, true) {
            // The rest of the cluster may have VMs that use a snippet on shared storage.
            anyhow::ensure!(node.members()?.quorate(), "{} has no quorum", node.name);
            for (vmid, listed) in node.vmlist()? {
                let Some((_, config)) = node.listed_config(vmid, &listed)? else { continue };
                let values = config.all_sections().filter_map(|values| values.get("cicustom"));
                let parts = values.flat_map(|value| value.split(','));
                let files = parts.map(|part| crate::pve::drive::file_name(part).to_owned());
                for file in files.filter(|file| is_ours(context, file) && !needed.contains(file)) {
                    users.insert(file, (vmid, listed.version));
                }
            }
        }
        names.retain(|name| !users.contains_key(name));
        let remove = move || names.iter().try_for_each(|name| fs::remove_file(folder.join(name)));
        context.storages.visit(&storage.id, remove).await.map_err(anyhow::Error::msg)?;
    }
    Ok(users.into_values().collect())
}
