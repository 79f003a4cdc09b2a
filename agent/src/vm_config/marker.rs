//! The marker: the line in a guest's notes that says which coordinator and order own it.

use std::fmt;

use drover_proto::{Vmid, pb};

const PREFIX: &str = "drover:v1 ";

/// Proxmox's limit on a description, in characters.
pub const MAX_DESCRIPTION: usize = 8192;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Marker {
    /// The fingerprint of the coordinator's CA.
    pub ca: String,
    pub vmid: Vmid,
    pub mark: pb::Mark,
}

impl fmt::Display for Marker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let pb::Mark { uid, fleet, name } = &self.mark;
        write!(f, "{PREFIX}ca={} fleet={fleet} name={name} vmid={} id={uid}", self.ca, self.vmid)
    }
}

impl Marker {
    fn parse(line: &str) -> Option<Self> {
        let fields = line.trim().strip_prefix(PREFIX)?;
        let field = |key: &str| {
            fields.split(' ').find_map(|field| field.strip_prefix(key)).map(str::to_owned)
        };
        let mark = pb::Mark { uid: field("id=")?, fleet: field("fleet=")?, name: field("name=")? };
        Some(Self { ca: field("ca=")?, vmid: field("vmid=")?.parse().ok()?, mark })
    }

    fn all(description: &str) -> impl Iterator<Item = Self> {
        description.lines().filter_map(Self::parse)
    }

    /// A hand-made clone inherits the line, but it names another VMID.
    pub fn find(description: &str, ca: &str, vmid: Vmid) -> Option<pb::Mark> {
        Self::all(description).find(|it| it.ca == ca && it.vmid == vmid).map(|it| it.mark)
    }

    /// The notes mark this VMID as the guest `uid` of the coordinator `ca`.
    pub fn names(description: &str, ca: &str, vmid: Vmid, uid: &str) -> bool {
        Self::find(description, ca, vmid).is_some_and(|mark| mark.uid == uid)
    }

    /// Another coordinator's marker for this very VMID.
    pub fn of_other(description: &str, ca: &str, vmid: Vmid) -> Option<Self> {
        Self::all(description).find(|it| it.ca != ca && it.vmid == vmid)
    }

    /// The id in a line that a hand-made clone has inherited.
    pub fn inherited(description: &str, ca: &str, vmid: Vmid) -> Option<String> {
        Self::all(description).find(|it| it.ca == ca && it.vmid != vmid).map(|it| it.mark.uid)
    }

    /// The text without any marker.
    pub fn strip(text: &str) -> String {
        let kept: Vec<&str> =
            text.lines().filter(|line| !line.trim().starts_with(PREFIX)).collect();
        kept.join("\n").trim_end().to_owned()
    }

    /// Some coordinator, this or another, has marked this very VMID.
    pub fn claims(description: &str, vmid: Vmid) -> bool {
        Self::all(description).any(|marker| marker.vmid == vmid)
    }

    /// The text with this marker as its last line and no other; the text is cut if both do not fit.
    pub fn added_to(&self, text: &str) -> String {
        let marker = self.to_string();
        let room = MAX_DESCRIPTION.saturating_sub(marker.len() + 2);
        let text: String = Self::strip(text).chars().take(room).collect();
        if text.is_empty() { marker } else { format!("{text}\n\n{marker}") }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn marker(vmid: u32) -> Marker {
        let mark = pb::Mark { uid: "ab".repeat(16), fleet: "prod".into(), name: "web-1".into() };
        Marker { ca: "c0ffee".into(), vmid: vmid.try_into().unwrap(), mark }
    }

    #[test]
    fn the_line_is_a_stored_format() {
        let line = "drover:v1 ca=c0ffee fleet=prod name=web-1 vmid=700 id=abababababababababababababababab";
        assert_eq!(marker(700).to_string(), line);
        assert_eq!(
            Marker::find(&format!("notes\n{line} \nmore"), "c0ffee", marker(700).vmid),
            Some(marker(700).mark)
        );
    }

    #[test]
    fn a_copy_or_another_coordinator_s_guest_is_not_ours() {
        let description = marker(700).added_to("");
        assert_eq!(Marker::find(&description, "c0ffee", marker(701).vmid), None);
        assert_eq!(Marker::find(&description, "decade", marker(700).vmid), None);
        assert_eq!(Marker::of_other(&description, "decade", marker(700).vmid), Some(marker(700)));
        assert_eq!(Marker::of_other(&description, "decade", marker(701).vmid), None);
        assert_eq!(Marker::of_other(&description, "c0ffee", marker(700).vmid), None);
    }

    #[test]
    fn a_clone_keeps_the_text_but_not_the_marker_of_its_source() {
        assert_eq!(
            marker(701).added_to(&marker(700).added_to("a\n\nb")),
            format!("a\n\nb\n\n{}", marker(701))
        );
        let long = marker(701).added_to(&"é".repeat(9000));
        assert!(
            long.chars().count() == MAX_DESCRIPTION && long.ends_with(&marker(701).to_string())
        );
    }
}
