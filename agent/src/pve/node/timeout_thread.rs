//! Runs work that may never end, such as a read from a hung pmxcfs, without hanging with it.

use std::io;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

type Job = Box<dyn FnOnce() + Send>;

/// One thread runs every job. While it is stuck, further jobs fail at once instead of queuing behind it.
#[derive(Debug)]
pub struct TimeoutThread {
    jobs: mpsc::Sender<Job>,
    busy_since: Arc<Mutex<Option<Instant>>>,
    limit: Duration,
}

impl TimeoutThread {
    pub fn start(limit: Duration) -> io::Result<Self> {
        let (jobs, queue) = mpsc::channel::<Job>();
        std::thread::Builder::new().spawn(|| queue.into_iter().for_each(|job| job()))?;
        Ok(Self { jobs, busy_since: Arc::default(), limit })
    }

    /// `None` when there is no answer in time.
    pub fn run<T: Send + 'static>(&self, work: impl FnOnce() -> T + Send + 'static) -> Option<T> {
        if self.busy_since.lock().is_some_and(|since| since.elapsed() >= self.limit) {
            return None;
        }
        let ((answered, answer), busy_since) = (mpsc::sync_channel(1), self.busy_since.clone());
        let job = move || {
            *busy_since.lock() = Some(Instant::now());
            let found = work();
            *busy_since.lock() = None;
            _ = answered.send(found);
        };
        self.jobs.send(Box::new(job)).ok()?;
        answer.recv_timeout(self.limit).ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nothing_joins_a_job_that_hangs_and_all_goes_on_once_it_ends() {
        let thread = TimeoutThread::start(Duration::from_millis(200)).unwrap();
        let ((release, hang), (ran, runs)) = (mpsc::channel::<()>(), mpsc::channel());
        assert_eq!(thread.run(move || hang.recv()), None);
        std::thread::sleep(thread.limit);
        assert_eq!(thread.run(move || ran.send(())), None);
        drop(release);
        assert!(runs.recv().is_err());
        let pause = |_: &_| std::thread::sleep(Duration::from_millis(10));
        assert_eq!((0..1000).inspect(pause).find_map(|_| thread.run(|| 7)), Some(7));
    }
}
