//! What each address needs from the mirror and the coordinator.

use std::sync::Arc;
use std::time::Instant;

use askama::Template;
use axum::extract::{FromRequestParts, Query};
use axum::http::request::Parts;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{Html, IntoResponse, Response};
use axum::routing::get;
use axum::{Router, middleware};
use drover_proto::pb;
use prost::Message;
use serde::Deserialize;
use sha2::{Digest, Sha256};
use tonic::{Code, Response as Answer, Status};

use super::feed::{Feed, Link, answer, cause};
use super::gate::{self, Gate};
use super::pages::{self, Asked, ROWS};

/// How many commands the list of them shows.
const COMMANDS: u32 = 100;
/// As far back as the history of a fleet goes.
const ALL_COMMANDS: u32 = 1000;

const ASSETS: [(&str, &str, &str); 3] = [
    ("page.css", "text/css; charset=utf-8", include_str!("assets/page.css")),
    ("live.js", "text/javascript; charset=utf-8", include_str!("assets/live.js")),
    ("icon.svg", "image/svg+xml", include_str!("assets/icon.svg")),
];

pub fn router(gate: Gate, feed: Arc<Feed>) -> Router {
    let at = |name: &str| format!("{}{name}", gate.base);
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
        .layer(middleware::from_fn_with_state(Arc::new(gate), gate::guard))
        .with_state(feed)
}

/// A request for a page that the browser does not hold as it is now. Any other is answered with
/// 304, so an open page costs next to nothing while nothing happens.
struct Visit {
    feed: Arc<Feed>,
    link: Option<Link>,
    held: Option<HeaderValue>,
    tag: String,
}

impl FromRequestParts<Arc<Feed>> for Visit {
    type Rejection = StatusCode;

    async fn from_request_parts(parts: &mut Parts, feed: &Arc<Feed>) -> Result<Self, StatusCode> {
        let mut picture = feed.picture();
        picture.looked_at = Instant::now();
        // While work goes on, times and rates change with no news.
        let clock = if picture.board.settled { 0 } else { picture.began.elapsed().as_secs() };
        let visit = Self {
            feed: feed.clone(),
            link: picture.link.clone().ok(),
            held: parts.headers.get(header::IF_NONE_MATCH).cloned(),
            tag: String::new(),
        };
        visit.unless_held(&format!("{}-{clock}", picture.version))
    }
}

impl Visit {
    fn unless_held(self, version: &str) -> Result<Self, StatusCode> {
        let tag = format!("\"{version}\"");
        if self.held.as_ref().is_some_and(|held| held.as_bytes() == tag.as_bytes()) {
            return Err(StatusCode::NOT_MODIFIED);
        }
        Ok(Self { tag, ..self })
    }

    async fn ask<T, F>(&self, call: impl FnOnce(Link) -> F) -> Asked<T>
    where
        F: Future<Output = Result<Answer<T>, Status>>,
    {
        let link = self.link.clone().ok_or("the coordinator is unreachable")?;
        answer(call(link)).await.map_err(|status| match status.code() {
            Code::Unimplemented => "the coordinator is of a release that keeps none".to_owned(),
            _ => cause(status),
        })
    }

    async fn timelines(&self, request: pb::TimelinesRequest) -> Asked<Vec<pb::Timeline>> {
        let reply = self.ask(|link| async move { link.monitor().timelines(request).await }).await;
        reply.map(|reply| reply.timelines)
    }

    async fn history(&self, fleet: &str, limit: u32) -> Asked<Vec<pb::HistoryEntry>> {
        let request = pb::HistoryRequest { fleet: fleet.to_owned(), limit };
        let reply = self.ask(|link| async move { link.operators().history(request).await }).await;
        reply.map(|reply| reply.entries)
    }

    /// A page that lacks something is not tagged, so that it is asked for again.
    fn show(&self, page: &impl Template, whole: bool) -> Response {
        let tag = whole.then(|| [(header::ETAG, self.tag.clone())]);
        match page.render() {
            Ok(html) => (tag, Html(html)).into_response(),
            Err(error) => (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()).into_response(),
        }
    }
}

