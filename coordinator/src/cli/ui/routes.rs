//! The page's URLs, and what each needs from the mirror and the coordinator.

use std::sync::Arc;
use std::time::Instant;

use askama::Template;
use axum::extract::{FromRequestParts, Query};
use axum::http::request::Parts;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{Html, IntoResponse, Response};
use axum::routing::get;
use axum::{Router, middleware};
use drover_client::{Client, Error, Health};
use drover_proto::pb;
use parking_lot::MutexGuard;
use prost::Message;
use serde::Deserialize;
use sha2::{Digest, Sha256};

use super::auth::{self, Auth};
use super::mirror::{Mirror, State, with_timeout};
use super::pages::{self, Fetched, ROWS};

/// How many commands the list of applies shows.
const COMMANDS: u32 = 100;
/// As far back as the history of a fleet goes.
const ALL_COMMANDS: u32 = 1000;

const ASSETS: [(&str, &str, &str); 3] = [
    ("page.css", "text/css; charset=utf-8", include_str!("assets/page.css")),
    ("live.js", "text/javascript; charset=utf-8", include_str!("assets/live.js")),
    ("icon.svg", "image/svg+xml", include_str!("assets/icon.svg")),
];

pub fn router(auth: Auth, mirror: Arc<Mirror>) -> Router {
    let at = |name: &str| format!("{}{name}", auth.base);
    let mut router = Router::new()
        .route(&at(""), get(overview))
        .route(&at("vms"), get(vms))
        .route(&at("vm"), get(vm))
        .route(&at("nodes"), get(nodes))
        .route(&at("applies"), get(applies))
        .route(&at("apply"), get(apply));
    for (name, kind, text) in ASSETS {
        let asset = move || async move { ([(header::CONTENT_TYPE, kind)], text) };
        router = router.route(&at(name), get(asset));
    }
    router
        .fallback(|| async { (StatusCode::NOT_FOUND, "There is no such page.\n") })
        .layer(middleware::from_fn_with_state(Arc::new(auth), auth::middleware))
        .with_state(mirror)
}

/// A request for a page of which the browser has no current copy. Any other is answered with
/// 304, so an open page costs next to nothing while nothing happens.
struct PageRequest {
    mirror: Arc<Mirror>,
    client: Option<Client>,
    if_none_match: Option<HeaderValue>,
    etag: String,
}

impl FromRequestParts<Arc<Mirror>> for PageRequest {
    type Rejection = StatusCode;

