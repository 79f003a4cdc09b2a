//! Health over gRPC, and `/healthz` and `/metrics` over plain HTTP for those without a certificate.

use std::sync::{Arc, Weak};

use anyhow::Context;
use axum::Router;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use tokio::net::TcpListener;
use tokio::sync::watch;
use tonic_health::ServingStatus;
use tonic_health::pb::health_server::HealthServer;
use tonic_health::server::{HealthReporter, HealthService};

use super::metrics;
use crate::server::data_dir::settings::MetricsSettings;
use crate::server::state::Coordinator;

type Leader = watch::Receiver<Weak<Coordinator>>;

/// Lasts as long as the process, through every change of leader.
pub struct Probes {
    leader: watch::Sender<Weak<Coordinator>>,
    not_serving: HealthReporter,
}

impl Probes {
    /// The probes report a standby until `lead` is called.
    pub async fn start(settings: &MetricsSettings) -> anyhow::Result<Self> {
        let probes = Self { leader: watch::Sender::default(), not_serving: HealthReporter::new() };
        probes.not_serving.set_service_status("", ServingStatus::NotServing).await;
        if let Some(listen) = settings.listen {
            let listener = TcpListener::bind(listen).await.with_context(|| {
                format!("cannot listen on {listen}; change `listen` under [metrics]")
            })?;
            tracing::info!("metrics at http://{}/metrics", listener.local_addr()?);
            let routes = Router::new()
                .route("/metrics", get(scrape))
                .route("/healthz", get(healthz))
                .fallback(async || (StatusCode::NOT_FOUND, "there are /metrics and /healthz\n"))
                .with_state(probes.leader.subscribe());
            tokio::spawn(axum::serve(listener, routes).into_future());
        }
        Ok(probes)
    }

    /// The probes report this leader until the result is dropped.
    #[must_use]
    pub fn lead(&self, coordinator: &Arc<Coordinator>) -> Leading {
        self.leader.send_replace(Arc::downgrade(coordinator));
        Leading(self.leader.clone())
    }

    /// For one period as leader or standby, in which the answer does not change.
    pub fn health(&self, leads: bool) -> HealthServer<HealthService> {
        let reporter = if leads { HealthReporter::new() } else { self.not_serving.clone() };
        HealthServer::new(HealthService::from_health_reporter(reporter))
    }
}

pub struct Leading(watch::Sender<Weak<Coordinator>>);

impl Drop for Leading {
    fn drop(&mut self) {
        self.0.send_replace(Weak::new());
    }
}

async fn scrape(State(leader): State<Leader>) -> Response {
    let coordinator = leader.borrow().upgrade();
    match tokio::task::spawn_blocking(move || metrics::scrape(coordinator.as_deref())).await {
        Ok(Ok(text)) => ([(header::CONTENT_TYPE, metrics::CONTENT_TYPE)], text).into_response(),
        _ => StatusCode::INTERNAL_SERVER_ERROR.into_response(),
    }
}

async fn healthz(State(leader): State<Leader>) -> (StatusCode, &'static str) {
    let coordinator = leader.borrow().upgrade();
    // Taking the lock shows that the leader is not stuck, as on a store that hangs.
    match tokio::task::spawn_blocking(move || coordinator.map(|it| drop(it.lock()))).await {
        Ok(Some(())) => (StatusCode::OK, "leader\n"),
        _ => (StatusCode::SERVICE_UNAVAILABLE, "standby\n"),
    }
}
