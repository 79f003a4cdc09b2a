//! What a bake does to its image, and the user data that has a guest do it.

use std::collections::BTreeSet;

use base64::prelude::{BASE64_STANDARD, Engine};
use drover_proto::Size;
use serde_json::json;

use crate::fleet::{Secret, is_guest_agent};

const GUEST_SCRIPT: &str = include_str!("guest.sh");
/// As in the script. It is in memory, so nothing there ends up in the image.
const FOLDER: &str = "/run/drover-bake";
/// cloud-init waits for a `bootcmd`, and the script for cloud-init.
const DETACH: &str = r#"mkdir -p -m 700 "$1" && printf %s "$2" >"$1/bake" &&
if [ -d /run/systemd/system ]; then systemd-run --no-block --unit=drover-bake /bin/sh "$1/bake"
else setsid /bin/sh "$1/bake" </dev/null >/dev/null 2>&1 & fi"#;
const NAMED_PACKAGES: usize = 3;

/// All that decides what a baked image holds, beside its source.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Recipe {
    pub packages: BTreeSet<String>,
    pub upgrade: bool,
    pub commands: Vec<Secret>,
    pub disk: Option<Size>,
}

impl Recipe {
    /// Baked images are known by a digest of this, so its form is a stored format.
    pub fn canonical_text(&self) -> Secret {
        let Self { packages, upgrade, commands, disk } = self;
        let commands = Vec::from_iter(commands.iter().map(Secret::expose));
        Secret::new(json!([packages, upgrade, commands, disk.map(|it| it.0)]).to_string())
    }

    pub fn installs_guest_agent(&self) -> bool {
        self.packages.iter().any(|it| is_guest_agent(it))
    }

    /// Such as `upgrades, jq, nginx, 2 commands`.
    pub fn summary(&self) -> String {
        let count = |number: usize, noun: &str| match number {
            0 => None,
            1 => Some(format!("1 {noun}")),
            _ => Some(format!("{number} {noun}s")),
        };
        let parts = (self.upgrade.then(|| "upgrades".to_owned()).into_iter())
            .chain(self.packages.iter().take(NAMED_PACKAGES).cloned())
            .chain(count(self.packages.len().saturating_sub(NAMED_PACKAGES), "more package"))
            .chain(count(self.commands.len(), "command"));
        Vec::from_iter(parts).join(", ")
    }

    /// It takes the place of Proxmox's, so that the guest gets no user, key or host name.
    pub fn user_data(&self) -> Secret {
        let file = |(command, number): (&Secret, u32)| {
            let content = BASE64_STANDARD.encode(format!("{}\n", command.expose()));
            json!({"path": format!("{FOLDER}/command-{number}"), "encoding": "b64", "content": content})
        };
        let mut config = json!({
            "users": [], "preserve_hostname": true, "ssh_genkeytypes": ["ed25519"],
            "package_upgrade": self.upgrade,
            "bootcmd": [["sh", "-c", DETACH, "sh", FOLDER, GUEST_SCRIPT]],
        });
        // cloud-init's schema takes neither list empty.
        if !self.packages.is_empty() {
            config["packages"] = json!(self.packages);
        }
        if !self.commands.is_empty() {
            config["write_files"] = self.commands.iter().zip(1..).map(file).collect();
        }
        Secret::new(format!("#cloud-config\n{config:#}\n"))
    }
}
