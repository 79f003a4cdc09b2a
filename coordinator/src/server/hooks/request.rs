//! Calls a hook that is a URL.

use drover_proto::WebUrl;
use reqwest::header::CONTENT_TYPE;

use crate::images::{self, Http};
use crate::server::state::HookTask;

/// The error completes "the hook …", and leaves out the URL, which is the administrator's to know.
pub async fn post(
    settings: &images::Settings,
    url: &WebUrl,
    input: String,
    task: &HookTask,
) -> Result<(), String> {
    let client = tokio::task::block_in_place(|| Http::without_redirects(settings));
    let client = client.map_err(|failure| format!("could not be called: {failure}"))?;
    let failed = |error: reqwest::Error| {
        format!("could not be called: {}", images::cause(&error.without_url()))
    };
    let request = client.post(url.expose()).header(CONTENT_TYPE, "application/json").body(input);
    let mut response = request.send().await.map_err(failed)?;
    while let Some(chunk) = response.chunk().await.map_err(failed)? {
        task.add_output(&chunk);
    }
    let status = response.status();
    if status.is_success() { Ok(()) } else { Err(format!("failed with HTTP status {status}")) }
}
