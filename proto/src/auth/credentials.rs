//! What a client needs to reach the coordinator over mTLS, as one file or as a join token.

mod leader;

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, anyhow};
use base64::Engine;
use base64::engine::general_purpose::{STANDARD, URL_SAFE_NO_PAD};
use prost::Message;
use ring::digest;
use serde::{Deserialize, Serialize};
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Endpoint, Identity};

use crate::{files, pb};

/// The name in every coordinator's certificate. Trust rests on the CA, so addresses may change freely.
pub const SERVER_NAME: &str = "coordinator.drover.internal";

pub const MAX_MESSAGE_BYTES: usize = 64 << 20;

const TOKEN_PREFIX: &str = "drover1.";

#[derive(Clone, Serialize, Deserialize)]
pub struct Credentials {
    /// `HOST:PORT`, all tried at once.
    pub addresses: Vec<String>,
    pub ca: String,
    pub certificate: String,
    pub key: String,
}

impl Credentials {
    pub fn load(path: &Path) -> anyhow::Result<Self> {
        let text =
            files::read_text(path).with_context(|| format!("cannot read {}", path.display()))?;
        // The parser's full error would quote the file, private key and all.
        toml::from_str(&text)
            .map_err(|error| anyhow!("{} is damaged: {}", path.display(), error.message()))
    }

    pub fn save(&self, path: &Path) -> anyhow::Result<()> {
        files::write_private(path, toml::to_string(self)?.as_bytes())
            .with_context(|| format!("cannot write {}", path.display()))
    }

    /// Connects to whichever of the addresses leads.
    pub async fn connect(&self) -> anyhow::Result<Channel> {
        Ok(leader::find(self, Default::default()).await?.channel)
    }

    async fn connect_to(&self, address: &str, has_standby: bool) -> anyhow::Result<Channel> {
        // A frozen leader is given up as soon as a standby can have taken over.
        let (between_pings, ping_limit) = if has_standby { (2, 8) } else { (10, 20) };
        let tls = ClientTlsConfig::new()
            .domain_name(SERVER_NAME)
            .ca_certificate(Certificate::from_pem(&self.ca))
            .identity(Identity::from_pem(&self.certificate, &self.key))
            .timeout(Duration::from_secs(10));
        let endpoint = Endpoint::from_shared(format!("https://{address}"))?
            .tls_config(tls)?
            .connect_timeout(Duration::from_secs(10))
            .http2_keep_alive_interval(Duration::from_secs(between_pings))
            .keep_alive_timeout(Duration::from_secs(ping_limit))
            .initial_stream_window_size(4 << 20)
            .initial_connection_window_size(16 << 20);
        Ok(endpoint.connect().await?)
    }

    /// Tells this coordinator's markers from another's.
    pub fn ca_fingerprint(&self) -> anyhow::Result<String> {
        let mut fingerprint = hex::encode(digest::digest(&digest::SHA256, &der(&self.ca)?));
        fingerprint.truncate(16);
        Ok(fingerprint)
    }

    /// The join token: one word to paste on a node.
    pub fn to_token(&self) -> anyhow::Result<String> {
        let token = pb::JoinToken {
            addresses: self.addresses.clone(),
            ca_der: der(&self.ca)?,
            certificate_der: der(&self.certificate)?,
            key_der: der(&self.key)?,
        };
        Ok(format!("{TOKEN_PREFIX}{}", URL_SAFE_NO_PAD.encode(token.encode_to_vec())))
    }

    pub fn from_token(text: &str) -> anyhow::Result<Self> {
        // Terminals and mail wrap long lines.
        let text: String = text.split_whitespace().collect();
        let token = text
            .strip_prefix(TOKEN_PREFIX)
            .and_then(|encoded| URL_SAFE_NO_PAD.decode(encoded).ok())
            .and_then(|bytes| pb::JoinToken::decode(bytes.as_slice()).ok())
            .filter(|token| !token.key_der.is_empty())
            .context("this is not a whole join token; copy all that `drover token` prints, from `drover1.` on")?;
        Ok(Self {
            addresses: token.addresses,
            ca: pem("CERTIFICATE", &token.ca_der),
            certificate: pem("CERTIFICATE", &token.certificate_der),
            key: pem("PRIVATE KEY", &token.key_der),
        })
    }
}

pub(crate) fn der(pem: &str) -> anyhow::Result<Vec<u8>> {
    let (_, pem) = x509_parser::pem::parse_x509_pem(pem.as_bytes())
        .map_err(|_| anyhow!("not in PEM format"))?;
    Ok(pem.contents)
}

fn pem(label: &str, der: &[u8]) -> String {
    let lines: Vec<String> = der.chunks(48).map(|line| STANDARD.encode(line)).collect();
    format!("-----BEGIN {label}-----\n{}\n-----END {label}-----\n", lines.join("\n"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn token() -> (Credentials, String) {
        let credentials = Credentials {
            addresses: vec!["127.0.0.1:7443".into()],
            ca: pem("CERTIFICATE", &[1; 300]),
            certificate: pem("CERTIFICATE", &[2; 300]),
            key: pem("PRIVATE KEY", &[3; 48]),
        };
        let token = credentials.to_token().unwrap();
        (credentials, token)
    }

    #[test]
    fn a_token_survives_being_wrapped() {
        let (credentials, token) = token();
        let (head, tail) = token.split_at(70);
        let read = Credentials::from_token(&format!(" {head}\r\n{tail}\n")).unwrap();
        assert_eq!(toml::to_string(&read), toml::to_string(&credentials));
    }

    #[test]
    fn a_token_cut_anywhere_is_refused() {
        let (_, token) = token();
        assert!((0..token.len()).all(|length| Credentials::from_token(&token[..length]).is_err()));
    }
}
