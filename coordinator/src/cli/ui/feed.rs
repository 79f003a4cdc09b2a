//! A mirror of what the coordinator knows, kept up across its restarts.

use std::convert::Infallible;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use drover_proto::pb::monitor_client::MonitorClient;
use drover_proto::pb::operators_client::OperatorsClient;
use drover_proto::{MAX_MESSAGE_BYTES, now_ms, pb};
use tokio::time::{sleep, timeout};
use tonic::transport::Channel;
use tonic::{Code, Response, Status, Streaming};

use crate::cli::board::Board;
use crate::cli::outcome::{Error, Reply};
use crate::cli::session::{Client, Session};
use crate::cli::terminal;

const BEAT: Duration = Duration::from_secs(1);
const ANSWER_LIMIT: Duration = Duration::from_secs(10);
/// A page that is on show asks every second.
const LOOKED_AT: Duration = Duration::from_secs(5);

pub struct Feed(Mutex<Picture>);

pub struct Picture {
    pub board: Board,
    pub halts: Vec<pb::Failure>,
    /// Unset with a coordinator from before this call.
    pub pulse: Option<pb::PulseReply>,
    /// From the last survey.
    pub nodes: Vec<pb::NodeStatus>,
    pub surveyed_ms: Option<i64>,
    pub link: Result<Link, Outage>,
    /// Rises with every change.
    pub version: u64,
    /// What `board` counts its times from.
    pub began: Instant,
    pub looked_at: Instant,
    /// VMs or nodes have changed since the last survey began.
    stirred: bool,
}

#[derive(Clone)]
pub struct Link(Channel);

#[derive(Clone)]
pub struct Outage {
    pub since_ms: i64,
    pub cause: String,
}

pub struct Updates(Link, Streaming<pb::StatusReply>);

impl Link {
    pub fn operators(&self) -> Client {
        OperatorsClient::new(self.0.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES)
    }

    pub fn monitor(&self) -> MonitorClient<Channel> {
        MonitorClient::new(self.0.clone())
    }

    async fn pulse(&self) -> Result<Option<pb::PulseReply>, Status> {
        match answer(self.monitor().pulse(pb::PulseRequest {})).await {
            Err(status) if status.code() == Code::Unimplemented => Ok(None),
            pulse => pulse.map(Some),
        }
    }
}

pub async fn answer<T>(
    call: impl Future<Output = Result<Response<T>, Status>>,
) -> Result<T, Status> {
    let late = |_| Status::unavailable(format!("no answer in {}s", ANSWER_LIMIT.as_secs()));
    timeout(ANSWER_LIMIT, call).await.map_err(late)?.map(Response::into_inner)
}

/// The first line of what a command would print.
pub fn cause(error: impl Into<Error>) -> String {
    let note = Reply::from(error.into()).note;
    note.lines().next().unwrap_or_default().trim_start_matches("error: ").to_owned()
}

async fn next(stream: &mut Streaming<pb::StatusReply>) -> Result<pb::StatusReply, Status> {
    stream.message().await?.ok_or_else(|| Status::unavailable("the coordinator hung up"))
}

impl Picture {
    pub fn new() -> Self {
        Self {
            board: Board::default(),
            halts: Vec::new(),
            pulse: None,
            nodes: Vec::new(),
            surveyed_ms: None,
            link: Err(Outage { since_ms: now_ms(), cause: String::new() }),
            version: 0,
            began: Instant::now(),
            looked_at: Instant::now(),
            stirred: false,
        }
    }

    pub fn absorb(&mut self, mut update: pb::StatusReply, whole: bool) {
        self.halts = std::mem::take(&mut update.halts);
        let was_settled = self.board.settled;
        self.board.absorb(update, whole, self.began.elapsed());
        self.stirred |= !was_settled || !self.board.settled;
        self.version += 1;
    }

