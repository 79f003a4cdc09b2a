//! `operator add`, `list`, `revoke`, `renew` and `rescue`.

use std::path::Path;

use drover_client::{Error as ClientError, rescue_operator};
use drover_proto::{Credentials, Size, now_ms, pb};
use serde_json::{Value, json};
use tempfile::NamedTempFile;

use crate::cli::args::{AddOperatorArgs, OperatorCommand};
use crate::cli::render::text::{joined, row, shell_quoted, table, timestamp};
use crate::cli::{Error, Reason, Reply, Result, Session, json};
use crate::server;

const ANOTHER_FILE: &str = "name another file";

pub async fn run(session: &Session, command: OperatorCommand) -> Result<Reply> {
    match command {
        OperatorCommand::Add(args) => add(session, args).await,
        OperatorCommand::List => {
            let operators = session.connect().await?.list_operators().await?;
            let documents = Vec::from_iter(operators.iter().map(document));
            Ok(Reply::new(list(&operators), json!({"operators": documents})))
        }
        OperatorCommand::Revoke { name } => {
            let entry = session.connect().await?.revoke_operator(name).await?;
            let (role, name) = (role(&entry), &entry.name);
            let text = format!("Revoked {role} {name}. Work that it has ordered goes on.");
            Ok(Reply::new(text, json!({"operator": document(&entry)})))
        }
        OperatorCommand::Renew => {
            let path = session.config_path()?;
            let expires = timestamp(session.connect().await?.renew_certificate().await?.expires_ms);
            let text =
                format!("The certificate in {} is good until {expires}.", shell_quoted(&path));
            Ok(Reply::new(text, json!({"config": path.to_string_lossy(), "expires": expires})))
        }
        OperatorCommand::Rescue { name, state } => rescue(session, name, &state.dir).await,
    }
}

/// Checked first, because issuing may revoke a certificate that works.
fn check_writable(path: &Path) -> Result<()> {
    let dir = path.parent().filter(|dir| !dir.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let tried =
        drover_proto::files::create_private_dir(dir).and_then(|()| NamedTempFile::new_in(dir));
    tried.map(drop).map_err(|error| Error::unwritable(path, error.kind(), ANOTHER_FILE))
}

async fn add(session: &Session, args: AddOperatorArgs) -> Result<Reply> {
    let AddOperatorArgs {
        name,
        viewer,
        fleets,
        out,
        replace,
        max_vms,
        max_memory,
        max_disk,
        bridges,
    } = args;
    let [memory_bytes, disk_bytes] = [max_memory, max_disk].map(|size| size.map(|it| it.0));
    let quota = Some(pb::Quota { vms: max_vms, memory_bytes, disk_bytes, bridges });
    let out = out.unwrap_or_else(|| format!("{name}.toml").into());
    let to_stdout = out == Path::new("-");
    let unwritable = |why| Error::unwritable(&out, why, ANOTHER_FILE);
    match to_stdout {
        true if session.json => return Err(unwritable("stdout is for --json")),
        true => {}
        false if out.symlink_metadata().is_ok() => return Err(unwritable("it exists")),
        false => check_writable(&out)?,
    }
    let request =
        pb::AddOperatorRequest { name, viewer, fleets, replace, quota, ..Default::default() };
    let (issued, entry) = session.connect().await?.add_operator(request).await?;
    let limits =
        entry.quota.as_ref().map(|_| format!(", with {}", quota_use(&entry))).unwrap_or_default();
    let added = format!("Added {} {}, for {}{limits}.", role(&entry), entry.name, scope(&entry));
    if to_stdout {
        let text = toml::to_string(&issued).map_err(anyhow::Error::from)?;
        return Ok(Reply::new(text, Value::Null).note(added));
    }
    issued.save(&out)?;
    let json = json!({"operator": document(&entry), "config": out.to_string_lossy()});
    let text = format!("{added} Its key is in {}; keep that file secret.", shell_quoted(&out));
    let next =
        "Next: hand it over, to be kept as ~/.config/drover/config.toml or named by DROVER_CONFIG.";
    Ok(Reply::new(text, json).note(next))
}

async fn rescue(session: &Session, name: String, dir: &Path) -> Result<Reply> {
    let (path, owner) = (session.config_path()?, server::owner_credentials(dir)?);
    let is_for_this = |old: Credentials| old.ca_fingerprint().ok() == owner.ca_fingerprint().ok();
    if path.symlink_metadata().is_ok() && !Credentials::load(&path).is_ok_and(is_for_this) {
        let why = "it exists, and is no config for this coordinator";
        return Err(Error::unwritable(&path, why, ANOTHER_FILE));
    }
    check_writable(&path)?;
    let (issued, entry) = rescue_operator(&owner, name).await.map_err(|error| match error {
        ClientError::Connect(_) => {
            Error::new(Reason::UNREACHABLE, error, "start it first, with `systemctl start drover`")
        }
        error => error.into(),
    })?;
    issued.save(&path)?;
    let (name, file) = (&entry.name, shell_quoted(&path));
    let text = format!(
        "Operator {name}'s new certificate is in {file}. Earlier ones of {name} no longer work."
    );
    Ok(Reply::new(text, json!({"operator": document(&entry), "config": path.to_string_lossy()})))
}

fn role(entry: &pb::OperatorEntry) -> &'static str {
    if entry.viewer { "viewer" } else { "operator" }
}

