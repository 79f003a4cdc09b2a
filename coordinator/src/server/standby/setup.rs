//! `drover standby export` and `join`: a second machine gets the first one's CA, secret key and settings.

use std::net::SocketAddr;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use drover_proto::files::{create_private_dir, read_text, write_private};
use serde::{Deserialize, Serialize};

use crate::server::admin::init::with_default_port;
use crate::server::data_dir::{
    self, Location, SECRET_KEY_FILE, Settings, give_to_owner, settings, stores, with_setting,
};
use crate::server::pki::{CA_FILE, KEY_FILE};

#[derive(Serialize, Deserialize)]
struct StandbyBundle {
    ca: String,
    ca_key: String,
    /// In hex.
    secret_key: String,
    settings: String,
}

pub fn export_standby(dir: &Path, file: &Path) -> Result<()> {
    let store = Location::chosen(None, &settings::read(dir)?)?;
    ensure!(
        matches!(store, Location::Postgres(_)),
        "a standby needs a store in PostgreSQL; run `drover store move` first, or name it in {}",
        stores::STORE_VARIABLE
    );
    ensure!(!file.exists(), "{} is there already; name a new file", file.display());
    let read = |name: &str| {
        read_text(&dir.join(name))
            .with_context(|| format!("cannot read {name} in {}", dir.display()))
    };
    let bundle = StandbyBundle {
        ca: read(CA_FILE)?,
        ca_key: read(KEY_FILE)?,
        secret_key: hex::encode(data_dir::secret_key(dir)?),
        settings: with_setting(&read(settings::FILE)?, "store", store.expose().into())?,
    };
    write_private(file, &serde_json::to_vec_pretty(&bundle)?)
        .with_context(|| format!("cannot write {}", file.display()))
}

/// Gives the store, which has been reached from here, and this coordinator's addresses.
pub fn join_standby(
    dir: &Path,
    file: &Path,
    listen: SocketAddr,
    addresses: &[String],
) -> Result<(Location, Vec<String>)> {
    ensure!(
        !dir.join(settings::FILE).exists(),
        "{} already holds a coordinator; pass another --dir",
        dir.display()
    );
    let text = read_text(file).with_context(|| format!("cannot read {}", file.display()))?;
    // The parsers' own errors would quote keys and passwords.
    let parse = || {
        let bundle: StandbyBundle = serde_json::from_str(&text).ok()?;
        let first: Settings = toml::from_str(&bundle.settings).ok()?;
        Some((hex::decode(&bundle.secret_key).ok()?, first, bundle))
    };
    let (secret_key, first, bundle) = parse().ok_or_else(|| {
        anyhow!("{} is not what this release's `drover standby export` writes", file.display())
    })?;

    let addresses = with_default_port(addresses, listen.port())?;
    if let Some(taken) = addresses.iter().find(|address| first.addresses.contains(address)) {
        bail!("{taken} is the first coordinator's address; give this machine's with --address");
    }
    let store = Location::chosen(None, &first)?;
    let Location::Postgres(url) = &store else { bail!("a standby needs a store in PostgreSQL") };
    let connected = stores::connect_postgres(&secret_key, url);
    connected.and_then(|store| stores::expect_store(store, url)).map_err(|error| {
        let variable = stores::STORE_VARIABLE;
        anyhow!("{error:#}; if this machine reaches it by another URL, put that in {variable}")
    })?;

    let mut text = with_setting(&bundle.settings, "store", store.expose().into())?;
    text = with_setting(&text, "listen", listen.to_string().into())?;
    text = with_setting(&text, "addresses", addresses.clone().into())?;
    create_private_dir(dir)
        .with_context(|| format!("cannot make {}; run as root, or pass --dir", dir.display()))?;
    // The settings last, because they are what marks the folder as set up.
    for (name, contents) in [
        (CA_FILE, bundle.ca.as_bytes()),
        (KEY_FILE, bundle.ca_key.as_bytes()),
        (SECRET_KEY_FILE, &secret_key),
        (settings::FILE, text.as_bytes()),
    ] {
        write_private(&dir.join(name), contents)
            .with_context(|| format!("cannot write in {}", dir.display()))?;
    }
    give_to_owner(dir)?;
    Ok((store, addresses))
}
