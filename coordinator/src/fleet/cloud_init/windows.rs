//! User data for Cloudbase-Init, which reads no vendor data.
//!
//! Proxmox sends a Windows guest's password and keys in the metadata, so its user data can be
//! replaced. Of that, Cloudbase-Init uses only the hostname, which is added here.

use super::part::{Body, CONFIG, HANDLER, Part, SCRIPT, WindowsScript};
use super::{config, mime};
use crate::fleet::CloudInit;
use crate::fleet::read::values::{Checked, invalid};
use crate::fleet::text::quoted;

pub fn message(init: &CloudInit, parts: Vec<Part>, hostname: &str) -> Checked<String> {
    if !init.packages.is_empty() {
        let hint = "install them in a script; if `packages` is inherited, write `packages: null`";
        return Err(invalid("is for Windows, where Cloudbase-Init installs no `packages`", hint));
    }
    let is_read = |part: &&Part| [CONFIG, SCRIPT, HANDLER].contains(&part.content_type.as_str());
    if let Some(part) = parts.iter().find(|part| part.is_known() && !is_read(part)) {
        let kind = quoted(&part.content_type);
        let why =
            format!("is for Windows, where Cloudbase-Init would skip what has the type {kind}");
        return Err(invalid(
            why,
            "use scripts and cloud-configs, with `render: true` for variables",
        ));
    }
    let configs = parts.iter().filter(|part| part.content_type == CONFIG).filter_map(Part::text);
    if configs.filter_map(|it| config::parse(it).ok()).any(|it| it.get("set_hostname").is_some()) {
        let why = "sets `set_hostname`, so the guest would reboot between two names for ever";
        return Err(invalid(why, "remove it: the guest takes the VM's `name`"));
    }
    // First: a rename reboots the guest and starts the parts over, so any before it would run twice.
    let rename = Part::new(CONFIG, format!("#cloud-config\nhostname: \"{hostname}\"\n"));
    let parts: Vec<_> =
        [rename].into_iter().chain(parts.into_iter().zip(1..).map(as_file)).collect();
    Ok(mime::write(&parts))
}

/// Cloudbase-Init saves a script under its name, and runs it by its suffix or else its first line.
fn as_file((part, number): (Part, u32)) -> Part {
    let Some(text) = part.text().filter(|_| part.content_type == SCRIPT) else { return part };
    let name = match (part.windows_script(), &part.filename) {
        (Some(WindowsScript::PowerShell), _) => format!("user-data-{number}.ps1"),
        (Some(WindowsScript::Batch), _) => format!("user-data-{number}.cmd"),
        (None, Some(name)) => name.clone(),
        _ => format!("user-data-{number}"),
    };
    let text = match name.to_ascii_lowercase().rsplit_once('.') {
        // Windows PowerShell reads a file without a byte-order mark in the local code page.
        Some((_, "ps1")) if !text.is_ascii() => format!("\u{FEFF}{text}"),
        // `cmd` misses labels in a file with Unix line endings.
        Some((_, "cmd")) => text.replace('\n', "\r\n"),
        _ => text.to_owned(),
    };
    Part { filename: Some(name), body: Body::Text(text), ..part }
}
