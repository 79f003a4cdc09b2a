//! What every command shares: the common options and the way to the coordinator.

use std::cell::RefCell;
use std::path::PathBuf;

use drover_proto::pb::operators_client::OperatorsClient;
use drover_proto::{Credentials, MAX_MESSAGE_BYTES};
use tonic::transport::Channel;

use super::outcome::{Error, Exit};
use super::renewal::{Renewer, refuse_expired};
use super::{render, terminal};

pub type Client = OperatorsClient<Channel>;

pub fn client(channel: Channel) -> Client {
    OperatorsClient::new(channel).max_decoding_message_size(MAX_MESSAGE_BYTES)
}

pub struct Session {
    config: Option<PathBuf>,
    pub json: bool,
    /// Do not fold long lists.
    pub all: bool,
    /// The target whose work goes on if this command ends now.
    attached: RefCell<Option<String>>,
    renewer: Renewer,
}

impl Session {
    pub fn new(config: Option<PathBuf>, json: bool, all: bool) -> Self {
        let from_env = || std::env::var_os("DROVER_CONFIG").filter(|path| !path.is_empty());
        let config = config.or_else(|| from_env().map(PathBuf::from));
        Self { config, json, all, attached: RefCell::default(), renewer: Renewer::default() }
    }

    pub fn config(&self) -> Result<PathBuf, Error> {
        let default = || Some(std::env::home_dir()?.join(".config/drover/config.toml"));
        self.config.clone().or_else(default).ok_or_else(|| {
            let message = "there is no home folder to hold the config file";
            Error::new(Exit::Usage, "NoConfig", message, "name one with --config or DROVER_CONFIG")
        })
    }

    pub fn credentials(&self) -> Result<Credentials, Error> {
        Credentials::load(&self.config()?).map_err(|error| {
            let hint = "`drover init` and `drover operator add` write this file; \
                        copy it here, or name it with --config or DROVER_CONFIG";
            Error::new(Exit::Usage, "NoConfig", format!("{error:#}"), hint)
        })
    }

    pub async fn channel(&self) -> Result<Channel, Error> {
        Ok(self.open().await?.0)
    }

    /// Reads the config once, as it may be a pipe.
    pub async fn open(&self) -> Result<(Channel, Credentials), Error> {
        let (credentials, path) = (self.credentials()?, self.config()?);
        refuse_expired(&credentials, &path)?;
        let leader = credentials.find_leader(&path).await.map_err(|error| {
            Error::unreachable(format!("{error:#}"), "check that `drover serve` runs there")
        })?;
        let channel = leader.channel;
        super::versions::Versions::exchange(channel.clone(), false).await?;
        self.renewer.attend(&channel, &credentials, &path).await;
        Ok((channel, credentials))
    }

    pub async fn connect(&self) -> Result<Client, Error> {
        self.channel().await.map(client)
    }

    /// Prints what is about to be done, where whoever is asked about it will see it.
    pub fn show(&self, text: &str) {
        if self.json || terminal::can_ask() && !terminal::stdout_is_terminal() {
            terminal::note(text);
        } else {
            terminal::data(text);
        }
    }

    pub fn attach(&self, target: &str) {
        self.attached.replace(Some(target.to_owned()));
    }

    pub fn interrupted(&self) -> Error {
        let (message, hint) = match self.attached.take() {
            Some(target) => ("Detached", render::goes_on(&target)),
            None => ("Interrupted", String::new()),
        };
        let text = format!("\n{message}. {hint}");
        Error::new(Exit::Interrupted, "Interrupted", message, hint).worded(text)
    }
}
