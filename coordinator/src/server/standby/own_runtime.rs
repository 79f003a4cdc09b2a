//! Gives each period as leader or standby a runtime of its own, so that none of its tasks, streams
//! or connections outlives it.

use std::time::Duration;

use tokio::runtime::Runtime;

/// How long the next period waits for work that cannot be cancelled, such as a write to disk.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(5);

/// A runtime that may be dropped within another.
struct NestedRuntime(Option<Runtime>);

impl Drop for NestedRuntime {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(Runtime::shutdown_background);
    }
}

pub async fn run<T: Send + 'static>(
    work: impl Future<Output = anyhow::Result<T>> + Send + 'static,
) -> anyhow::Result<T> {
    let runtime = Runtime::new()?;
    let task = runtime.spawn(work);
    let mut nested = NestedRuntime(Some(runtime));
    let ended = task.await;
    if let Some(runtime) = nested.0.take() {
        tokio::task::spawn_blocking(|| runtime.shutdown_timeout(SHUTDOWN_TIMEOUT)).await?;
    }
    ended?
}
