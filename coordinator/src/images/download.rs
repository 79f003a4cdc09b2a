//! One file's bytes in order, over as many connections as it takes.

use std::time::Duration;

use drover_proto::pb;
use futures_util::Stream;
use reqwest::header::HeaderValue;
use reqwest::{Response, Url};
use tokio_util::bytes::Bytes;

use super::Result;
use super::http::{Address, Http, Trouble, content_range};

/// Why a stream of bytes ended early.
pub enum Stop {
    Failed(pb::Failure),
    /// It broke and cannot be resumed, but may succeed from its start.
    Restart(pb::Failure),
}

impl Stop {
    pub fn failure(self) -> pb::Failure {
        let (Self::Failed(failure) | Self::Restart(failure)) = self;
        failure
    }
}

impl From<pb::Failure> for Stop {
    fn from(failure: pb::Failure) -> Self {
        Self::Failed(failure)
    }
}

pub struct Download<'a> {
    http: &'a Http,
    address: &'a Address,
    response: Response,
    /// Tells this version of the file from a later one.
    validator: Option<HeaderValue>,
    /// Where a redirect to another host led. Its mirrors may not agree on a validator.
    mirror: Option<Url>,
    position: u64,
    pub length: Option<u64>,
}

/// Spaces out tries, up to a limit.
pub struct Retries {
    used: u8,
    allowed: u8,
}

impl Retries {
    pub fn new(http: &Http) -> Self {
        Self { used: 0, allowed: http.retries }
    }

    /// Returns when it is time to try again, or gives up with the failure.
    pub async fn after(&mut self, trouble: Trouble) -> Result<()> {
        if !trouble.transient || self.used >= self.allowed {
            return Err(trouble.failure);
        }
        tracing::info!("{}; trying again", trouble.failure);
        tokio::time::sleep(Duration::from_millis(250 << self.used.min(7))).await;
        self.used += 1;
        Ok(())
    }
}

impl<'a> Download<'a> {
    pub async fn start(http: &'a Http, address: &'a Address) -> Result<Self> {
        let mut retries = Retries::new(http);
        let response = loop {
            match address.send(http.get(&address.url)).await {
                Ok(response) => break response,
                Err(trouble) => retries.after(trouble).await?,
            }
        };
        let mirror =
            Some(response.url().clone()).filter(|url| url.origin() != address.url.origin());
        let (validator, length) = (validator(&response), response.content_length());
        Ok(Self { http, address, response, validator, mirror, position: 0, length })
    }

    pub fn into_stream(self) -> impl Stream<Item = Result<Bytes, Stop>> + Send + 'a {
        futures_util::stream::try_unfold(self, |mut download| async move {
            Ok(download.next().await?.map(|chunk| (chunk, download)))
        })
    }

    async fn next(&mut self) -> Result<Option<Bytes>, Stop> {
        let mut retries = Retries::new(self.http);
        loop {
            let mut trouble = match self.response.chunk().await {
                Ok(Some(chunk)) => {
                    self.position += chunk.len() as u64;
                    return Ok(Some(chunk));
                }
                Ok(None) if self.length.is_none_or(|length| self.position >= length) => {
                    return Ok(None);
                }
                Ok(None) => {
                    let failure =
                        self.address.unavailable("the server sent only a part", "use a mirror");
                    Trouble { failure, transient: true }
                }
                Err(error) => self.address.broken(error),
            };
            let Some(validator) = self.validator.clone() else {
                return Err(Stop::Restart(trouble.failure));
            };
            self.response = loop {
                retries.after(trouble).await?;
                match self.ask_for_rest(&validator).await {
                    Ok(response) => break response,
                    Err(next) => trouble = next,
                }
            };
            if !self.continues() {
                let why = "the connection broke, and the file changed or its server cannot resume";
                return Err(Stop::Restart(
                    self.address.unavailable(why, "try again later, or use a mirror"),
                ));
            }
        }
    }

    async fn ask_for_rest(&self, validator: &HeaderValue) -> Result<Response, Trouble> {
        let ask = |url| {
            let request = self.http.get(url).header("range", format!("bytes={}-", self.position));
            self.address.send(request.header("if-range", validator))
        };
        if let Some(mirror) = &self.mirror
            && let Ok(response) = ask(mirror).await
        {
            return Ok(response);
        }
        ask(&self.address.url).await
    }

    /// Checks for itself, since some servers honour `Range` and ignore `If-Range`.
    fn continues(&self) -> bool {
        let same_version = validator(&self.response).is_none_or(|now| Some(now) == self.validator);
        same_version
            && content_range(&self.response).is_some_and(|(start, total)| {
                start == self.position
                    && total.zip(self.length).is_none_or(|(now, before)| now == before)
            })
    }
}

fn validator(response: &Response) -> Option<HeaderValue> {
    let headers = response.headers();
    let strong_tag = headers.get("etag").filter(|tag| !tag.as_bytes().starts_with(b"W/"));
    strong_tag.or_else(|| headers.get("last-modified")).cloned()
}
