//! What one of the coordinator's certificates says, and asking for a new one.

use anyhow::Context;
use rcgen::{CertificateParams, KeyPair};
use ring::digest;

use crate::Identity;

/// Certificates begin this long before they are issued, because a node's clock may be behind.
pub const BACKDATED_MS: i64 = 86_400_000;

#[derive(Clone, Debug)]
pub struct Certificate {
    /// Unset in the CA's certificate and the coordinator's.
    pub identity: Option<Identity>,
    /// What it shares with the certificates it was renewed from, so that all are revoked as one.
    /// Unset in a node's first certificate, and in those of the first operator.
    pub lineage: Option<String>,
    /// SHA-256.
    pub fingerprint: String,
    pub serial: String,
    pub issued_ms: i64,
    pub expires_ms: i64,
}

impl Certificate {
    /// Verifies nothing; that is for TLS.
    pub fn from_der(der: &[u8]) -> Option<Self> {
        let (_, certificate) = x509_parser::parse_x509_certificate(der).ok()?;
        let unit = certificate.subject().iter_organizational_unit().next();
        Some(Self {
            identity: Identity::from_certificate(der),
            lineage: unit.map(|unit| unit.as_str().map(str::to_owned)).transpose().ok()?,
            fingerprint: hex::encode(digest::digest(&digest::SHA256, der)),
            serial: hex::encode(certificate.raw_serial()),
            issued_ms: certificate.validity().not_before.timestamp() * 1000 + BACKDATED_MS,
            expires_ms: certificate.validity().not_after.timestamp() * 1000,
        })
    }

    pub fn from_pem(pem: &str) -> anyhow::Result<Self> {
        Self::from_der(&super::credentials::der(pem)?).context("not a certificate")
    }

    /// After a third of its lifetime, so that its holder may be offline for the other two.
    pub fn renewal_due_ms(&self) -> i64 {
        self.issued_ms + self.life_ms() / 3
    }

    pub fn life_ms(&self) -> i64 {
        self.expires_ms - self.issued_ms
    }
}

/// Whether to warn that a certificate with this lifetime expires soon.
pub fn is_near_its_end(left_ms: i64, life_ms: i64) -> bool {
    const SIXTY_DAYS_MS: i64 = 60 * 86_400_000;
    left_ms < (life_ms / 3).min(SIXTY_DAYS_MS)
}

/// P-256, whose handshakes cost a fraction of P-384's. A thousand agents may return at once.
pub fn new_key_pair() -> Result<KeyPair, rcgen::Error> {
    KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)
}

/// A key that stays where it is made, and the request to certify it.
pub struct NewKey {
    pub key_pem: String,
    pub csr_pem: String,
}

impl NewKey {
    pub fn generate() -> anyhow::Result<Self> {
        let key = new_key_pair()?;
        let csr_pem = CertificateParams::default().serialize_request(&key)?.pem()?;
        Ok(Self { key_pem: key.serialize_pem(), csr_pem })
    }
}
