//! An operator's config file: the coordinator's addresses, its CA, and the operator's certificate.

use std::path::{Path, PathBuf};

use drover_proto::{Certificate, Credentials, now_ms};

use crate::{Error, Result};

/// `DROVER_CONFIG`, or else `~/.config/drover/config.toml`. `None` without a home folder.
pub fn default_config_path() -> Option<PathBuf> {
    let from_env = std::env::var_os("DROVER_CONFIG").filter(|path| !path.is_empty());
    let in_home = || Some(std::env::home_dir()?.join(".config/drover/config.toml"));
    from_env.map(PathBuf::from).or_else(in_home)
}

/// Refuses an expired certificate, because the failed handshake would not say why.
pub fn load(path: &Path) -> Result<Credentials> {
    let credentials = Credentials::load(path).map_err(|it| Error::Config(format!("{it:#}")))?;
    match Certificate::from_pem(&credentials.certificate) {
        Ok(certificate) if certificate.expires_ms < now_ms() => {
            Err(Error::CertificateExpired(path.to_owned(), certificate.expires_ms))
        }
        _ => Ok(credentials),
    }
}
