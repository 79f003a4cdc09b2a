//! The coordinator as its own certificate authority.

use std::fs;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use drover_proto::files::write_private;
use drover_proto::{BACKDATED_MS, Certificate, Credentials, Identity, SERVER_NAME, new_key_pair};
use rcgen::{
    BasicConstraints, CertificateParams, CertificateSigningRequestParams, DnType,
    ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair, KeyUsagePurpose, SanType,
};
use ring::rand::{SystemRandom, generate};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::server::{NoServerSessionStorage, WebPkiClientVerifier};
use rustls::{RootCertStore, ServerConfig};
use serde::{Deserialize, Deserializer, de};
use time::{Duration, OffsetDateTime};
use tokio_rustls::TlsAcceptor;

pub const CA_FILE: &str = "ca.pem";
pub const KEY_FILE: &str = "ca.key";
const CA_LIFE: Duration = Duration::days(30 * 365);
/// Agents of release 0.1 do not renew, so they get this.
pub const MAX_LIFE: Duration = Duration::days(5 * 365);
/// Certificates count in whole seconds, and renewal is due after a third of the lifetime.
const MIN_LIFE: Duration = Duration::seconds(3);

/// The `[certificates]` table of the coordinator's settings.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Lifetimes {
    #[serde(deserialize_with = "lifetime")]
    pub node: Duration,
    #[serde(deserialize_with = "lifetime")]
    pub operator: Duration,
    #[serde(deserialize_with = "lifetime")]
    pub coordinator: Duration,
}

impl Default for Lifetimes {
    fn default() -> Self {
        let days = Duration::days;
        Self { node: days(90), operator: days(365), coordinator: days(90) }
    }
}

fn lifetime<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Duration, D::Error> {
    let value = toml::Value::deserialize(deserializer)?;
    (value.as_str().and_then(|text| text.parse::<jiff::Span>().ok()))
        .and_then(|span| span.to_duration(jiff::SpanRelativeTo::days_are_24_hours()).ok())
        .map(|life| Duration::seconds(life.as_secs()))
        .filter(|life| (MIN_LIFE..=MAX_LIFE).contains(life))
        .ok_or_else(|| {
            de::Error::custom(format!(
                "{value} is not a lifetime from 3s to 1825d, such as \"12h\" or \"90d\""
            ))
        })
}

pub fn random<const N: usize>() -> Result<[u8; N]> {
    let bytes = generate(&SystemRandom::new());
    Ok(bytes.map_err(|_| anyhow!("the system gives no random numbers"))?.expose())
}

pub struct Authority {
    certificate: String,
    issuer: Issuer<'static, KeyPair>,
}

pub struct Issued {
    pub pem: String,
    pub certificate: Certificate,
}

fn params(name: &str, life: Duration) -> CertificateParams {
    let (mut params, now) = (CertificateParams::default(), OffsetDateTime::now_utc());
    params.distinguished_name.push(DnType::CommonName, name);
    params.not_before = now - Duration::milliseconds(BACKDATED_MS);
    params.not_after = now + life;
    params
}

fn client_params(identity: &Identity, life: Duration) -> Result<CertificateParams> {
    let mut params = params("drover client", life);
    params.subject_alt_names = vec![SanType::URI(identity.uri().try_into()?)];
    params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ClientAuth];
    Ok(params)
}

impl Authority {
    pub fn create(dir: &Path) -> Result<Self> {
        let (key, mut params) = (new_key_pair()?, params("drover CA", CA_LIFE));
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        write_private(&dir.join(KEY_FILE), key.serialize_pem().as_bytes())?;
        write_private(&dir.join(CA_FILE), params.self_signed(&key)?.pem().as_bytes())?;
        Self::load(dir)
    }

    pub fn load(dir: &Path) -> Result<Self> {
        let load = || {
            let certificate = fs::read_to_string(dir.join(CA_FILE))?;
            let key = KeyPair::from_pem(&fs::read_to_string(dir.join(KEY_FILE))?)?;
            anyhow::Ok(Self { issuer: Issuer::from_ca_cert_pem(&certificate, key)?, certificate })
        };
        load().with_context(|| format!("cannot read {CA_FILE} and {KEY_FILE} in {}", dir.display()))
    }

    pub fn certificate(&self) -> Result<Certificate> {
        Certificate::from_pem(&self.certificate)
    }

    /// The server's side of TLS, with a new key and certificate that are never stored.
    pub fn server_tls(&self, life: Duration) -> Result<(TlsAcceptor, Certificate)> {
        let (key, mut params) = (new_key_pair()?, params("drover coordinator", life));
        params.subject_alt_names = vec![SanType::DnsName(SERVER_NAME.try_into()?)];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        let own = params.signed_by(&key, &self.issuer)?;

        let mut roots = RootCertStore::empty();
        roots.add(CertificateDer::from_pem_slice(self.certificate.as_bytes())?)?;
        #[expect(deprecated, reason = "ring is our one provider")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let clients = WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone());
        let mut config = ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()?
            .with_client_cert_verifier(clients.build()?)
            .with_single_cert(vec![own.der().clone()], key.into())?;
        config.alpn_protocols = vec![b"h2".to_vec()];
        // A resumed session would skip the check of the client's expiry.
        config.session_storage = Arc::new(NoServerSessionStorage {});
        Ok((Arc::new(config).into(), Certificate::from_pem(&own.pem())?))
    }

    /// A key and certificate for a join token, or for use on this machine.
    pub fn credentials(
        &self,
        identity: &Identity,
        life: Duration,
        addresses: &[String],
    ) -> Result<Credentials> {
        let key = new_key_pair()?;
        Ok(Credentials {
            addresses: addresses.to_vec(),
            ca: self.certificate.clone(),
            certificate: client_params(identity, life)?.signed_by(&key, &self.issuer)?.pem(),
            key: key.serialize_pem(),
        })
    }

    /// Only the key is taken from the request; what the certificate says is decided here.
    pub fn sign(
        &self,
        identity: &Identity,
        lineage: Option<&str>,
        life: Duration,
        csr_pem: &str,
    ) -> Result<Issued, tonic::Status> {
        let sign = || {
            let request = CertificateSigningRequestParams::from_pem(csr_pem)?;
            let mut params = client_params(identity, life)?;
            if let Some(lineage) = lineage {
                params.distinguished_name.push(DnType::OrganizationalUnitName, lineage);
            }
            let pem = params.signed_by(&request.public_key, &self.issuer)?.pem();
            anyhow::Ok(Issued { certificate: Certificate::from_pem(&pem)?, pem })
        };
        sign().map_err(|error| tonic::Status::invalid_argument(error.to_string()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lifetime_has_a_unit_and_bounds() {
        let read = |value: &str| toml::from_str::<Lifetimes>(&format!("node = {value}"));
        assert_eq!(read("'3s'").unwrap().node, Duration::seconds(3));
        assert_eq!(read("'90d'").unwrap(), Lifetimes::default());
        for bad in ["90", "'90'", "'2s'", "'-1h'", "'1826d'", "'1y'", "''"] {
            assert!(read(bad).unwrap_err().to_string().contains("is not a lifetime"), "{bad}");
        }
    }
}
