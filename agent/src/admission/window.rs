//! A queue that lets a changing number in at once, first come first served.

use std::sync::{Arc, Mutex};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::lock;

pub struct Window {
    free: Arc<Semaphore>,
    most: usize,
    state: Mutex<State>,
}

struct State {
    width: usize,
    /// Places that are still taken, and go when they are left.
    surplus: usize,
    /// How often it has narrowed.
    era: u64,
}

pub struct Place {
    window: Arc<Window>,
    permit: Option<OwnedSemaphorePermit>,
    /// Those who came in before the last narrowing tell of a width that is past.
    era: u64,
}

impl Window {
    pub fn new(width: usize, most: usize) -> Arc<Self> {
        let state = Mutex::new(State { width, surplus: 0, era: 0 });
        Arc::new(Self { free: Arc::new(Semaphore::new(width)), most, state })
    }

    pub async fn enter(self: Arc<Self>) -> Place {
        let permit = self.free.clone().acquire_owned().await.ok();
        let era = lock(&self.state).era;
        Place { window: self, permit, era }
    }
}

impl Place {
    pub fn width(&self) -> usize {
        lock(&self.window.state).width
    }

    /// False when the place has to be given up.
    pub fn renew(&mut self) -> bool {
        let state = lock(&self.window.state);
        self.era = state.era;
        state.surplus == 0
    }

    pub fn narrow(&self, to: impl FnOnce(usize) -> usize) {
        let mut state = lock(&self.window.state);
        let fewer = state.width.saturating_sub(to(state.width).max(1));
        if self.era == state.era && fewer > 0 {
            state.surplus += fewer - self.window.free.forget_permits(fewer);
            (state.width, state.era) = (state.width - fewer, state.era + 1);
        }
    }

    pub fn widen(&self) {
        let mut state = lock(&self.window.state);
        if self.era == state.era && state.width < self.window.most {
            state.width += 1;
            match state.surplus.checked_sub(1) {
                Some(surplus) => state.surplus = surplus,
                None => self.window.free.add_permits(1),
            }
        }
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        let mut state = lock(&self.window.state);
        if let Some(permit) = self.permit.take_if(|_| state.surplus > 0) {
            state.surplus -= 1;
            permit.forget();
        }
    }
}
