//! Downloads one file's bytes in order, over as many connections as it takes.

use std::time::Duration;

use futures_util::Stream;
use reqwest::header::HeaderValue;
use reqwest::{Response, Url};
use tokio_util::bytes::Bytes;

use super::Result;
use super::http::{Http, ImageUrl, TransferError, content_range};

pub struct Download<'a> {
    http: &'a Http,
    address: &'a ImageUrl,
    response: Response,
    /// Tells this version of the file from a later one.
    validator: Option<HeaderValue>,
    /// Where a redirect to another host led. Its mirrors may not agree on a validator.
    mirror: Option<Url>,
    position: u64,
    pub length: Option<u64>,
}

/// Backs off between tries, up to a limit.
pub struct Retries {
    used: u8,
    allowed: u8,
}

impl Retries {
    pub fn new(http: &Http) -> Self {
        Self { used: 0, allowed: http.retries }
    }

    /// Returns when it is time to try again, or gives up with the failure.
    pub async fn after(&mut self, error: TransferError) -> Result<()> {
        if !error.transient || self.used >= self.allowed {
            return Err(error.failure);
        }
        tracing::info!("{}; trying again", error.failure);
        tokio::time::sleep(Duration::from_millis(250 << self.used.min(7))).await;
        self.used += 1;
        Ok(())
    }
}

impl<'a> Download<'a> {
    pub async fn start(http: &'a Http, address: &'a ImageUrl) -> Result<Self> {
        let mut retries = Retries::new(http);
        let response = loop {
            match address.send(http.get(&address.url)).await {
                Ok(response) => break response,
                Err(error) => retries.after(error).await?,
            }
        };
        let mirror =
            Some(response.url().clone()).filter(|url| url.origin() != address.url.origin());
        let (validator, length) = (validator(&response), response.content_length());
        Ok(Self { http, address, response, validator, mirror, position: 0, length })
    }

    /// A transient error means that it cannot be resumed, but may succeed from its start.
    pub fn into_stream(self) -> impl Stream<Item = Result<Bytes, TransferError>> + Send + 'a {
        futures_util::stream::try_unfold(self, |mut download| async move {
            Ok(download.next().await?.map(|chunk| (chunk, download)))
        })
    }

    async fn next(&mut self) -> Result<Option<Bytes>, TransferError> {
        let mut retries = Retries::new(self.http);
        loop {
            let mut error = match self.response.chunk().await {
                Ok(Some(chunk)) => {
                    self.position += chunk.len() as u64;
                    return Ok(Some(chunk));
                }
                Ok(None) if self.length.is_none_or(|end| self.position >= end) => return Ok(None),
                Ok(None) => {
                    let failure =
                        self.address.unavailable("the server sent only a part", "use a mirror");
                    TransferError { failure, transient: true }
                }
                Err(error) => self.address.request_error(error),
            };
            let Some(validator) = self.validator.clone() else {
                return Err(TransferError { transient: true, ..error });
            };
            self.response = loop {
                retries.after(error).await?;
                match self.ask_for_rest(&validator).await {
                    Ok(response) => break response,
                    Err(next) => error = next,
                }
            };
            if !self.resumes_correctly() {
                let why = "the connection broke, and the file changed or its server cannot resume";
                let failure = self.address.unavailable(why, "try again later, or use a mirror");
                return Err(TransferError { failure, transient: true });
            }
        }
    }

    async fn ask_for_rest(&self, validator: &HeaderValue) -> Result<Response, TransferError> {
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

    /// Checks the response's version and range, since some servers honour `Range` and ignore `If-Range`.
    fn resumes_correctly(&self) -> bool {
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
