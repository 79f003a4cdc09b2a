//! Keeps an operator's certificate fresh, or warns in time when its file cannot be written.

use std::cell::{Cell, RefCell};
use std::path::{Path, PathBuf};
use std::time::Duration;

use drover_proto::renewal::{is_renewable, renew};
use drover_proto::{Certificate, Credentials, is_near_its_end, now_ms};
use tokio::task::AbortHandle;
use tonic::transport::Channel;

use super::outcome::{Error, Exit};
use super::render::text::timestamp;
use super::terminal;

const AFTER_ERROR: Duration = Duration::from_secs(60);

/// A handshake that fails for this would not say why.
pub fn refuse_expired(credentials: &Credentials, path: &Path) -> Result<(), Error> {
    match Certificate::from_pem(&credentials.certificate) {
        Ok(held) if held.expires_ms < now_ms() => Err(Error::new(
            Exit::Failed,
            "PermissionDenied",
            format!(
                "the certificate in {} expired at {}",
                path.display(),
                timestamp(held.expires_ms)
            ),
            "another operator can issue one with `drover operator add NAME --replace`; \
             or, as root on the coordinator's machine, run `drover operator rescue`",
        )),
        _ => Ok(()),
    }
}

#[derive(Default)]
pub struct Renewer {
    spoke: Cell<bool>,
    /// Renews while a long command runs.
    task: RefCell<Option<AbortHandle>>,
}

impl Renewer {
    /// Never fails the command, whose certificate is still good.
    pub async fn attend(&self, channel: &Channel, credentials: &Credentials, path: &Path) {
        let Ok(held) = Certificate::from_pem(&credentials.certificate) else { return };
        let (file, ends) = (path.display(), timestamp(held.expires_ms));
        let is_near = is_near_its_end(held.expires_ms - now_ms(), held.life_ms());
        let mut wait =
            Duration::from_millis((held.renewal_due_ms() - now_ms()).try_into().unwrap_or(0));
        if wait.is_zero() && !is_renewable(path) {
            if is_near {
                self.say(&format!(
                    "warning: the certificate in {file} ends at {ends}, and that file is read-only; \
                     run `drover operator renew` on a writable copy, and use that from then on"
                ));
            }
            return;
        }
        if wait.is_zero() {
            let checked = renew(channel, path, false).await;
            wait = checked.as_ref().map_or(AFTER_ERROR, |checked| checked.wait);
            match checked.map(|checked| checked.renewed) {
                // A pipeline's file is often a writable copy that is thrown away.
                Ok(Some(_)) => self.say(&format!(
                    "{}: renewed the certificate in {file}; earlier copies of that file end at {ends}",
                    if is_near { "warning" } else { "note" }
                )),
                Err(error) if is_near => self.say(&format!(
                    "warning: the certificate in {file} ends at {ends}, and renewing it failed: {error:#}"
                )),
                Ok(None) | Err(_) => {}
            }
        }
        let task = tokio::spawn(keep_renewing(channel.clone(), path.to_owned(), wait));
        if let Some(earlier) = self.task.replace(Some(task.abort_handle())) {
            earlier.abort();
        }
    }

    fn say(&self, text: &str) {
        if !self.spoke.replace(true) {
            terminal::note(text);
        }
    }
}

async fn keep_renewing(channel: Channel, path: PathBuf, mut wait: Duration) {
    loop {
        tokio::time::sleep(wait).await;
        if !is_renewable(&path) {
            return;
        }
        wait = renew(&channel, &path, false).await.map_or(AFTER_ERROR, |checked| checked.wait);
    }
}
