//! Removes the journals of guests that are long gone, on a node whose agent runs for months.

use std::time::Duration;

use crate::context::Context;

const BETWEEN_SWEEPS: Duration = Duration::from_secs(6 * 3600);

pub async fn run(context: &Context) {
    loop {
        // Sleeping first lets every driver post its report.
        tokio::time::sleep(BETWEEN_SWEEPS).await;
        if let Err(error) = context.journal.expire(|uid| context.board.get(uid).is_some()) {
            tracing::warn!("cannot tidy the journal: {error}");
        }
    }
}
