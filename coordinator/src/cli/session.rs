//! What every command shares: the common options and the connection to the coordinator.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::path::PathBuf;

use drover_client::{Client, EarlyUpload, default_config_path};

use super::{Error, Reason, Result, describe, render, terminal};

pub struct Session {
    config: Option<PathBuf>,
    pub json: bool,
    /// Do not fold long lists, and log every event.
    pub all: bool,
    /// The target whose work goes on if this command ends now.
    attached: RefCell<Option<String>>,
    renewal_reported: Cell<bool>,
    /// By an image's path in the fleet file.
    pub early_uploads: RefCell<BTreeMap<String, EarlyUpload>>,
}

impl Session {
    pub fn new(config: Option<PathBuf>, json: bool, all: bool) -> Self {
        let config = config.or_else(default_config_path);
        let (attached, renewal_reported, early_uploads) = Default::default();
        Self { config, json, all, attached, renewal_reported, early_uploads }
    }

    pub fn config_path(&self) -> Result<PathBuf> {
        self.config.clone().ok_or_else(|| {
            let message = "there is no home folder to hold the config file";
            Error::new(Reason::NO_CONFIG, message, "name one with --config or DROVER_CONFIG")
        })
    }

    pub async fn connect(&self) -> Result<Client> {
        let client = Client::connect(&self.config_path()?).await?;
        self.report_renewal(&client);
        Ok(client)
    }

    /// Prints at most one notice, however often the command reconnects.
    pub fn report_renewal(&self, client: &Client) {
        let notice =
            client.renewal_notice.as_ref().filter(|_| !self.renewal_reported.replace(true));
        let Some((notice, path)) = notice.zip(self.config.as_ref()) else { return };
        let level = if notice.expires_soon { "warning" } else { "note" };
        terminal::stderr(&format!("{level}: {}", describe::renewal(notice, path)));
    }

    /// Prints what is about to be done, where whoever is asked about it will see it.
    pub fn preview(&self, text: &str) {
        if self.json || terminal::can_prompt() && !terminal::stdout_is_terminal() {
            terminal::stderr(text);
        } else {
            terminal::stdout(text);
        }
    }

    /// From now on, Ctrl-C leaves work on `target` running.
    pub fn attach(&self, target: &str) {
        self.attached.replace(Some(target.to_owned()));
    }

    pub fn interrupted(&self) -> Error {
        let (message, hint) = match self.attached.take() {
            Some(target) => ("Detached", render::vms::reattach_hint(&target)),
            None => ("Interrupted", String::new()),
        };
        Error::new(Reason::INTERRUPTED, message, &hint).with_text(format!("\n{message}. {hint}"))
    }
}
