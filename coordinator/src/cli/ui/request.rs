//! What a route takes from a request: whether the browser's copy is current, and the address's parameters.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Instant;

use askama::Template;
use axum::extract::{FromRequestParts, Query};
use axum::http::request::Parts;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{Html, IntoResponse, Response};
use drover_client::{Client, Error};
use parking_lot::MutexGuard;
use serde::de::DeserializeOwned;

use super::mirror::{Mirror, State, with_timeout};
use super::pages::{Fetched, Notice};

/// A request for a page of which the browser has no current copy. Any other is answered with
/// 304, so an open page costs next to nothing while nothing happens.
pub struct PageRequest {
    mirror: Arc<Mirror>,
    pub client: Option<Client>,
    if_none_match: Option<HeaderValue>,
    etag: String,
}

impl FromRequestParts<Arc<Mirror>> for PageRequest {
    type Rejection = StatusCode;

    async fn from_request_parts(
        parts: &mut Parts,
        mirror: &Arc<Mirror>,
    ) -> Result<Self, StatusCode> {
        let state = mirror.0.lock();
        // While work goes on, times and rates change without an update.
        let clock = if state.watch.settled { 0 } else { state.started.elapsed().as_secs() };
        let req = Self {
            mirror: mirror.clone(),
            client: state.client.as_ref().ok().cloned(),
            if_none_match: parts.headers.get(header::IF_NONE_MATCH).cloned(),
            etag: String::new(),
        };
        req.unless_cached(&format!("{}-{clock}", state.version))
    }
}

impl PageRequest {
    pub fn unless_cached(self, version: &str) -> Result<Self, StatusCode> {
        let etag = format!("\"{version}\"");
        if self.if_none_match.as_ref().is_some_and(|cached| cached.as_bytes() == etag.as_bytes()) {
            return Err(StatusCode::NOT_MODIFIED);
        }
        Ok(Self { etag, ..self })
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.mirror.0.lock()
    }

    pub async fn fetch<'a, T, F>(&'a self, call: impl FnOnce(&'a Client) -> F) -> Fetched<T>
    where
        F: Future<Output = Result<T, Error>>,
    {
        let client = self.client.as_ref().ok_or("the coordinator is unreachable")?;
        with_timeout(call(client)).await.map_err(|error| error.to_string())
    }

    /// A page that lacks something, or may change with no update, gets no ETag, so that it is requested again.
    pub fn respond(&self, page: &impl Template, is_final: bool) -> Response {
        (is_final.then(|| [(header::ETAG, self.etag.clone())]), html(page)).into_response()
    }
}

/// Notes that someone looks at the nodes. It comes before a [`PageRequest`], which may end the request.
pub struct ShowsNodes;

impl FromRequestParts<Arc<Mirror>> for ShowsNodes {
    type Rejection = Infallible;

    async fn from_request_parts(_: &mut Parts, mirror: &Arc<Mirror>) -> Result<Self, Infallible> {
        mirror.0.lock().nodes_shown = Some(Instant::now());
        Ok(Self)
    }
}

/// The parameters in the address. If they cannot be read, a page says so in plain words.
pub struct Parameters<T>(pub T);

impl<T: DeserializeOwned> FromRequestParts<Arc<Mirror>> for Parameters<T> {
    type Rejection = Response;

    async fn from_request_parts(parts: &mut Parts, mirror: &Arc<Mirror>) -> Result<Self, Response> {
        if let Ok(Query(parameters)) = Query::try_from_uri(&parts.uri) {
            return Ok(Self(parameters));
        }
        let given = Query::<Vec<(String, String)>>::try_from_uri(&parts.uri).map(|it| it.0);
        let text = given.iter().flatten().find_map(|(name, value)| match name.as_str() {
            "page" if value.parse::<u32>().is_err() => {
                Some(format!("There is no page “{value}”. Pages have numbers, from 1."))
            }
            "at" if value.parse::<i64>().is_err() => {
                Some(format!("“{value}” is not the time of a command. Applies lists them."))
            }
            _ => None,
        });
        let text = text.unwrap_or_else(|| "This address gives one of its parameters twice.".into());
        let page = Notice::new(&mirror.0.lock(), "Bad address", text);
        Err((StatusCode::BAD_REQUEST, html(&page)).into_response())
    }
}

fn html(page: &impl Template) -> Response {
    match page.render() {
        Ok(html) => Html(html).into_response(),
        Err(error) => (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()).into_response(),
    }
}
