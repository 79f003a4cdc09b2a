//! Why a node cannot take a VM, however empty it is.

use drover_proto::pb;

use super::view::Node;
use super::words::{list, typo_or};
use crate::fleet::Place;

/// Reads as "{what} on pve2; it {detail}".
pub struct Obstacle<'a> {
    /// What refusals count nodes by.
    pub cause: &'static str,
    pub place: &'a Place,
    /// The same for every node that has this obstacle.
    pub what: String,
    pub detail: String,
    pub hint: String,
    pub reason: pb::Reason,
}

impl<'a> Obstacle<'a> {
    pub fn new(cause: &'static str, place: &'a Place, what: impl Into<String>) -> Self {
        let reason = pb::Reason::InvalidConfiguration;
        Self { cause, place, what: what.into(), detail: String::new(), hint: String::new(), reason }
    }

    pub fn detail(self, detail: impl Into<String>) -> Self {
        Self { detail: detail.into(), ..self }
    }

    pub fn hint(self, hint: impl Into<String>) -> Self {
        Self { hint: hint.into(), ..self }
    }

    pub fn because(self, reason: pb::Reason) -> Self {
        Self { reason, ..self }
    }

    /// Something the file names and the node lacks.
    pub fn missing(cause: &'static str, place: &'a Place, name: &str, known: &[&str]) -> Self {
        let otherwise = "use one of those, or choose other `nodes`";
        let otherwise =
            if known.is_empty() { "add it in Proxmox, or choose other `nodes`" } else { otherwise };
        Self::new(cause, place, format!("no {cause} `{name}`"))
            .detail(format!("has {}", list(known)))
            .hint(typo_or(name, known.iter().copied(), otherwise))
    }

    /// The error for when all of `nodes` have it; `self` is that of the first.
    pub fn problem(&self, nodes: &[&str]) -> pb::Problem {
        let detail = match nodes {
            _ if self.detail.is_empty() => String::new(),
            [first, _, ..] => format!("; {first} {}", self.detail),
            _ => format!("; it {}", self.detail),
        };
        let message = format!("{} on {}{detail}", self.what, list(nodes));
        self.place.problem(message).because(self.reason).hint(&self.hint)
    }
}

/// The storage `id` of a node, if it can take `images` or `snippets` now.
pub fn storage_for<'a>(
    node: &Node<'a>,
    id: &str,
    content: &'static str,
    place: &'a Place,
) -> Result<&'a pb::Storage, Obstacle<'a>> {
    let fit = || node.storages_for(content).map(|storage| storage.id.as_str()).collect::<Vec<_>>();
    match node.storage(id) {
        None => Err(Obstacle::missing("storage", place, id, &fit())),
        Some(storage) if !storage.holds(content) => {
            let what = if content == "images" { "VM disks" } else { content };
            let hint = if content == "images" || storage.file_based {
                format!("use one of those, or run `{}`", allow(storage, content))
            } else {
                "snippets need a storage that keeps files".to_owned()
            };
            Err(Obstacle::new("storage", place, format!("storage `{id}` takes no {what}"))
                .detail(format!("has {} for that", list(fit())))
                .hint(hint))
        }
        Some(storage) if !storage.trouble.is_empty() => {
            Err(Obstacle::new("storage", place, format!("storage `{id}` cannot be used"))
                .detail(format!("says: {}", storage.trouble))
                .hint("see `pvesm status` there")
                .because(pb::Reason::StorageUnavailable))
        }
        Some(storage) => Ok(storage),
    }
}

/// The command that adds one kind of content to a storage and keeps the others.
pub fn allow(storage: &pb::Storage, content: &str) -> String {
    let held = storage.content.iter().map(String::as_str).filter(|held| *held != "none");
    let all: Vec<_> = held.chain([content]).collect();
    format!("pvesm set {} --content {}", storage.id, all.join(","))
}
