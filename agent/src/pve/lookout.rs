//! Looks at what may never answer, such as a hung pmxcfs, without hanging with it.

use std::io;
use std::sync::{Arc, Mutex, mpsc};
use std::time::{Duration, Instant};

type Look = Box<dyn FnOnce() + Send>;

/// One thread makes every look. While it is stuck, further looks fail at once instead of joining it.
#[derive(Debug)]
pub struct Lookout {
    looks: mpsc::Sender<Look>,
    busy_since: Arc<Mutex<Option<Instant>>>,
    limit: Duration,
}

impl Lookout {
    pub fn start(limit: Duration) -> io::Result<Self> {
        let (looks, queue) = mpsc::channel::<Look>();
        std::thread::Builder::new().spawn(|| queue.into_iter().for_each(|look| look()))?;
        Ok(Self { looks, busy_since: Arc::default(), limit })
    }

    /// `None` when there is no answer in time.
    pub fn look<T: Send + 'static>(&self, work: impl FnOnce() -> T + Send + 'static) -> Option<T> {
        if crate::lock(&self.busy_since).is_some_and(|since| since.elapsed() >= self.limit) {
            return None;
        }
        let ((answered, answer), busy_since) = (mpsc::sync_channel(1), self.busy_since.clone());
        let look = move || {
            *crate::lock(&busy_since) = Some(Instant::now());
            let found = work();
            *crate::lock(&busy_since) = None;
            _ = answered.send(found);
        };
        self.looks.send(Box::new(look)).ok()?;
        answer.recv_timeout(self.limit).ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nothing_joins_a_look_that_hangs_and_all_goes_on_once_it_ends() {
        let lookout = Lookout::start(Duration::from_millis(200)).unwrap();
        let ((release, hang), (ran, runs)) = (mpsc::channel::<()>(), mpsc::channel());
        assert_eq!(lookout.look(move || hang.recv()), None);
        std::thread::sleep(lookout.limit);
        assert_eq!(lookout.look(move || ran.send(())), None);
        drop(release);
        assert!(runs.recv().is_err());
        let pause = |_: &_| std::thread::sleep(Duration::from_millis(10));
        assert_eq!((0..1000).inspect(pause).find_map(|_| lookout.look(|| 7)), Some(7));
    }
}
