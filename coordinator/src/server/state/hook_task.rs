//! A hook's run that is under way.

use std::sync::Arc;

use drover_proto::{now_ms, pb};
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use crate::store::HookCall;

/// How much of the end of a run's output is kept.
const OUTPUT_BYTES: usize = 4096;

/// Clones share the output and the signal to stop.
#[derive(Clone)]
pub struct HookTask {
    pub call: HookCall,
    pub stop: CancellationToken,
    at_ms: i64,
    output: Arc<Mutex<Vec<u8>>>,
}

impl HookTask {
    pub fn new(call: HookCall) -> Self {
        Self { call, stop: CancellationToken::new(), at_ms: now_ms(), output: Arc::default() }
    }

    pub fn add_output(&self, bytes: &[u8]) {
        let mut output = self.output.lock();
        output.extend(bytes);
        let excess = output.len().saturating_sub(OUTPUT_BYTES);
        output.drain(..excess);
    }

    pub fn so_far(&self) -> pb::HookRun {
        let HookCall { event, hook, id, .. } = self.call.clone();
        let output = String::from_utf8_lossy(&self.output.lock()).into_owned();
        pb::HookRun {
            hook,
            event: event.to_string(),
            id,
            at_ms: self.at_ms,
            output,
            ..Default::default()
        }
    }
}
