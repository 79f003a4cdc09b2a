//! `operator add`, `list`, `revoke`, `renew` and `rescue`.

use std::path::{Path, PathBuf};

use clap::{Args, Subcommand};
use drover_proto::pb::access_client::AccessClient;
use drover_proto::{Credentials, FleetName, NewKey, now_ms, pb, renewal};
use serde_json::{Value, json};
use tempfile::NamedTempFile;
use tonic::transport::Channel;

use super::apply::quoted;
use super::args::STATE_DIR;
use super::outcome::{Error, Exit, Outcome, Reply};
use super::render::text::{joined, row, table, timestamp};
use super::session::Session;
use crate::server;

#[derive(Subcommand)]
pub enum OperatorCommand {
    /// Make the config file of a new operator or viewer
    Add(Add),
    /// Show who has access, and until when
    List,
    /// End an operator's access, and its running commands, at once
    Revoke {
        /// As `drover operator list` shows it
        name: String,
    },
    /// Renew the certificate in your config file now; earlier copies work until they expire
    Renew,
    /// On the coordinator's machine: get a new config file when no operator's works
    Rescue {
        /// Who to become; earlier certificates of that name end
        #[arg(default_value = "admin")]
        name: String,
        /// The coordinator's state
        #[arg(long, default_value = STATE_DIR)]
        dir: PathBuf,
    },
}

#[derive(Args)]
pub struct Add {
    /// Shown in the history
    #[arg(value_parser = name)]
    name: String,
    /// May only read and plan
    #[arg(long)]
    viewer: bool,
    /// May see and change only fleets with such names, as in 'ci-*,lab', and may not administer
    #[arg(long, value_name = "PATTERNS", value_delimiter = ',')]
    fleets: Vec<String>,
    /// Where its config goes, which must not exist; `-` for stdout [default: NAME.toml]
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    /// Take the place of an operator of that name, whose certificates end
    #[arg(long)]
    replace: bool,
}

fn name(text: &str) -> Result<String, &'static str> {
    text.parse::<FleetName>().map(|_| text.to_owned()).map_err(|error| error.rule)
}

pub async fn operator(session: &Session, command: OperatorCommand) -> Outcome {
    match command {
        OperatorCommand::Add(args) => add(session, args).await,
        OperatorCommand::List => {
            let mut client = AccessClient::new(session.channel().await?);
            let listed = client.list_operators(pb::ListOperatorsRequest {}).await?.into_inner();
            let documents = Vec::from_iter(listed.operators.iter().map(document));
            Ok(Reply::new(list(&listed.operators), json!({"operators": documents})))
        }
        OperatorCommand::Revoke { name } => {
            let mut client = AccessClient::new(session.channel().await?);
            let entry =
                client.revoke_operator(pb::RevokeOperatorRequest { name }).await?.into_inner();
            let text = format!(
                "Revoked {} {}. Work that it has ordered goes on.",
                role(&entry),
                entry.name
            );
            Ok(Reply::new(text, json!({"operator": document(&entry)})))
        }
        OperatorCommand::Renew => renew(session).await,
        OperatorCommand::Rescue { name, dir } => rescue(session, name, &dir).await,
    }
}

/// The key is made here and never sent.
async fn issue(
    channel: Channel,
    own: Credentials,
    request: pb::AddOperatorRequest,
) -> Result<(Credentials, pb::OperatorEntry), Error> {
    let NewKey { key_pem, csr_pem } = NewKey::generate()?;
    let request = pb::AddOperatorRequest { csr_pem, ..request };
    let reply = AccessClient::new(channel).add_operator(request).await?.into_inner();
    let addresses = if reply.addresses.is_empty() { own.addresses } else { reply.addresses };
    let issued =
        Credentials { addresses, ca: own.ca, certificate: reply.certificate_pem, key: key_pem };
    Ok((issued, reply.operator.ok_or_else(Error::unknown_answer)?))
}

