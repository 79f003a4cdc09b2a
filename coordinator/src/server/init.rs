//! `drover init`: a new CA, store and first operator.

use std::net::SocketAddr;
use std::path::PathBuf;

use anyhow::{Context, bail};
use drover_proto::Identity;
use drover_proto::files::{create_private_dir, write_private};

use super::hub::{SECRET_KEY_FILE, STORE_FILE, random};
use super::pki::{Authority, Lifetimes};
use super::settings;
use crate::store::Sqlite;

pub struct InitOptions {
    pub dir: PathBuf,
    pub listen: SocketAddr,
    /// Where nodes and operators reach the coordinator. By default this host's name.
    pub addresses: Vec<String>,
    pub operator: String,
    /// Where the operator's credentials go.
    pub config: PathBuf,
}

pub struct Initialised {
    pub addresses: Vec<String>,
}

pub fn init(options: InitOptions) -> anyhow::Result<Initialised> {
    let InitOptions { dir, listen, addresses, operator, config } = options;
    if dir.join(settings::FILE).exists() {
        bail!(
            "{} already holds a coordinator, whose CA its nodes trust; use it, or pass another --dir",
            dir.display()
        );
    }
    if config.exists() {
        bail!(
            "{} already holds an operator's key; move it away, or pass another --config",
            config.display()
        );
    }
    super::access::check_name(&operator).map_err(anyhow::Error::msg)?;
    let addresses = match &addresses[..] {
        [] if listen.ip().is_unspecified() => {
            vec![format!("{}:{}", nix::unistd::gethostname()?.to_string_lossy(), listen.port())]
        }
        [] => vec![listen.to_string()],
        given => given
            .iter()
            .map(|address| with_port(address, listen.port()))
            .collect::<Result<_, _>>()?,
    };

    create_private_dir(&dir)
        .with_context(|| format!("cannot make {}; run as root, or pass --dir", dir.display()))?;
    let authority =
        Authority::create(&dir).with_context(|| format!("cannot write in {}", dir.display()))?;
    write_private(&dir.join(SECRET_KEY_FILE), &random::<32>()?)?;
    write_private(&dir.join(STORE_FILE), b"")?;
    Sqlite::open(&dir.join(STORE_FILE))?;
    authority
        .credentials(&Identity::Operator(operator), Lifetimes::default().operator, &addresses)?
        .save(&config)?;
    // Last, because it is what marks the folder as set up.
    let listed = toml::Value::from(addresses.clone());
    let text = format!(
        "listen = \"{listen}\"\n# Where nodes reach this coordinator. Join tokens carry these.\naddresses = {listed}\n"
    );
    write_private(&dir.join(settings::FILE), text.as_bytes())?;
    Ok(Initialised { addresses })
}

fn with_port(address: &str, port: u16) -> anyhow::Result<String> {
    match address.parse::<tonic::codegen::http::uri::Authority>() {
        Ok(parsed) if parsed.port_u16().is_some() && !address.contains('@') => {
            Ok(address.to_owned())
        }
        Ok(parsed) if parsed.host() == address => Ok(format!("{address}:{port}")),
        _ => bail!(
            "`{address}` is not an address; write HOST or HOST:PORT, with an IPv6 address in brackets"
        ),
    }
}