async fn overview(visit: Visit) -> Response {
    let (history, timelines) =
        tokio::join!(visit.history("", 4), visit.timelines(pb::TimelinesRequest::default()));
    let whole = history.is_ok();
    let commands = pages::Commands::new(history, &timelines.unwrap_or_default());
    let page = pages::Overview::new(&visit.feed.picture(), commands);
    visit.show(&page, whole)
}

async fn vms(visit: Visit, Query(filter): Query<pages::Filter>) -> Response {
    let page = pages::Vms::new(&visit.feed.picture(), filter);
    visit.show(&page, true)
}

async fn nodes(visit: Visit) -> Response {
    let page = pages::Nodes::new(&visit.feed.picture());
    visit.show(&page, true)
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Which {
    fleet: String,
    name: String,
    at: i64,
    page: u32,
}

async fn vm(mut visit: Visit, Query(which): Query<Which>) -> Result<Response, StatusCode> {
    let is_it = |vm: &&pb::VmStatus| vm.fleet == which.fleet && vm.name == which.name;
    let vm = visit.feed.picture().board.vms.values().map(|it| &it.vm).find(is_it).cloned();
    let path = format!("{}/{}", which.fleet, which.name);
    let Some(vm) = vm else {
        let page = pages::Absent::new(&visit.feed.picture(), format!("There is no VM {path}."));
        return Ok(visit.show(&page, true));
    };
    // Its node is not asked for the logs again because other VMs are busy.
    if visit.link.is_some() && !pages::is_busy(vm.phase()) {
        visit = visit.unless_held(&hex::encode(Sha256::digest(vm.encode_to_vec())))?;
    }
    let (one, other) = (pb::Target { path: path.clone() }, pb::Target { path });
    let request = pb::TimelinesRequest { uid: vm.uid.clone(), lanes: 1, ..Default::default() };
    let (explained, logs, timelines) = tokio::join!(
        visit.ask(|link| async move { link.operators().explain(one).await }),
        visit.ask(|link| async move { link.operators().logs(other).await }),
        visit.timelines(request),
    );
    let whole = explained.is_ok() && logs.is_ok();
    let (explained, timelines) = (explained.unwrap_or_default(), timelines.unwrap_or_default());
    let page = pages::Vm::new(&visit.feed.picture(), &vm, &explained, logs, &timelines);
    Ok(visit.show(&page, whole))
}

async fn applies(visit: Visit, Query(Which { fleet, .. }): Query<Which>) -> Response {
    let request = pb::TimelinesRequest { fleet: fleet.clone(), ..Default::default() };
    let (history, timelines) =
        tokio::join!(visit.history(&fleet, COMMANDS), visit.timelines(request));
    let whole = history.is_ok();
    let commands = pages::Commands::new(history, &timelines.unwrap_or_default());
    let page = pages::Applies::new(&visit.feed.picture(), fleet, commands);
    visit.show(&page, whole)
}

async fn apply(visit: Visit, Query(Which { fleet, at, page, .. }): Query<Which>) -> Response {
    let request = pb::TimelinesRequest {
        fleet: fleet.clone(),
        at_ms: at,
        lanes: ROWS,
        skip: page.saturating_sub(1).saturating_mul(ROWS),
        ..Default::default()
    };
    let (history, timelines) =
        tokio::join!(visit.history(&fleet, ALL_COMMANDS), visit.timelines(request));
    let (picture, whole) = (visit.feed.picture(), history.is_ok() && timelines.is_ok());
    let why = match timelines.map(|timelines| timelines.into_iter().next()) {
        Ok(Some(timeline)) => {
            let entry = history.iter().flatten().find(|entry| entry.at_ms == timeline.at_ms);
            return visit.show(&pages::Apply::new(&picture, entry, &timeline, page), whole);
        }
        Ok(None) => "its VMs are gone, or have had several commands since".to_owned(),
        Err(why) => why,
    };
    visit.show(&pages::Absent::new(&picture, format!("There is no timeline: {why}.")), whole)
}
