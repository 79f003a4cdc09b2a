//! Renews an operator's certificate when it is due, or warns in time when it cannot be.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use drover_proto::renewal::{is_renewable, renew};
use drover_proto::{Certificate, is_near_its_end, now_ms};
use parking_lot::Mutex;
use tokio::task::JoinSet;
use tonic::transport::Channel;

const RETRY_DELAY: Duration = Duration::from_secs(60);

/// What the user should be told about the certificate after connecting.
#[derive(Clone, Debug)]
pub struct RenewalNotice {
    /// What became of the renewal.
    pub outcome: RenewalOutcome,
    /// When the certificate that was in the config file expires.
    pub expires_ms: i64,
    /// Whether that is soon. Only then is a renewal that did not happen worth a notice.
    pub expires_soon: bool,
}

/// What became of a renewal that was due.
#[derive(Clone, Debug)]
pub enum RenewalOutcome {
    /// The config file has a new certificate, which copies of the file lack.
    Renewed,
    /// The config file cannot be written.
    ReadOnly,
    /// Renewing failed for this reason, and will be tried again.
    Failed(String),
}

/// Owns the one task that renews in the background, which ends with the last clone.
#[derive(Clone, Default)]
pub struct Renewer(Arc<Mutex<JoinSet<()>>>);

impl Renewer {
    /// Renews now if that is due, and later whenever it is. Never fails: `pem` is still valid.
    pub async fn start(&self, channel: &Channel, pem: &str, path: &Path) -> Option<RenewalNotice> {
        use RenewalOutcome::{Failed, ReadOnly, Renewed};
        let certificate = Certificate::from_pem(pem).ok()?;
        let expires_ms = certificate.expires_ms;
        let expires_soon = is_near_its_end(expires_ms - now_ms(), certificate.life_ms());
        let notice = |outcome| RenewalNotice { outcome, expires_ms, expires_soon };
        let due_in_ms = u64::try_from(certificate.renewal_due_ms() - now_ms()).unwrap_or(0);
        let (wait, outcome) = if due_in_ms > 0 {
            (Duration::from_millis(due_in_ms), None)
        } else if !is_renewable(path) {
            return expires_soon.then(|| notice(ReadOnly));
        } else {
            match renew(channel, path, false).await {
                Ok(checked) => (checked.wait, checked.renewed.map(|_| Renewed)),
                Err(error) => (RETRY_DELAY, expires_soon.then(|| Failed(format!("{error:#}")))),
            }
        };
        let mut task = JoinSet::new();
        task.spawn(keep_renewing(channel.clone(), path.to_owned(), wait));
        *self.0.lock() = task;
        outcome.map(notice)
    }
}

async fn keep_renewing(channel: Channel, path: PathBuf, mut wait: Duration) {
    loop {
        tokio::time::sleep(wait).await;
        if !is_renewable(&path) {
            return;
        }
        wait = renew(&channel, &path, false).await.map_or(RETRY_DELAY, |checked| checked.wait);
    }
}
