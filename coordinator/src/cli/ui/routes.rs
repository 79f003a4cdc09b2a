//! The page's URLs, and what each needs from the mirror and the coordinator.

use std::sync::Arc;

use axum::http::{StatusCode, header};
use axum::response::Response;
use axum::routing::get;
use axum::{Router, middleware};
use drover_client::Health;
use drover_proto::pb;
use prost::Message;
use serde::Deserialize;
use sha2::{Digest, Sha256};

use super::auth::{self, Auth};
use super::mirror::Mirror;
use super::pages::{self, ROWS};
use super::request::{PageRequest, Parameters, ShowsNodes};

/// How many commands the list of applies shows.
const COMMANDS: u32 = 100;
/// As far back as the history of a fleet goes.
const ALL_COMMANDS: u32 = 1000;

const SCRIPT: &str = "text/javascript; charset=utf-8";
const ASSETS: [(&str, &str, &str); 5] = [
    ("page.css", "text/css; charset=utf-8", include_str!("assets/page.css")),
    ("live.js", SCRIPT, include_str!("assets/live.js")),
    ("patch.js", SCRIPT, include_str!("assets/patch.js")),
    ("vendor/idiomorph.js", SCRIPT, include_str!("assets/vendor/idiomorph.js")),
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

async fn commands(req: &PageRequest, fleet: &str, limit: u32) -> pages::Commands {
    pages::Commands { history: req.fetch(|client| client.history(fleet, limit)).await }
}

fn not_found(req: &PageRequest, text: String, is_final: bool) -> Response {
    req.respond(&pages::Notice::new(&req.state(), "Not found", text), is_final)
}

async fn overview(_: ShowsNodes, req: PageRequest) -> Response {
    let commands = commands(&req, "", 4).await;
    let is_final = commands.is_final();
    req.respond(&pages::Overview::new(&req.state(), commands), is_final)
}

async fn vms(req: PageRequest, Parameters(filter): Parameters<pages::Filter>) -> Response {
    req.respond(&pages::Vms::new(&req.state(), filter), true)
}

async fn nodes(_: ShowsNodes, req: PageRequest) -> Response {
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

async fn vm(
    mut req: PageRequest,
    Parameters(query): Parameters<PageQuery>,
) -> Result<Response, StatusCode> {
    let is_wanted = |vm: &&pb::VmStatus| vm.fleet == query.fleet && vm.name == query.name;
    let vm = req.state().watch.tracked.values().map(|it| &it.vm).find(is_wanted).cloned();
    let path = format!("{}/{}", query.fleet, query.name);
    let Some(vm) = vm else {
        return Ok(not_found(&req, format!("There is no VM {path}."), true));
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

async fn applies(req: PageRequest, Parameters(query): Parameters<PageQuery>) -> Response {
    let commands = commands(&req, &query.fleet, COMMANDS).await;
    let is_final = commands.is_final();
    req.respond(&pages::Applies::new(&req.state(), query.fleet, commands), is_final)
}

/// Without `at`, the latest command.
async fn apply(req: PageRequest, Parameters(query): Parameters<PageQuery>) -> Response {
    let entries = match commands(&req, &query.fleet, ALL_COMMANDS).await.history {
        Ok(entries) => entries,
        Err(why) => return not_found(&req, format!("There is no timeline: {why}."), false),
    };
    let Some(entry) = entries.iter().rfind(|entry| [0, entry.at_ms].contains(&query.at)) else {
        return not_found(
            &req,
            "There is no timeline: the history has no such command.".into(),
            true,
        );
    };
    match timeline(&req, entry, query.page).await {
        Ok(timeline) => req.respond(
            &pages::Apply::new(&req.state(), entry, &timeline, query.page),
            pages::has_ended(entry),
        ),
        Err(why) => not_found(&req, format!("There is no timeline: {why}."), false),
    }
}

/// With the lanes of one page, or of the last if there are fewer. It is empty if the VMs are gone.
async fn timeline(
    req: &PageRequest,
    entry: &pb::HistoryEntry,
    page: u32,
) -> pages::Fetched<pb::Timeline> {
    let of_page = async |page: u32| {
        let (fleet, skip) = (entry.fleet.clone(), page.saturating_sub(1).saturating_mul(ROWS));
        let request = pb::TimelinesRequest {
            fleet,
            at_ms: entry.at_ms,
            lanes: ROWS,
            skip,
            ..Default::default()
        };
        let timelines = req.fetch(|client| client.timelines(request)).await;
        timelines.map(|all| all.into_iter().next().unwrap_or_default())
    };
    match of_page(page).await? {
        beyond if beyond.lanes.is_empty() && beyond.vms > 0 => {
            of_page(beyond.vms.div_ceil(ROWS)).await
        }
        timeline => Ok(timeline),
    }
}
