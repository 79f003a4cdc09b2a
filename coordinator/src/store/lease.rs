//! For how long a coordinator can be sure that no other leads.

use std::time::{Duration, Instant, SystemTime};

use tokio::sync::watch;

#[derive(Clone)]
enum Tenure {
    Open,
    /// By both clocks: the steady one stands still while a machine is suspended.
    Until(Instant, SystemTime),
    Ended(String),
}

const GIVEN_UP: &str = "the store was closed";
const LAPSED: &str = "the database has not confirmed the lead in time";

/// Once ended, it stays so.
#[derive(Clone)]
pub struct Lease(watch::Sender<Tenure>);

impl Lease {
    /// One that does not lapse before its first renewal.
    pub fn open() -> Self {
        Self(watch::Sender::new(Tenure::Open))
    }

    /// Makes it last for `length` from `asked`, when the question that confirmed it was sent.
    pub fn renew(&self, asked: Instant, length: Duration) {
        let left = length.saturating_sub(asked.elapsed());
        self.replace(Tenure::Until(asked + length, SystemTime::now() + left));
    }

    pub fn end(&self, why: impl Into<String>) {
        self.replace(Tenure::Ended(why.into()));
    }

    pub fn give_up(&self) {
        self.end(GIVEN_UP);
    }

    /// It ended, and not because its holder gave it up.
    pub fn was_lost(&self) -> bool {
        matches!(&*self.0.borrow(), Tenure::Ended(why) if why != GIVEN_UP)
    }

    fn replace(&self, new: Tenure) {
        self.0.send_if_modified(|tenure| {
            let open = !matches!(tenure, Tenure::Ended(_));
            if open {
                *tenure = new;
            }
            open
        });
    }

    pub fn holds(&self) -> bool {
        match *self.0.borrow() {
            Tenure::Open => true,
            Tenure::Until(steady, wall) => Instant::now() < steady && SystemTime::now() < wall,
            Tenure::Ended(_) => false,
        }
    }

    /// Gives the reason.
    pub async fn ended(&self) -> String {
        let mut changes = self.0.subscribe();
        loop {
            if let Tenure::Ended(why) = &*changes.borrow_and_update() {
                return why.clone();
            }
            _ = changes.changed().await;
        }
    }

    /// Ends it when it lapses, and returns once it has ended.
    pub async fn lost(&self) {
        let mut changes = self.0.subscribe();
        while self.holds() {
            let until = match *changes.borrow_and_update() {
                Tenure::Open => None,
                Tenure::Until(steady, _) => Some(steady),
                Tenure::Ended(_) => return,
            };
            match until {
                Some(until) => _ = tokio::time::timeout_at(until.into(), changes.changed()).await,
                None => _ = changes.changed().await,
            }
        }
        self.end(LAPSED);
    }
}
