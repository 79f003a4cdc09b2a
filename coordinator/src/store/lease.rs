//! For how long a coordinator can be sure that no other leads.

use std::time::{Duration, Instant, SystemTime};

use tokio::sync::watch;
use tokio::time::timeout_at;

#[derive(Clone)]
enum Validity {
    Unlimited,
    /// By both clocks: the monotonic one stands still while a machine is suspended.
    Until(Instant, SystemTime),
    /// Why it was lost. Unset if its holder gave it up.
    Ended(Option<String>),
}

/// A lease that has ended cannot be renewed.
#[derive(Clone)]
pub struct Lease(watch::Sender<Validity>);

impl Lease {
    /// A lease that does not lapse before its first renewal.
    pub fn open() -> Self {
        Self(watch::Sender::new(Validity::Unlimited))
    }

    /// Makes it last for `length` from `asked`, when the query that confirmed it was sent.
    pub fn renew(&self, asked: Instant, length: Duration) {
        let left = length.saturating_sub(asked.elapsed());
        self.replace(Validity::Until(asked + length, SystemTime::now() + left));
    }

    pub fn end(&self, why: impl Into<String>) {
        self.replace(Validity::Ended(Some(why.into())));
    }

    pub fn give_up(&self) {
        self.replace(Validity::Ended(None));
    }

    /// Whether it has ended, and not because its holder gave it up.
    pub fn was_lost(&self) -> bool {
        matches!(*self.0.borrow(), Validity::Ended(Some(_)))
    }

    fn replace(&self, new: Validity) {
        self.0.send_if_modified(|validity| {
            let open = !matches!(validity, Validity::Ended(_));
            if open {
                *validity = new;
            }
            open
        });
    }

    pub fn holds(&self) -> bool {
        match *self.0.borrow() {
            Validity::Unlimited => true,
            Validity::Until(instant, wall) => Instant::now() < instant && SystemTime::now() < wall,
            Validity::Ended(_) => false,
        }
    }

    /// Waits for it to end, and gives the reason.
    pub async fn ended(&self) -> String {
        let mut changes = self.0.subscribe();
        loop {
            if let Validity::Ended(why) = &*changes.borrow_and_update() {
                return why.as_deref().unwrap_or("the store was closed").to_owned();
            }
            _ = changes.changed().await;
        }
    }

    /// Ends it when it lapses, and returns once it has ended.
    pub async fn lost(&self) {
        let mut changes = self.0.subscribe();
        while self.holds() {
            let validity = changes.borrow_and_update().clone();
            match validity {
                Validity::Unlimited => _ = changes.changed().await,
                Validity::Until(until, _) => _ = timeout_at(until.into(), changes.changed()).await,
                Validity::Ended(_) => return,
            }
        }
        self.end("the database has not confirmed the lead in time");
    }
}
