//! `drover init`: a new CA, store and first operator.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use drover_proto::files::{create_private_dir, write_private};
use drover_proto::{Certificate, Credentials, Identity};

use crate::server::auth::check_operator_name;
use crate::server::data_dir::{SECRET_KEY_FILE, STORE_FILE, settings};
use crate::server::pki::{Authority, CA_FILE, Lifetimes, random};
use crate::store::Sqlite;

pub struct InitOptions {
    pub dir: PathBuf,
    pub listen: SocketAddr,
    /// Where nodes and operators reach the coordinator. By default this host's name and address.
    pub addresses: Vec<String>,
    pub operator: String,
    /// Where the operator's credentials go.
    pub config: PathBuf,
    /// Accept an existing coordinator as it is, if `config` is for it.
    pub may_exist: bool,
}

pub struct Initialised {
    pub addresses: Vec<String>,
    pub operator: String,
    pub is_new: bool,
}

/// Keeps whatever an earlier run that did not finish has made.
pub fn init(options: InitOptions) -> Result<Initialised> {
    let InitOptions { dir, listen, addresses, operator, config, may_exist } = options;
    let exists = dir.join(settings::FILE).exists();
    ensure!(
        may_exist || !exists,
        "{} already holds a coordinator, whose CA its nodes trust; use it, or pass another --dir",
        dir.display()
    );
    let config_owner = operator_of(&config, &dir);
    ensure!(
        config_owner.is_some() || !config.exists(),
        "{} already holds an operator's key; move it away, or pass another --config",
        config.display()
    );
    if exists {
        let operator = config_owner.with_context(|| {
            format!(
                "{} already holds a coordinator, and {} is missing; name your config with --config, or run `drover operator rescue`",
                dir.display(),
                config.display()
            )
        })?;
        let addresses = settings::read(&dir)?.addresses;
        return Ok(Initialised { addresses, operator, is_new: false });
    }
    check_operator_name(&operator).map_err(anyhow::Error::msg)?;
    let addresses = match &addresses[..] {
        [] if listen.ip().is_unspecified() => own_addresses(listen)?,
        [] => vec![listen.to_string()],
        given => with_default_port(given, listen.port())?,
    };

    create_private_dir(&dir)
        .with_context(|| format!("cannot make {}; run as root, or pass --dir", dir.display()))?;
    let authority = if dir.join(CA_FILE).exists() {
        Authority::load(&dir)?
    } else {
        Authority::create(&dir).with_context(|| format!("cannot write in {}", dir.display()))?
    };
    for (name, contents) in [(SECRET_KEY_FILE, &random::<32>()?[..]), (STORE_FILE, &[][..])] {
        if !dir.join(name).exists() {
            write_private(&dir.join(name), contents)?;
        }
    }
    Sqlite::open(&dir.join(STORE_FILE))?;
    let operator = config_owner.unwrap_or(operator);
    let (identity, life) = (Identity::Operator(operator.clone()), Lifetimes::default().operator);
    authority.credentials(&identity, life, &addresses)?.save(&config)?;
    // Last, because it is what marks the folder as set up.
    let listed = toml::Value::from(addresses.clone());
    let text = format!(
        "listen = \"{listen}\"\n# Where nodes reach this coordinator. Join tokens carry these.\naddresses = {listed}\n"
    );
    write_private(&dir.join(settings::FILE), text.as_bytes())?;
    Ok(Initialised { addresses, operator, is_new: true })
}

/// Whose config it is, if it is one for the CA in this folder.
fn operator_of(config: &Path, dir: &Path) -> Option<String> {
    let held = Credentials::load(config).ok()?;
    let issuer = Certificate::from_pem(&held.ca).ok()?.fingerprint;
    let own = Authority::load(dir).ok()?.certificate().ok()?.fingerprint;
    match Certificate::from_pem(&held.certificate).ok()?.identity? {
        Identity::Operator(name) if issuer == own => Some(name),
        _ => None,
    }
}

/// For a moment's access by whoever can read the CA's key. The coordinator on this machine is tried first.
pub fn owner_credentials(dir: &Path) -> Result<Credentials> {
    let mut settings = settings::read(dir)?;
    match settings.listen.ip() {
        IpAddr::V4(ip) if ip.is_unspecified() => settings.listen.set_ip(Ipv4Addr::LOCALHOST.into()),
        IpAddr::V6(ip) if ip.is_unspecified() => settings.listen.set_ip(Ipv6Addr::LOCALHOST.into()),
        _ => {}
    }
    settings.addresses.insert(0, settings.listen.to_string());
    let life = time::Duration::minutes(5);
    Authority::load(dir)?.credentials(&Identity::Owner, life, &settings.addresses)
}

/// This host's name, and then its first address, because nodes often know no names but their own.
fn own_addresses(listen: SocketAddr) -> Result<Vec<String>> {
    let name = format!("{}:{}", nix::unistd::gethostname()?.to_string_lossy(), listen.port());
    let listed =
        Command::new("hostname").arg("-I").output().map(|ran| ran.stdout).unwrap_or_default();
    let ip = (String::from_utf8_lossy(&listed).split_whitespace())
        .filter_map(|word| word.parse::<IpAddr>().ok())
        .find(|ip| ip.is_ipv4() || listen.is_ipv6());
    let address = ip.map(|ip| SocketAddr::new(ip, listen.port()).to_string());
    Ok([name].into_iter().chain(address).collect())
}

pub fn with_default_port(addresses: &[String], port: u16) -> Result<Vec<String>> {
    let complete = |address: &String| match address.parse::<tonic::codegen::http::uri::Authority>()
    {
        Ok(parsed) if parsed.port_u16().is_some() && !address.contains('@') => Ok(address.clone()),
        Ok(parsed) if parsed.host() == address => Ok(format!("{address}:{port}")),
        _ => bail!(
            "`{address}` is not an address; write HOST or HOST:PORT, with an IPv6 address in brackets"
        ),
    };
    addresses.iter().map(complete).collect()
}
