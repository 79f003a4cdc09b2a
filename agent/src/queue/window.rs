//! A first-come-first-served semaphore whose number of slots, its width, can change.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

pub struct Window {
    free: Arc<Semaphore>,
    max_width: usize,
    state: Mutex<State>,
}

struct State {
    width: usize,
    /// Slots beyond the width that are still taken, and go when they are released.
    surplus: usize,
    /// How often it has narrowed.
    generation: u64,
}

pub struct Slot {
    window: Arc<Window>,
    permit: Option<OwnedSemaphorePermit>,
    /// Feedback from a slot taken before the last narrowing is about an old width, and is ignored.
    generation: u64,
}

impl Window {
    pub fn new(width: usize, max_width: usize) -> Arc<Self> {
        let state = Mutex::new(State { width, surplus: 0, generation: 0 });
        Arc::new(Self { free: Arc::new(Semaphore::new(width)), max_width, state })
    }

    pub async fn enter(self: Arc<Self>) -> Slot {
        let permit = self.free.clone().acquire_owned().await.ok();
        let generation = self.state.lock().generation;
        Slot { window: self, permit, generation }
    }
}

impl Slot {
    pub fn width(&self) -> usize {
        self.window.state.lock().width
    }

    /// False when the slot has to be given up.
    pub fn renew(&mut self) -> bool {
        let state = self.window.state.lock();
        self.generation = state.generation;
        state.surplus == 0
    }

    pub fn narrow(&self, to: impl FnOnce(usize) -> usize) {
        let mut state = self.window.state.lock();
        let fewer = state.width.saturating_sub(to(state.width).max(1));
        if self.generation == state.generation && fewer > 0 {
            state.surplus += fewer - self.window.free.forget_permits(fewer);
            (state.width, state.generation) = (state.width - fewer, state.generation + 1);
        }
    }

    pub fn widen(&self) {
        let mut state = self.window.state.lock();
        if self.generation == state.generation && state.width < self.window.max_width {
            state.width += 1;
            match state.surplus.checked_sub(1) {
                Some(surplus) => state.surplus = surplus,
                None => self.window.free.add_permits(1),
            }
        }
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        let mut state = self.window.state.lock();
        if let Some(permit) = self.permit.take_if(|_| state.surplus > 0) {
            state.surplus -= 1;
            permit.forget();
        }
    }
}
