//! Renews the certificate in a credentials file, an agent's or an operator's.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, fchown};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, anyhow};
use serde::Deserialize;
use tempfile::NamedTempFile;
use toml::Spanned;
use tonic::transport::Channel;

use crate::pb::renewal_client::RenewalClient;
use crate::{Certificate, Credentials, NewKey, files, pb};

/// Bounds the wait for the next check, since timers stand still while a machine is suspended.
const LONGEST_WAIT: Duration = Duration::from_secs(3600);
const SHORTEST_WAIT: Duration = Duration::from_millis(100);

pub struct Checked {
    /// The new certificate, which is in the file now.
    pub renewed: Option<Certificate>,
    /// When to check again.
    pub wait: Duration,
}

/// Renews if the coordinator finds it due, or `now`. The file holds a working pair at every moment.
pub async fn renew(channel: &Channel, path: &Path, now: bool) -> anyhow::Result<Checked> {
    let ask = async |request| {
        let reply = RenewalClient::new(channel.clone()).renew(request).await;
        reply.map(tonic::Response::into_inner)
    };
    let (held_pem, key) = (Credentials::load(path)?.certificate, NewKey::generate()?);
    let request = pb::RenewRequest { csr_pem: key.csr_pem, held_pem: held_pem.clone(), now };
    let mut reply = ask(request).await?;
    let mut renewed = None;
    if !reply.certificate_pem.is_empty() {
        renewed = Some(Certificate::from_pem(&reply.certificate_pem)?);
        replace_pair(path, &held_pem, &reply.certificate_pem, &key.key_pem)
            .with_context(|| format!("cannot write {}", path.display()))?;
        let held = pb::RenewRequest { held_pem: reply.certificate_pem, ..Default::default() };
        // If this confirmation is lost, the next check repeats it.
        reply = ask(held).await.unwrap_or_default();
    }
    let wait = Duration::from_millis(reply.due_in_ms).clamp(SHORTEST_WAIT, LONGEST_WAIT);
    Ok(Checked { renewed, wait })
}

/// False for a pipeline's secret: a pipe, a read-only mount, or a file without write permission.
pub fn is_renewable(path: &Path) -> bool {
    replacement_file(path).is_ok()
}

/// An empty file with the owner and mode of the one it is to replace, and where that one really is.
fn replacement_file(path: &Path) -> io::Result<(NamedTempFile, PathBuf)> {
    let path = fs::canonicalize(path)?;
    let old = fs::metadata(&path)?;
    // Root could write whatever the mode says, so check the mode itself.
    if !old.is_file() || old.permissions().readonly() {
        return Err(io::Error::new(io::ErrorKind::PermissionDenied, "it is read-only"));
    }
    File::options().write(true).open(&path)?;
    let new = NamedTempFile::new_in(path.parent().unwrap_or(&path))?;
    fchown(new.as_file(), Some(old.uid()), Some(old.gid()))?;
    new.as_file().set_permissions(old.permissions())?;
    Ok((new, path))
}

fn replace_pair(path: &Path, held: &str, certificate: &str, key: &str) -> anyhow::Result<()> {
    // Another command has renewed the certificate meanwhile, or a new join has replaced it.
    if Credentials::load(path)?.certificate != held {
        return Ok(());
    }
    let text = with_pair(files::read_text(path)?, certificate, key)?;
    let (mut new, path) = replacement_file(path)?;
    new.write_all(text.as_bytes())?;
    new.as_file().sync_all()?;
    new.persist(&path)?;
    Ok(File::open(path.parent().unwrap_or(&path))?.sync_all()?)
}

/// Leaves comments and all else as their owner wrote them.
fn with_pair(mut text: String, certificate: &str, key: &str) -> anyhow::Result<String> {
    #[derive(Deserialize)]
    struct Pair {
        certificate: Spanned<String>,
        key: Spanned<String>,
    }
    // The parser's full error would quote the key.
    let old: Pair = toml::from_str(&text).map_err(|error| anyhow!("{}", error.message()))?;
    let mut places = [(old.certificate.span(), certificate), (old.key.span(), key)];
    places.sort_by_key(|(span, _)| std::cmp::Reverse(span.start));
    for (span, value) in places {
        text.replace_range(span, &toml::Value::from(value).to_string());
    }
    Ok(text)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::{PermissionsExt, symlink};

    use super::*;

    const EDITED: &str = "\u{feff}# ours\r\nkey = \"\"\"\r\nk\"\"\"\r\naddresses = ['a:1'] # VPN\r\n\
                          ca = 'ca'\r\ncertificate = 'old'\r\n";

    #[test]
    fn only_the_pair_changes_in_a_file_that_was_edited_and_linked() {
        let dir = tempfile::tempdir().unwrap();
        let (file, link) = (dir.path().join("file"), dir.path().join("link"));
        fs::write(&file, EDITED).unwrap();
        fs::set_permissions(&file, fs::Permissions::from_mode(0o640)).unwrap();
        symlink(&file, &link).unwrap();

        replace_pair(&link, "old", "new\ncertificate\n", "new\nkey\n").unwrap();
        replace_pair(&link, "old", "late", "late").unwrap();
        let read = Credentials::load(&file).unwrap();
        assert_eq!((&*read.certificate, &*read.key), ("new\ncertificate\n", "new\nkey\n"));
        let text = fs::read_to_string(&file).unwrap();
        assert!(text.starts_with("# ours") && text.contains("['a:1'] # VPN"), "{text}");
        assert_eq!(fs::metadata(&file).unwrap().mode() & 0o777, 0o640);

        fs::set_permissions(&file, fs::Permissions::from_mode(0o400)).unwrap();
        assert!(!is_renewable(&link));
    }
}
