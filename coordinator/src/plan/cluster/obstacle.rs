//! Why a node cannot take a VM, however empty it is.

use drover_proto::pb;

use super::view::Node;
use crate::fleet::Span;
use crate::plan::model::{list, typo_or};

/// Reads as "{what} on pve2; it {detail}".
pub struct Obstacle<'a> {
    /// The heading under which a placement failure counts the node.
    pub cause: &'static str,
    pub place: &'a Span,
    /// The same for every node that has this obstacle.
    pub what: String,
    pub detail: String,
    pub hint: String,
    pub reason: pb::Reason,
}

pub type OrObstacle<'a, T> = Result<T, Obstacle<'a>>;

impl<'a> Obstacle<'a> {
    pub fn new(cause: &'static str, place: &'a Span, what: impl Into<String>) -> Self {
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
    pub fn missing(cause: &'static str, place: &'a Span, name: &str, known: &[&str]) -> Self {
        let otherwise = "use one of those, or choose other `nodes`";
        let otherwise =
            if known.is_empty() { "add it in Proxmox, or choose other `nodes`" } else { otherwise };
        Self::new(cause, place, format!("no {cause} `{name}`"))
            .detail(format!("has {}", list(known)))
            .hint(typo_or(name, known.iter().copied(), otherwise))
    }

    /// The error when all of `nodes` have this obstacle. `self` is the first node's.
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
pub fn usable_storage<'a>(
    node: &Node<'a>,
    id: &str,
    content: &'static str,
    place: &'a Span,
) -> OrObstacle<'a, &'a pb::Storage> {
    let suitable = || Vec::from_iter(node.storages_for(content).map(|it| it.id.as_str()));
    match node.storage(id) {
        None => Err(Obstacle::missing("storage", place, id, &suitable())),
        Some(storage) if !storage.holds(content) => {
            let what = if content == "images" { "VM disks" } else { content };
            let hint = if content == "images" || storage.file_based {
                format!("use one of those, or run `{}`", allow_content_command(storage, content))
            } else {
                "snippets need a storage that keeps files".to_owned()
            };
            Err(Obstacle::new("storage", place, format!("storage `{id}` takes no {what}"))
                .detail(format!("has {} for that", list(suitable())))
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
pub fn allow_content_command(storage: &pb::Storage, content: &str) -> String {
    let held = storage.content.iter().map(String::as_str).filter(|held| *held != "none");
    let all: Vec<_> = held.chain([content]).collect();
    format!("pvesm set {} --content {}", storage.id, all.join(","))
}
