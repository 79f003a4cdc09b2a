//! The names that scripts match on, in JSON, metrics and the history. None may ever change.

use std::fmt;

use crate::pb::{Phase, Reason, Stage, act_request, action, finding, image_entry};

/// Gives an enum `name` and `Display`. A variant without a name here does not compile.
macro_rules! stable_names {
    ($type:ty { $($variant:ident $name:literal,)* }) => {
        impl $type {
            pub const fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }
        }

        impl fmt::Display for $type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(self.name())
            }
        }
    };
}

stable_names! { Reason {
    Unspecified "Unspecified", InvalidConfiguration "InvalidConfiguration",
    ImageUnavailable "ImageUnavailable", TaskFailed "TaskFailed", Locked "Locked",
    GuestTimeout "GuestTimeout", VmidTaken "VmidTaken", StorageFull "StorageFull",
    StorageUnavailable "StorageUnavailable", NoQuorum "NoQuorum", Stalled "Stalled",
    Cancelled "Cancelled", MarkerLost "MarkerLost", NotOurs "NotOurs", Protected "Protected",
    Halted "Halted", DependencyFailed "DependencyFailed", Unschedulable "Unschedulable",
    NotSupported "NotSupported", AgentError "AgentError", GuestFailed "GuestFailed",
    HookFailed "HookFailed",
    QuotaExceeded "QuotaExceeded",
}}

stable_names! { Phase {
    Unspecified "Unspecified", Pending "Pending", Provisioning "Provisioning", Ready "Ready",
    Stopped "Stopped", Updating "Updating", Deleting "Deleting", Failed "Failed", Missing "Missing",
    Unknown "Unknown",
}}

stable_names! { action::Kind {
    Unspecified "unspecified", Create "create", Delete "delete", Retry "retry", Amend "amend",
    Import "import", Replicate "replicate", Cancel "cancel", Change "change", Restart "restart",
    Replace "replace", Revert "revert", Start "start", Stop "stop", Adopt "adopt", Release "release", Move "move",
    Bake "bake",
}}

stable_names! { act_request::Verb {
    Unspecified "unspecified", Destroy "destroy", Retry "retry", Cancel "cancel", Replace "replace",
    Start "start", Stop "stop",
    Release "release",
    Restart "restart",
    ReplaceRolling "replace --rolling",
    Extend "extend",
}}

stable_names! { Stage {
    Waiting "waiting", Image "image", Clone "clone", Configure "configure", Stop "stop",
    Start "start",
    Ready "ready",
    Hook "hook",
}}

stable_names! { image_entry::Kind {
    Unspecified "unspecified", Stored "stored", Base "base", Replica "replica",
}}

stable_names! { finding::Level { Ok "ok", Warning "warning", Error "error", }}

#[cfg(test)]
mod tests {
    use super::*;

    fn names<T: TryFrom<i32> + fmt::Display>(count: i32) -> String {
        let variants = (0..count).filter_map(|number| T::try_from(number).ok());
        variants.map(|variant| variant.to_string()).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn released_names_keep_their_numbers() {
        assert_eq!(
            names::<Reason>(23),
            "Unspecified InvalidConfiguration ImageUnavailable TaskFailed Locked GuestTimeout \
             VmidTaken StorageFull StorageUnavailable NoQuorum Stalled Cancelled MarkerLost NotOurs \
             Protected Halted DependencyFailed Unschedulable NotSupported AgentError GuestFailed \
             HookFailed QuotaExceeded"
        );
        assert_eq!(
            names::<Phase>(10),
            "Unspecified Pending Provisioning Ready Stopped Updating Deleting Failed Missing Unknown"
        );
        assert_eq!(
            names::<action::Kind>(18),
            "unspecified create delete retry amend import replicate cancel change restart replace \
             revert start stop adopt release move bake"
        );
        assert_eq!(
            names::<act_request::Verb>(11),
            "unspecified destroy retry cancel replace start stop release restart replace --rolling extend"
        );
        assert_eq!(names::<Stage>(8), "waiting image clone configure stop start ready hook");
        assert_eq!(names::<image_entry::Kind>(4), "unspecified stored base replica");
        assert_eq!(names::<finding::Level>(3), "ok warning error");
    }
}