    fn take_pulse(&mut self, pulse: Option<pb::PulseReply>) {
        if self.pulse != pulse {
            (self.pulse, self.stirred) = (pulse, true);
            self.version += 1;
        }
    }

    /// A survey has every node list its storages, so it is made only for someone who looks, and
    /// seldom unless something has happened.
    fn needs_survey(&self, age: Duration) -> bool {
        let seconds = match (self.stirred, self.board.settled) {
            (true, true) => 2,
            (true, false) => 30,
            (false, _) => 300,
        };
        self.looked_at.elapsed() < LOOKED_AT && age >= Duration::from_secs(seconds)
    }
}

impl Feed {
    pub fn new() -> Self {
        Self(Mutex::new(Picture::new()))
    }

    pub fn picture(&self) -> MutexGuard<'_, Picture> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Takes in everything once.
    pub async fn open(&self, session: &Session) -> Result<Updates, Error> {
        let link = Link(session.channel().await?);
        let mut stream = answer(link.operators().watch(pb::Target::default())).await?;
        let (whole, pulse) = (next(&mut stream).await?, link.pulse().await?);
        let mut picture = self.picture();
        picture.absorb(whole, true);
        picture.take_pulse(pulse);
        picture.link = Ok(link.clone());
        Ok(Updates(link, stream))
    }

    /// Never ends.
    pub async fn follow(&self, session: &Session, mut updates: Updates) {
        loop {
            let Updates(link, stream) = updates;
            let Err(status) =
                tokio::try_join!(self.watch(stream), self.listen(&link), self.survey(&link));
            let since_ms = now_ms();
            let mut error = Error::from(status);
            terminal::note("warning: lost the coordinator; trying again");
            updates = loop {
                self.lose(Outage { since_ms, cause: cause(error) });
                sleep(BEAT).await;
                match self.open(session).await {
                    Ok(updates) => break updates,
                    Err(again) => error = again,
                }
            };
            terminal::note("The coordinator is back.");
        }
    }

    fn lose(&self, outage: Outage) {
        let mut picture = self.picture();
        picture.link = Err(outage);
        picture.version += 1;
    }

    async fn watch(&self, mut stream: Streaming<pb::StatusReply>) -> Result<Infallible, Status> {
        loop {
            let update = next(&mut stream).await?;
            self.picture().absorb(update, false);
        }
    }

    async fn listen(&self, link: &Link) -> Result<Infallible, Status> {
        loop {
            sleep(BEAT).await;
            let pulse = link.pulse().await?;
            self.picture().take_pulse(pulse);
        }
    }

    /// One that fails is left to the others to explain; the page goes on without the nodes' load.
    async fn survey(&self, link: &Link) -> Result<Infallible, Status> {
        loop {
            self.picture().stirred = false;
            if let Ok(reply) = link.operators().nodes(pb::NodesRequest::default()).await {
                let mut picture = self.picture();
                (picture.nodes, picture.surveyed_ms) = (reply.into_inner().nodes, Some(now_ms()));
                picture.version += 1;
            }
            let surveyed = Instant::now();
            while !self.picture().needs_survey(surveyed.elapsed()) {
                sleep(BEAT).await;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nodes_are_surveyed_seldom_at_rest_and_never_for_nobody() {
        let due_after = |picture: &mut Picture| {
            picture.looked_at = Instant::now();
            (0..).find(|seconds| picture.needs_survey(Duration::from_secs(*seconds)))
        };
        let update = |settled| pb::StatusReply { settled, ..Default::default() };
        let mut picture = Picture::new();
        picture.absorb(update(false), true);
        assert_eq!(due_after(&mut picture), Some(30));
        picture.absorb(update(true), false);
        assert_eq!(due_after(&mut picture), Some(2));
        picture.stirred = false;
        picture.absorb(update(true), false);
        picture.take_pulse(None);
        assert_eq!(due_after(&mut picture), Some(300));
        picture.looked_at -= LOOKED_AT;
        assert!(!picture.needs_survey(Duration::MAX));
    }
}
