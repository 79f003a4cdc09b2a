//! Drops events and history by age, where the settings ask for that. The store limits them by number.

use std::sync::Arc;
use std::time::Duration;

use super::hub::Hub;
use crate::store::Change;

const DAY_MS: i64 = 24 * 3600 * 1000;
const BETWEEN_SWEEPS: Duration = Duration::from_secs(3600);

pub async fn run(hub: Arc<Hub>) {
    loop {
        if let Some(days) = hub.settings.retention_days {
            let expire = Change::Expire(drover_proto::now_ms() - i64::from(days.get()) * DAY_MS);
            if let Err(status) = hub.change(|state| state.commit(vec![expire])) {
                tracing::error!("{}", status.message());
            }
        }
        tokio::time::sleep(BETWEEN_SWEEPS).await;
    }
}
