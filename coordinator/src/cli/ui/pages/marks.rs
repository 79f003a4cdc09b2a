//! What sets a VM apart, beside its phase: a move, a hook, a bake, a broken rule, an expiry or drift.

use drover_proto::pb;

use super::widgets::{link, local_time};
use crate::cli::render::drift;
use crate::period::Period;

#[derive(Clone, Copy, PartialEq)]
pub enum Mark {
    Moving,
    Hook,
    Baking,
    BrokenRule,
    Drift,
    Away,
    Expiry,
}

impl Mark {
    pub const ALL: [Self; 7] = {
        use Mark::*;
        [Moving, Hook, Baking, BrokenRule, Drift, Away, Expiry]
    };

    /// Its value in the filter `with`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Moving => "move",
            Self::Hook => "hook",
            Self::Baking => "bake",
            Self::BrokenRule => "broken rule",
            Self::Drift => "drift",
            Self::Away => "home elsewhere",
            Self::Expiry => "expiry",
        }
    }

    pub fn is_on(self, vm: &pb::VmStatus) -> bool {
        match self {
            Self::Moving => vm.moving.is_some(),
            Self::Hook => vm.awaits_hook || !vm.hook_refusal.is_empty(),
            Self::Baking => vm.bakes,
            Self::BrokenRule => !vm.broken_rules.is_empty(),
            Self::Drift => !vm.drift.is_empty(),
            Self::Away => !vm.home.is_empty() && vm.home != vm.node,
            Self::Expiry => vm.expiry.is_some(),
        }
    }

    /// A few words for the VM's row, if it has this mark.
    pub fn words(self, vm: &pb::VmStatus) -> Option<String> {
        if !self.is_on(vm) {
            return None;
        }
        Some(match self {
            Self::Moving => route(vm.moving.as_ref()?),
            // Its `detail` names the hook.
            Self::Hook if vm.awaits_hook => return None,
            Self::Hook => vm.hook_refusal.clone(),
            Self::Baking => "bakes an image".into(),
            Self::BrokenRule => format!("breaks {}", vm.broken_rules.join(", ")),
            Self::Drift if drift::has_drifted(vm) => "has drifted".into(),
            Self::Drift => "owes a restart".into(),
            Self::Away => format!("away from {}", vm.home),
            Self::Expiry => format!("expires {}", expires(vm.expiry.as_ref()?)),
        })
    }

    /// To the list of the VMs that have it.
    pub fn link(self) -> String {
        link("vms", &[("with", self.name())])
    }
}

/// Such as `pve1 → pve2`.
pub fn route(moving: &pb::MoveStatus) -> String {
    let pb::MoveStatus { from, to, storage, recovers, .. } = moving;
    let from = if *recovers { &format!("{from} (lost)") } else { from };
    match storage.as_str() {
        "" => format!("{from} → {to}"),
        _ if from == to => format!("disks → {storage}"),
        _ => format!("{from} → {to}, on {storage}"),
    }
}

/// A date, and not the time left, so that a page at rest need not be sent again.
pub fn expires(expiry: &pb::ExpiryStatus) -> String {
    let when = match expiry.due_ms {
        0 => format!("{} after it is built", Period(expiry.seconds)),
        due_ms => local_time(due_ms),
    };
    if expiry.suspended.is_empty() { when } else { format!("{when} (suspended)") }
}
