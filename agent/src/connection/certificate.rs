//! The expiry and renewal of this node's certificate.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::bail;
use drover_proto::{Certificate, Credentials, now_ms, renewal};
use tonic::transport::Channel;

const MIN_PAUSE: Duration = Duration::from_secs(1);
const MAX_PAUSE: Duration = Duration::from_secs(600);

/// A handshake that fails on an expired certificate would not say why.
pub fn unexpired(credentials: Credentials) -> anyhow::Result<Credentials> {
    let expires_ms = Certificate::from_pem(&credentials.certificate)?.expires_ms;
    if expires_ms < now_ms() {
        bail!(
            "this node's certificate expired at {}; if its clock is right, run `drover token` and paste \
             its line here (on a single host, `drover init --local`), which keeps its VMs and journal",
            jiff::Timestamp::from_millisecond(expires_ms)?
        );
    }
    Ok(credentials)
}

/// The coordinator says when, so this node's clock does not matter.
pub async fn keep_renewing(channel: Channel, credentials: PathBuf) {
    let mut pause = MIN_PAUSE;
    loop {
        let wait = match renewal::renew(&channel, &credentials, false).await {
            Ok(renewal::Checked { renewed, wait }) => {
                if let Some(renewed) = renewed {
                    tracing::info!("renewed this node's certificate: {}", renewed.serial);
                }
                pause = MIN_PAUSE;
                wait
            }
            Err(error) => {
                let code = error.downcast_ref().map(tonic::Status::code);
                // A coordinator of 0.1, whose certificates last years.
                if code == Some(tonic::Code::Unimplemented) {
                    return;
                }
                tracing::warn!("cannot renew this node's certificate: {error:#}");
                pause = MAX_PAUSE.min(pause * 2);
                pause
            }
        };
        tokio::time::sleep(wait).await;
    }
}
