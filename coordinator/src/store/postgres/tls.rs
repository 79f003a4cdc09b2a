//! TLS to PostgreSQL, checked as far as libpq would for the same `sslmode`.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, anyhow, bail, ensure};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls13_signature_with_raw_key};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme,
};
use tokio_postgres_rustls::MakeRustlsConnect;
use x509_parser::prelude::{ASN1Time, X509Certificate, X509Version};

/// Where Debian and its kin keep the CAs that the system trusts.
const SYSTEM_ROOTS: &str = "/etc/ssl/certs/ca-certificates.crt";

const VERSION_1: &str = "the server's certificate is X.509 version 1, whose issuer cannot be checked; \
    issue it again with a subjectAltName, or name that very certificate as sslrootcert";
const NO_ALT_NAME: &str = "the server's certificate has no subjectAltName to check its name by; \
    issue it again with one, or use sslmode=verify-ca";

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Check {
    /// Unless a root certificate is named, which asks for `Issuer`.
    #[default]
    Nothing,
    Issuer,
    IssuerAndName,
}

#[derive(Clone, Default)]
pub struct Tls {
    pub check: Check,
    pub roots: Option<PathBuf>,
    pub certificate: Option<PathBuf>,
    pub key: Option<PathBuf>,
}

fn certificates(path: &Path) -> anyhow::Result<Vec<CertificateDer<'static>>> {
    let read = CertificateDer::pem_file_iter(path).and_then(Iterator::collect::<Result<Vec<_>, _>>);
    let found = read.with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(!found.is_empty(), "{} holds no PEM certificate", path.display());
    Ok(found)
}

impl Tls {
    pub fn connector(&self) -> anyhow::Result<MakeRustlsConnect> {
        let path = match (&self.roots, self.check) {
            (Some(path), _) => Some(path.as_path()),
            (None, Check::Nothing) => None,
            // Anyone can get a public CA's signature on some other name.
            (None, Check::Issuer) => bail!("sslmode=verify-ca needs sslrootcert=FILE"),
            (None, Check::IssuerAndName) => Some(Path::new(SYSTEM_ROOTS)),
        };
        let roots = path.map(certificates).transpose()?.map(|certificates| {
            let mut anchors = RootCertStore::empty();
            anchors.add_parsable_certificates(certificates.clone());
            Roots { certificates, anchors }
        });
        #[expect(
            deprecated,
            reason = "ring has no post-quantum key exchange, but is our one provider"
        )]
        let provider = rustls::crypto::ring::default_provider();
        let algorithms = provider.signature_verification_algorithms;
        let verifier = Verifier { roots, name: self.check == Check::IssuerAndName, algorithms };
        let builder = ClientConfig::builder_with_provider(Arc::new(provider))
            .with_safe_default_protocol_versions()?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(verifier));
        Ok(MakeRustlsConnect::new(match (&self.certificate, &self.key) {
            (None, None) => builder.with_no_client_auth(),
            (Some(certificate), Some(key)) => {
                let unreadable = |_| anyhow!("cannot read a PEM key from {}", key.display());
                let key = PrivateKeyDer::from_pem_file(key).map_err(unreadable)?;
                builder.with_client_auth_cert(certificates(certificate)?, key)?
            }
            _ => bail!("give both sslcert and sslkey, or neither"),
        }))
    }
}

/// rustls itself reads only version 3, and many a database has an older certificate.
fn fields<'a>(certificate: &'a CertificateDer) -> Result<X509Certificate<'a>, Error> {
    Ok(x509_parser::parse_x509_certificate(certificate).map_err(unreadable)?.1)
}

fn unreadable<T>(_: T) -> Error {
    CertificateError::BadEncoding.into()
}

#[derive(Debug)]
struct Roots {
    certificates: Vec<CertificateDer<'static>>,
    anchors: RootCertStore,
}

#[derive(Debug)]
struct Verifier {
    roots: Option<Roots>,
    name: bool,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let Some(roots) = &self.roots else { return Ok(ServerCertVerified::assertion()) };
        let fields = fields(certificate)?;
        let parse_version_3 = || {
            if fields.version() == X509Version::V1 {
                return Err(Error::General(VERSION_1.to_owned()));
            }
            ParsedCertificate::try_from(certificate)
        };
        if roots.certificates.iter().any(|root| root == certificate) {
            // A self-signed one that is named as the root is its own proof, whatever it says of being a CA.
            let now = ASN1Time::from_timestamp(now.as_secs().cast_signed()).map_err(unreadable)?;
            if !fields.validity().is_valid_at(now) {
                return Err(CertificateError::Expired.into());
            }
        } else {
            let (parsed, all) = (parse_version_3()?, self.algorithms.all);
            verify_server_cert_signed_by_trust_anchor(&parsed, &roots.anchors, chain, now, all)?;
        }
        if self.name && fields.subject_alternative_name().is_ok_and(|names| names.is_none()) {
            return Err(Error::General(NO_ALT_NAME.to_owned()));
        }
        if self.name {
            verify_server_name(&parse_version_3()?, name)?;
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let key = fields(certificate)?.public_key().subject_public_key.data.to_vec();
        let schemes = self.algorithms.mapping.iter().filter(|(scheme, _)| *scheme == signed.scheme);
        let mut algorithms = schemes.flat_map(|(_, algorithms)| *algorithms);
        algorithms
            .any(|it| it.verify_signature(&key, message, signed.signature()).is_ok())
            .then(HandshakeSignatureValid::assertion)
            .ok_or(CertificateError::BadSignature.into())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let key = fields(certificate)?.public_key().raw.to_vec().into();
        verify_tls13_signature_with_raw_key(message, &key, signed, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