    async fn from_request_parts(
        parts: &mut Parts,
        mirror: &Arc<Mirror>,
    ) -> Result<Self, StatusCode> {
        let mut state = mirror.0.lock();
        state.last_request = Instant::now();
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
    fn unless_cached(self, version: &str) -> Result<Self, StatusCode> {
        let etag = format!("\"{version}\"");
        if self.if_none_match.as_ref().is_some_and(|cached| cached.as_bytes() == etag.as_bytes()) {
            return Err(StatusCode::NOT_MODIFIED);
        }
        Ok(Self { etag, ..self })
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.mirror.0.lock()
    }

    async fn fetch<'a, T, F>(&'a self, call: impl FnOnce(&'a Client) -> F) -> Fetched<T>
    where
        F: Future<Output = Result<T, Error>>,
    {
        let client = self.client.as_ref().ok_or("the coordinator is unreachable")?;
        with_timeout(call(client)).await.map_err(|error| error.to_string())
    }

    /// The latest `limit` commands of a fleet, and the timelines that `request` asks for.
    async fn commands(
        &self,
        limit: u32,
        request: pb::TimelinesRequest,
    ) -> (Fetched<Vec<pb::HistoryEntry>>, Fetched<Vec<pb::Timeline>>) {
        let fleet = request.fleet.clone();
        let history = self.fetch(|client| client.history(&fleet, limit));
        tokio::join!(history, self.fetch(|client| client.timelines(request)))
    }

    /// A page that lacks something gets no ETag, so that it is requested again.
    fn respond(&self, page: &impl Template, is_complete: bool) -> Response {
        let etag = is_complete.then(|| [(header::ETAG, self.etag.clone())]);
        match page.render() {
            Ok(html) => (etag, Html(html)).into_response(),
            Err(error) => (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()).into_response(),
        }
    }
}

async fn overview(req: PageRequest) -> Response {
    let (history, timelines) = req.commands(4, pb::TimelinesRequest::default()).await;
    let is_complete = history.is_ok();
    let commands = pages::Commands { history, timelines: timelines.unwrap_or_default() };
    req.respond(&pages::Overview::new(&req.state(), commands), is_complete)
}

async fn vms(req: PageRequest, Query(filter): Query<pages::Filter>) -> Response {
    req.respond(&pages::Vms::new(&req.state(), filter), true)
}

async fn nodes(req: PageRequest) -> Response {
    req.respond(&pages::Nodes::new(&req.state()), true)
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct PageQuery {
    fleet: String,
    name: String,
    at: i64,
    page: u32,
}

async fn vm(mut req: PageRequest, Query(query): Query<PageQuery>) -> Result<Response, StatusCode> {
    let is_wanted = |vm: &&pb::VmStatus| vm.fleet == query.fleet && vm.name == query.name;
    let vm = req.state().watch.tracked.values().map(|it| &it.vm).find(is_wanted).cloned();
    let path = format!("{}/{}", query.fleet, query.name);
    let Some(vm) = vm else {
        let page = pages::NotFound::new(&req.state(), format!("There is no VM {path}."));
        return Ok(req.respond(&page, true));
    };
    // The ETag of an idle VM is its own, so that work on other VMs does not refetch its logs.
    if req.client.is_some() && Health::of(&vm) != Health::InProgress {
        req = req.unless_cached(&hex::encode(Sha256::digest(vm.encode_to_vec())))?;
    }
    let request = pb::TimelinesRequest { uid: vm.uid.clone(), lanes: 1, ..Default::default() };
    let (explained, logs, timelines) = tokio::join!(
        req.fetch(|client| client.explain(&path)),
        req.fetch(|client| client.logs(&path)),
        req.fetch(|client| client.timelines(request)),
    );
    let is_complete = explained.is_ok() && logs.is_ok();
    let (explained, timelines) = (explained.unwrap_or_default(), timelines.unwrap_or_default());
    let page = pages::Vm::new(&req.state(), &vm, &explained, logs, &timelines);
    Ok(req.respond(&page, is_complete))
}

async fn applies(req: PageRequest, Query(PageQuery { fleet, .. }): Query<PageQuery>) -> Response {
    let request = pb::TimelinesRequest { fleet: fleet.clone(), ..Default::default() };
    let (history, timelines) = req.commands(COMMANDS, request).await;
    let is_complete = history.is_ok();
    let commands = pages::Commands { history, timelines: timelines.unwrap_or_default() };
    req.respond(&pages::Applies::new(&req.state(), fleet, commands), is_complete)
}

async fn apply(req: PageRequest, Query(query): Query<PageQuery>) -> Response {
    let PageQuery { fleet, at: at_ms, page, .. } = query;
    let skip = page.saturating_sub(1).saturating_mul(ROWS);
    let request = pb::TimelinesRequest { fleet, at_ms, lanes: ROWS, skip, ..Default::default() };
    let (history, timelines) = req.commands(ALL_COMMANDS, request).await;
    let (state, is_complete) = (req.state(), history.is_ok() && timelines.is_ok());
    let why = match timelines.map(|timelines| timelines.into_iter().next()) {
        Ok(Some(timeline)) => {
            let entry = history.iter().flatten().find(|entry| entry.at_ms == timeline.at_ms);
            return req.respond(&pages::Apply::new(&state, entry, &timeline, page), is_complete);
        }
        Ok(None) => "its VMs are gone, or have had several commands since".to_owned(),
        Err(why) => why,
    };
    req.respond(&pages::NotFound::new(&state, format!("There is no timeline: {why}.")), is_complete)
}