fn scope(entry: &pb::OperatorEntry) -> String {
    if entry.fleets.is_empty() { "all fleets".to_owned() } else { joined(&entry.fleets) }
}

/// Such as `3 of 20 VMs, 6G of 128G memory`.
fn quota_use(entry: &pb::OperatorEntry) -> String {
    let Some((quota, used)) = entry.quota.as_ref().zip(entry.used) else { return String::new() };
    let size = |limit: Option<u64>, used, what| {
        limit.map(|it| format!("{} of {} {what}", Size(used), Size(it)))
    };
    let parts = [
        quota.vms.map(|limit| format!("{} of {limit} VMs", used.vms)),
        size(quota.memory_bytes, used.memory_bytes, "memory"),
        size(quota.disk_bytes, used.disk_bytes, "disk"),
        (!quota.bridges.is_empty()).then(|| format!("bridges {}", quota.bridges.join(" "))),
    ];
    joined(parts.into_iter().flatten())
}

fn list(operators: &[pb::OperatorEntry]) -> String {
    let rows = operators.iter().map(|it| {
        let access = match timestamp(it.expires_ms) {
            _ if !it.revoked_by.is_empty() => format!("revoked by {}", it.revoked_by),
            end if it.expires_ms < now_ms() => format!("expired at {end}"),
            end => format!("until {end}"),
        };
        row([&it.name, &role(it), &scope(it), &access, &it.added_by, &quota_use(it)])
    });
    table("", &["NAME", "ROLE", "FLEETS", "ACCESS", "ADDED BY", "QUOTA"], rows.collect())
}

fn document(entry: &pb::OperatorEntry) -> Value {
    let quota = entry.quota.as_ref().zip(entry.used).map(|(quota, used)| {
        json!({
            "max_vms": quota.vms, "max_memory_bytes": quota.memory_bytes, "max_disk_bytes": quota.disk_bytes,
            "bridges": quota.bridges, "vms": used.vms, "memory_bytes": used.memory_bytes,
            "disk_bytes": used.disk_bytes,
        })
    });
    json!({
        "name": entry.name, "role": role(entry), "fleets": entry.fleets,
        "expires": timestamp(entry.expires_ms), "added_by": json::non_empty(&entry.added_by),
        "revoked": !entry.revoked_by.is_empty(), "revoked_by": json::non_empty(&entry.revoked_by), "quota": quota,
    })
}
