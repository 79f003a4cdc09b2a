//! Admits only the first browser to present the token. Loopback alone would admit every
//! user of the machine, and every site that the browser visits.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use axum::extract::{Request, State};
use axum::http::header::{self, HeaderName, HeaderValue};
use axum::http::uri::Authority;
use axum::http::{Method, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use ring::error::Unspecified;
use ring::rand::{SecureRandom, SystemRandom};
use sha2::{Digest, Sha256};

const COOKIE: &str = "drover=";
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
    connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'";
const HEADERS: [(&str, &str); 6] = [
    ("content-security-policy", POLICY),
    ("cache-control", "no-store"),
    ("referrer-policy", "no-referrer"),
    ("x-content-type-options", "nosniff"),
    ("cross-origin-resource-policy", "same-origin"),
    ("cross-origin-opener-policy", "same-origin"),
];

pub struct Auth {
    /// Every page is below this path. A browser sends a cookie to all ports of a host, and only the
    /// path keeps it from another user's server on loopback.
    pub base: String,
    token: String,
    token_used: AtomicBool,
    session: String,
}

impl Auth {
    pub fn new() -> Result<Self, Unspecified> {
        let random = |length: usize| {
            let mut bytes = vec![0; length];
            SystemRandom::new().fill(&mut bytes).map(|()| hex::encode(bytes))
        };
        let (base, token) = (format!("/{}/", random(8)?), random(16)?);
        Ok(Self { base, token, token_used: AtomicBool::new(false), session: random(32)? })
    }

    pub fn login_path(&self) -> String {
        format!("{}?token={}", self.base, self.token)
    }

    /// What to answer instead of the page, if anything.
    fn intercept(&self, request: &Request) -> Option<Response> {
        if !host_is_loopback(request) {
            let text = "This page answers only as 127.0.0.1 or localhost.\n";
            return Some((StatusCode::MISDIRECTED_REQUEST, text).into_response());
        }
        if request.method() != Method::GET {
            let (allow, text) = ([(header::ALLOW, "GET")], "This page is read-only.\n");
            return Some((StatusCode::METHOD_NOT_ALLOWED, allow, text).into_response());
        }
        let token = request.uri().query().and_then(|query| query.strip_prefix("token="));
        let admitted = self.has_cookie(request)
            || token.is_some_and(|token| {
                secrets_match(token, &self.token) && !self.token_used.swap(true, Ordering::Relaxed)
            });
        if !admitted {
            let text = "The link that `drover ui` prints works once, in one browser.\n\
                        Run `drover ui` again for a new one.\n";
            return Some((StatusCode::FORBIDDEN, text).into_response());
        }
        token.map(|_| self.set_cookie())
    }

    fn has_cookie(&self, request: &Request) -> bool {
        let lines = request.headers().get_all(header::COOKIE).into_iter();
        let cookies = lines.filter_map(|line| line.to_str().ok()).flat_map(|line| line.split(';'));
        let mut ours = cookies.filter_map(|cookie| cookie.trim().strip_prefix(COOKIE));
        ours.any(|value| secrets_match(value, &self.session))
    }

    /// Uses `Refresh`: a redirect would lose a strict cookie when the link was clicked in a web terminal.
    fn set_cookie(&self) -> Response {
        let Self { base, session, .. } = self;
        let cookie = format!("{COOKIE}{session}; Path={base}; HttpOnly; SameSite=Strict");
        let headers = [(header::SET_COOKIE, cookie), (header::REFRESH, format!("0; url={base}"))];
        (headers, "Opening drover.\n").into_response()
    }
}

/// A site that points its own name at 127.0.0.1 still sends that name. Any port will do, for `ssh -L`.
fn host_is_loopback(request: &Request) -> bool {
    let host = request.headers().get(header::HOST);
    let authority = host.and_then(|host| Authority::try_from(host.as_bytes()).ok());
    authority.is_some_and(|it| matches!(it.host(), "127.0.0.1" | "localhost" | "[::1]"))
}

/// Compares digests, so that the time it takes tells nothing of the secret.
fn secrets_match(given: &str, secret: &str) -> bool {
    Sha256::digest(given) == Sha256::digest(secret)
}

pub async fn middleware(State(auth): State<Arc<Auth>>, request: Request, next: Next) -> Response {
    let mut response = match auth.intercept(&request) {
        Some(response) => response,
        None => next.run(request).await,
    };
    for (name, value) in HEADERS {
        let (name, value) = (HeaderName::from_static(name), HeaderValue::from_static(value));
        response.headers_mut().insert(name, value);
    }
    response
}
