//! The coordinator as its own certificate authority.

use std::fs;
use std::path::Path;

use anyhow::Context;
use drover_proto::files::write_private;
use drover_proto::{Credentials, Identity, SERVER_NAME};
use rcgen::{
    BasicConstraints, CertificateParams, CertificateSigningRequestParams, DnType,
    ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair, KeyUsagePurpose, SanType,
};
use sha2::{Digest, Sha256};
use time::{Duration, OffsetDateTime};
use tonic::transport::ServerTlsConfig;

pub const CA_FILE: &str = "ca.pem";
const KEY_FILE: &str = "ca.key";
const CA_LIFE: Duration = Duration::days(30 * 365);
pub const CERTIFICATE_LIFE: Duration = Duration::days(5 * 365);

pub struct Authority {
    certificate: String,
    issuer: Issuer<'static, KeyPair>,
}

pub struct Issued {
    pub pem: String,
    pub fingerprint: String,
    pub expires_ms: i64,
}

pub fn fingerprint(der: &[u8]) -> String {
    hex::encode(Sha256::digest(der))
}

fn params(name: &str, life: Duration) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, name);
    // A node's clock may be behind.
    params.not_before = OffsetDateTime::now_utc() - Duration::days(1);
    params.not_after = OffsetDateTime::now_utc() + life;
    params
}

fn client(identity: &Identity, life: Duration) -> anyhow::Result<CertificateParams> {
    let mut params = params("drover client", life);
    params.subject_alt_names = vec![SanType::URI(identity.uri().try_into()?)];
    params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ClientAuth];
    Ok(params)
}

impl Authority {
    pub fn create(dir: &Path) -> anyhow::Result<Self> {
        let (key, mut params) = (KeyPair::generate()?, params("drover CA", CA_LIFE));
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        write_private(&dir.join(KEY_FILE), key.serialize_pem().as_bytes())?;
        write_private(&dir.join(CA_FILE), params.self_signed(&key)?.pem().as_bytes())?;
        Self::load(dir)
    }

    pub fn load(dir: &Path) -> anyhow::Result<Self> {
        let load = || {
            let (certificate, key) =
                (fs::read_to_string(dir.join(CA_FILE))?, fs::read_to_string(dir.join(KEY_FILE))?);
            anyhow::Ok(Self {
                issuer: Issuer::from_ca_cert_pem(&certificate, KeyPair::from_pem(&key)?)?,
                certificate,
            })
        };
        load().with_context(|| format!("cannot read {CA_FILE} and {KEY_FILE} in {}", dir.display()))
    }

    /// With a certificate made for this run. A client without one of ours does not get past the handshake.
    pub fn server_tls(&self) -> anyhow::Result<ServerTlsConfig> {
        let (key, mut params) =
            (KeyPair::generate()?, params("drover coordinator", CERTIFICATE_LIFE));
        params.subject_alt_names = vec![SanType::DnsName(SERVER_NAME.try_into()?)];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        let identity = tonic::transport::Identity::from_pem(
            params.signed_by(&key, &self.issuer)?.pem(),
            key.serialize_pem(),
        );
        let ca = tonic::transport::Certificate::from_pem(&self.certificate);
        Ok(ServerTlsConfig::new()
            .identity(identity)
            .client_ca_root(ca)
            .timeout(std::time::Duration::from_secs(10)))
    }

    /// A key and certificate for an operator or a join token.
    pub fn credentials(
        &self,
        identity: &Identity,
        life: Duration,
        addresses: &[String],
    ) -> anyhow::Result<Credentials> {
        let key = KeyPair::generate()?;
        Ok(Credentials {
            addresses: addresses.to_vec(),
            ca: self.certificate.clone(),
            certificate: client(identity, life)?.signed_by(&key, &self.issuer)?.pem(),
            key: key.serialize_pem(),
        })
    }

    /// Only the key is taken from the request; what the certificate says is decided here.
    pub fn sign(&self, identity: &Identity, csr_pem: &str) -> anyhow::Result<Issued> {
        let (request, params) = (
            CertificateSigningRequestParams::from_pem(csr_pem)?,
            client(identity, CERTIFICATE_LIFE)?,
        );
        let certificate = params.signed_by(&request.public_key, &self.issuer)?;
        let expires_ms = params.not_after.unix_timestamp() * 1000;
        Ok(Issued {
            pem: certificate.pem(),
            fingerprint: fingerprint(certificate.der()),
            expires_ms,
        })
    }
}
