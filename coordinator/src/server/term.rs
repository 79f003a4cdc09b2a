//! A stretch of leading or of standing by. Each has a runtime of its own, so that no task, stream
//! or connection that it began outlives it.

use std::time::Duration;

use tokio::runtime::Runtime;

/// How long the next term waits for work of this one that cannot be cancelled, such as a write to disk.
const WINDING_DOWN: Duration = Duration::from_secs(5);

/// A runtime that may be dropped within another.
struct Apart(Option<Runtime>);

impl Drop for Apart {
    fn drop(&mut self) {
        if let Some(runtime) = self.0.take() {
            runtime.shutdown_background();
        }
    }
}

pub async fn run<T: Send + 'static>(
    term: impl Future<Output = anyhow::Result<T>> + Send + 'static,
) -> anyhow::Result<T> {
    let runtime = Runtime::new()?;
    let task = runtime.spawn(term);
    let mut apart = Apart(Some(runtime));
    let ended = task.await;
    if let Some(runtime) = apart.0.take() {
        tokio::task::spawn_blocking(|| runtime.shutdown_timeout(WINDING_DOWN)).await?;
    }
    ended?
}
