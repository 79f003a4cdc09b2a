//! The HTTP client, and its errors put in words that never include a URL's credentials.

use std::error::Error;
use std::path::Path;
use std::time::Duration;

use drover_proto::pb;
use reqwest::{Certificate, Client, ClientBuilder, RequestBuilder, Response, StatusCode, Url};

use super::error::{invalid, unavailable};
use super::{Result, Settings};

/// Follows redirects, and honours `http_proxy`, `https_proxy`, `all_proxy` and `no_proxy`.
#[derive(Clone)]
pub struct Http {
    client: Client,
    pub(super) retries: u8,
}

impl Http {
    pub fn new(settings: &Settings) -> Result<Self> {
        let silence = Duration::from_secs(settings.silence_seconds.max(1).into());
        let client = client(settings, |it| it.connect_timeout(silence).read_timeout(silence))?;
        Ok(Self { client, retries: settings.retries })
    }

    /// For a POST, which a redirect would turn into a GET that succeeds and does nothing.
    pub(crate) fn without_redirects(settings: &Settings) -> Result<Client> {
        client(settings, |it| it.redirect(reqwest::redirect::Policy::none()))
    }

    pub(super) fn get(&self, url: &Url) -> RequestBuilder {
        // Checksums and ranges are about the file as it is stored.
        self.client.get(url.clone()).header("accept-encoding", "identity")
    }
}

fn client(settings: &Settings, tune: impl Fn(ClientBuilder) -> ClientBuilder) -> Result<Client> {
    // Fails only when a provider is already installed.
    #[expect(deprecated, reason = "ring has no post-quantum key exchange, but is our one provider")]
    let _ = rustls::crypto::ring::default_provider().install_default();

    let private =
        settings.ca_file.as_deref().map(read_certificates).transpose()?.unwrap_or_default();
    // A referrer would pass a signed URL on to the next server.
    let builder = || {
        tune(
            Client::builder()
                .user_agent(concat!("drover/", env!("CARGO_PKG_VERSION")))
                .referer(false),
        )
    };
    builder()
        .tls_certs_merge(private.clone())
        .build()
        // A machine with no system certificates can still fetch over plain HTTP.
        .or_else(|_| builder().tls_certs_only(private).build())
        .map_err(|error| bad_ca(format!("cannot set up HTTPS: {}", cause(&error))))
}

fn read_certificates(path: &Path) -> Result<Vec<Certificate>> {
    let shown = path.display();
    let pem =
        std::fs::read(path).map_err(|error| bad_ca(format!("cannot read {shown}: {error}")))?;
    let certificates = Certificate::from_pem_bundle(&pem).ok().filter(|found| !found.is_empty());
    certificates.ok_or_else(|| bad_ca(format!("{shown} holds no PEM certificate")))
}

fn bad_ca(message: String) -> pb::Failure {
    let hint =
        "set `ca_file` under [images] in the coordinator's settings to a file of PEM certificates";
    invalid(message, hint)
}

/// A URL without its user, password and query, any of which may be a secret.
pub fn shown_url(url: &str) -> String {
    if let Some(url) = parse_http(url) {
        return url.origin().ascii_serialization() + url.path();
    }
    let after_user = url.rsplit('@').next().unwrap_or_default();
    after_user.split(['?', '#']).next().unwrap_or_default().escape_debug().to_string()
}

fn parse_http(url: &str) -> Option<Url> {
    Url::parse(url).ok().filter(|url| matches!(url.scheme(), "http" | "https"))
}

/// Why a request failed, or a stream of bytes ended early.
pub struct TransferError {
    pub failure: pb::Failure,
    /// Trying again may help.
    pub transient: bool,
}

impl From<pb::Failure> for TransferError {
    fn from(failure: pb::Failure) -> Self {
        Self { failure, transient: false }
    }
}

pub struct ImageUrl {
    pub url: Url,
    /// Without credentials, for messages.
    pub redacted: String,
}

impl ImageUrl {
    pub fn parse(text: &str) -> Result<Self> {
        let redacted = shown_url(text);
        let hint = "write it as https://HOST/PATH, with special characters percent-encoded";
        let not_http = || invalid(format!("`{redacted}` is not an http or https URL"), hint);
        Ok(Self { url: parse_http(text).ok_or_else(not_http)?, redacted })
    }

    pub fn unavailable(&self, why: &str, hint: &str) -> pb::Failure {
        unavailable(format!("cannot fetch {}: {why}", self.redacted), hint)
    }

    pub fn timed_out(&self, waited: Duration) -> pb::Failure {
        self.unavailable(&format!("no answer in {}s", waited.as_secs()), CHECK_NETWORK)
    }

    pub fn request_error(&self, error: reqwest::Error) -> TransferError {
        let error = error.without_url();
        let cause = cause(&error);
        let (why, hint, transient) = match cause.as_str() {
            _ if error.is_timeout() => ("the server went silent", CHECK_NETWORK, true),
            why if error.is_redirect() || error.is_builder() => (why, USE_DIRECT_LINK, false),
            why if why.contains("certificate") => (why, TRUST_THE_CA, false),
            why => (why, CHECK_NETWORK, true),
        };
        TransferError { failure: self.unavailable(why, hint), transient }
    }

    /// Accepts a response that carries the file or a part of it, and explains any other.
    pub fn accept(&self, response: Response) -> Result<Response, TransferError> {
        let status = response.status();
        let hint = match status.as_u16() {
            200 | 203 | 206 => return Ok(response),
            404 | 410 => {
                "check the URL; publishers remove dated builds, so a newer one may be needed"
            }
            401 | 403 => "check the URL's credentials, and that a signed link has not expired",
            407 => "put the proxy's user and password in the coordinator's proxy variables",
            408 | 429 | 500.. => "try again later, or use a mirror",
            _ => USE_DIRECT_LINK,
        };
        let failure = self.unavailable(&format!("the server answered {status}"), hint);
        Err(TransferError { failure, transient: matches!(status.as_u16(), 408 | 429 | 500..) })
    }

    pub async fn send(&self, request: RequestBuilder) -> Result<Response, TransferError> {
        self.accept(request.send().await.map_err(|error| self.request_error(error))?)
    }
}

const USE_DIRECT_LINK: &str = "use the direct link to the file";
const TRUST_THE_CA: &str =
    "for a private CA, set `ca_file` under [images] in the coordinator's settings";
const CHECK_NETWORK: &str =
    "check that the coordinator can reach the host, through `https_proxy` if it needs one";

/// The innermost error, which is the one that says what happened.
pub fn cause(error: &(dyn Error + 'static)) -> String {
    let chain = std::iter::successors(Some(error), |error| (*error).source());
    chain.last().unwrap_or(error).to_string()
}

/// Where a partial response begins, and the whole file's length.
pub fn content_range(response: &Response) -> Option<(u64, Option<u64>)> {
    let header = response.headers().get("content-range")?.to_str().ok()?;
    let (range, total) = header.strip_prefix("bytes ")?.split_once('/')?;
    let start = range.split_once('-')?.0.parse().ok()?;
    (response.status() == StatusCode::PARTIAL_CONTENT).then(|| (start, total.parse().ok()))
}