/// Asked first, because issuing may end a certificate that works.
fn check_writable(path: &Path) -> Result<(), Error> {
    let dir = path.parent().filter(|dir| !dir.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let tried =
        drover_proto::files::create_private_dir(dir).and_then(|()| NamedTempFile::new_in(dir));
    tried.map(drop).map_err(|error| unwritable(path, &error.kind().to_string()))
}

fn unwritable(path: &Path, why: &str) -> Error {
    let message = format!("cannot write {}: {why}; nothing was changed", quoted(path));
    Error::new(Exit::Usage, "Usage", message, "name another file")
}

async fn add(session: &Session, args: Add) -> Outcome {
    let Add { name, viewer, fleets, out, replace } = args;
    let out = out.unwrap_or_else(|| format!("{name}.toml").into());
    let to_stdout = out == Path::new("-");
    match () {
        () if to_stdout && session.json => return Err(unwritable(&out, "stdout is for --json")),
        () if to_stdout => {}
        () if out.symlink_metadata().is_ok() => return Err(unwritable(&out, "it exists")),
        () => check_writable(&out)?,
    }
    let request = pb::AddOperatorRequest { name, viewer, fleets, replace, ..Default::default() };
    let (channel, own) = session.open().await?;
    let (issued, entry) = issue(channel, own, request).await?;
    let added = format!("Added {} {}, for {}.", role(&entry), entry.name, reach(&entry));
    if to_stdout {
        let text = toml::to_string(&issued).map_err(anyhow::Error::from)?;
        return Ok(Reply::new(text, Value::Null).note(added));
    }
    issued.save(&out)?;
    let json = json!({"operator": document(&entry), "config": out.to_string_lossy()});
    Ok(Reply::new(format!("{added} Its key is in {}; keep that file secret.", quoted(&out)), json)
        .note("Next: hand it over, to be kept as ~/.config/drover/config.toml or named by DROVER_CONFIG."))
}

async fn renew(session: &Session) -> Outcome {
    let (path, channel) = (session.config()?, session.channel().await?);
    if !renewal::is_renewable(&path) {
        let message =
            format!("{} is read-only, so a new certificate could not be kept", quoted(&path));
        return Err(Error::new(Exit::Usage, "Usage", message, "run this on a writable copy"));
    }
    let checked = renewal::renew(&channel, &path, true).await;
    let checked = checked
        .map_err(|error| error.downcast::<tonic::Status>().map_or_else(Error::from, Error::from))?;
    let expires = timestamp(checked.renewed.ok_or_else(Error::unknown_answer)?.expires_ms);
    let text = format!("The certificate in {} is good until {expires}.", quoted(&path));
    Ok(Reply::new(text, json!({"config": path.to_string_lossy(), "expires": expires})))
}

async fn rescue(session: &Session, name: String, dir: &Path) -> Outcome {
    let (path, owner) = (session.config()?, server::owner_credentials(dir)?);
    let is_for_this = |held: Credentials| held.ca_fingerprint().ok() == owner.ca_fingerprint().ok();
    if path.symlink_metadata().is_ok() && !Credentials::load(&path).is_ok_and(is_for_this) {
        return Err(unwritable(&path, "it exists, and is no config for this coordinator"));
    }
    check_writable(&path)?;
    let channel = owner.connect().await.map_err(|error| {
        Error::unreachable(format!("{error:#}"), "start it first, with `systemctl start drover`")
    })?;
    let request = pb::AddOperatorRequest { name, replace: true, ..Default::default() };
    let (issued, entry) = issue(channel, owner, request).await?;
    issued.save(&path)?;
    let text = format!(
        "Operator {0}'s new certificate is in {1}. Earlier ones of {0} no longer work.",
        entry.name,
        quoted(&path)
    );
    Ok(Reply::new(text, json!({"operator": document(&entry), "config": path.to_string_lossy()})))
}

fn role(entry: &pb::OperatorEntry) -> &'static str {
    if entry.viewer { "viewer" } else { "operator" }
}

fn reach(entry: &pb::OperatorEntry) -> String {
    if entry.fleets.is_empty() { "all fleets".to_owned() } else { joined(&entry.fleets) }
}

fn list(operators: &[pb::OperatorEntry]) -> String {
    let rows = operators.iter().map(|it| {
        let access = match timestamp(it.expires_ms) {
            _ if !it.revoked_by.is_empty() => format!("revoked by {}", it.revoked_by),
            end if it.expires_ms < now_ms() => format!("expired at {end}"),
            end => format!("until {end}"),
        };
        row([&it.name, &role(it), &reach(it), &access, &it.added_by])
    });
    table("", &["NAME", "ROLE", "FLEETS", "ACCESS", "ADDED BY"], rows.collect())
}

fn document(entry: &pb::OperatorEntry) -> Value {
    let given = |text: &String| (!text.is_empty()).then(|| text.clone());
    json!({
        "name": entry.name, "role": role(entry), "fleets": entry.fleets,
        "expires": timestamp(entry.expires_ms), "added_by": given(&entry.added_by),
        "revoked": !entry.revoked_by.is_empty(), "revoked_by": given(&entry.revoked_by),
    })
}
