//! What `qm create` and `qm set` both do to the options they are given.

use std::os::unix::fs::MetadataExt;

use anyhow::{Result, anyhow, bail};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_encode};

use super::{drive_options, drives};
use crate::files;
use crate::node::Node;
use crate::pve::args::{self, Args};
use crate::pve::config::{Config, Section};
use crate::pve::props::{Nic, Props, split_list};
use crate::pve::volume::Volume;
use crate::pve::{options, qemu};

/// The arguments with `--sshkeys FILE` replaced by the file's URL-encoded content.
pub fn read_key_file(args: &Args) -> Result<Args> {
    const ESCAPED: &AsciiSet =
        &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');
    let mut args = args.clone();
    if let Some(value) = args.0.get_mut("sshkeys") {
        let keys = std::fs::read(&*value)
            .map_err(|error| anyhow!("can't open '{value}' - {}", files::reason(&error)))?;
        if !String::from_utf8_lossy(&keys)
            .lines()
            .all(|line| line.trim().is_empty() || has_public_key(line))
        {
            bail!("SSH public key validation error");
        }
        *value = percent_encode(&keys, ESCAPED).to_string();
    }
    Ok(args)
}

/// Whether a key type is followed by a blob that starts with that type.
fn has_public_key(line: &str) -> bool {
    let words: Vec<&str> = line.split_whitespace().collect();
    words.windows(2).any(|pair| {
        let blob = STANDARD.decode(pair[1]).unwrap_or_default();
        blob.len() > 32 && blob[4..].starts_with(pair[0].as_bytes())
    })
}

/// The config options among the arguments, checked and in the form they are stored in.
pub fn from_args(node: &Node, args: &Args) -> Result<Section> {
    let mut settings = args.0.clone();
    settings.retain(|key, _| options::kind(key).is_some());
    if let Some(value) = settings.remove("cdrom") {
        let mut drive = Props::drive(&value);
        drive.set("media", "cdrom");
        settings.insert("ide2".to_owned(), drive.to_string());
    }
    for (key, value) in &mut settings {
        if key != "description" && value.contains('\n') {
            return Err(args::invalid(key, "property contains a line feed"));
        }
        match (key.as_str(), options::family(key)) {
            (_, "net") => *value = Nic::parse(value).print()?,
            ("vmgenid", _) if value == "1" => *value = files::uuid()?,
            ("hookscript", _) => check_hookscript(node, value)
                .map_err(|error| args::invalid(key, format!("{error:#}\n")))?,
            _ if options::is_drive(key) => {
                let drive = drive_options::parse(key, value)?;
                drives::check(node, key, &drive)?;
                *value = drive.to_string();
            }
            _ => {}
        }
    }
    Ok(settings)
}

pub fn check_hookscript(node: &Node, volid: &str) -> Result<()> {
    let script = Volume::parse(node, volid)?;
    match script.path().metadata() {
        _ if script.content != "snippets" => bail!("'{volid}' is not in the snippets directory"),
        Err(_) => bail!("script '{volid}' does not exist"),
        Ok(meta) if meta.mode() & 0o111 == 0 => bail!("script '{volid}' is not executable"),
        Ok(_) => Ok(()),
    }
}

pub fn sorted_tags(tags: &str) -> String {
    let tags: std::collections::BTreeSet<String> =
        split_list(tags).map(str::to_lowercase).collect();
    Vec::from_iter(tags).join(";")
}

/// The versioned `machine` that a Windows guest gets in place of none or a bare family.
pub fn pinned_machine(node: &Node, config: &Config) -> Option<String> {
    let mut machine = Props::parse(config.get("machine").unwrap_or_default(), &["type"]);
    let family = match machine.head.as_str() {
        _ if !config.is_windows() => return None,
        "" | "pc" => "pc-i440fx",
        "q35" => "pc-q35",
        _ => return None,
    };
    let release = qemu::release(node);
    machine.head = match release.last_revision(node) {
        0 => format!("{family}-{release}"),
        revision => format!("{family}-{release}+pve{revision}"),
    };
    say!("pinning machine type to '{}' for Windows guest OS", machine.head);
    Some(machine.to_string())
}
