//! `run`: one VM, as a fleet of its own whose file is written here.

use std::path::{Path, PathBuf};

use drover_client::{Allow, Scope};
use drover_proto::{VmName, pb};
use serde_json::{Value, json};

use super::{apply, ssh};
use crate::cli::args::RunArgs;
use crate::cli::{Error, Exit, Reason, Reply, Result, Session, terminal};
use crate::fleet;

/// What errors call the file.
const FILE_NAME: &str = "<drover run>";
/// The keys that ssh offers by default.
const KEYS: [&str; 5] = ["id_ed25519", "id_ecdsa", "id_rsa", "id_ed25519_sk", "id_ecdsa_sk"];

pub async fn run(session: &Session, mut args: RunArgs) -> Result<Reply> {
    if args.ssh && session.json {
        return Err(Error::usage(
            "--ssh gives the terminal to ssh, so there is no JSON",
            "leave out one of the two",
        ));
    }
    let name = args.name.as_ref().map_or_else(random_name, VmName::to_string);
    let text = format!("{:#}\n", fleet_file(&args, &name, &public_keys(&args.ssh_keys)?));
    let source =
        fleet::load_text(FILE_NAME, text).map_err(|it| Error::usage(it.message, it.hint))?;
    let parsed = fleet::parse(&source);
    // An apply would change that fleet, or delete its VMs.
    let client = session.connect().await?;
    if client.status(&name).await.is_ok_and(|it| it.vms.iter().all(|vm| vm.fleet == name)) {
        let hint = format!("`drover status {name}` shows it; for a new VM, give another --name");
        return Err(Error::new(
            Reason::FLEET_EXISTS,
            format!("fleet {name} exists; nothing was changed"),
            hint,
        ));
    }
    let plan =
        apply::plan_parsed(session, source, &parsed, Path::new(""), apply::Intent::of(&args.run))
            .await?;
    let only_makes =
        |it: &pb::Action| matches!(it.kind(), pb::action::Kind::Create | pb::action::Kind::Import);
    if plan.reply.unchanged > 0 || !plan.reply.actions.iter().all(only_makes) {
        return Err(drover_client::Error::Stale.into());
    }
    // `--expires` is itself the consent. Should the fleet have appeared meanwhile, no volume of it was shown.
    args.run.allow.extend(args.expires.map(|_| Allow::Delete));
    let scope = if args.run.yes { Scope::ThisFile } else { Scope::ThisPlan };
    let (reply, vms) = apply::carry_out(session, &plan, scope, &args.run, Path::new("")).await?;
    match vms.first() {
        Some(vm) if reply.exit == Exit::Done && args.ssh => {
            terminal::stdout(&reply.text);
            terminal::stderr(&format!(
                "`drover ssh {name}` comes back here, and `drover destroy {name}` deletes it."
            ));
            Err(ssh::exec(vm, None, ssh::FIRST_LOGIN, &[]))
        }
        _ if reply.exit == Exit::Done && !args.run.detach => {
            Ok(reply.note(format!("Next: drover ssh {name}")))
        }
        _ => Ok(reply),
    }
}

fn random_name() -> String {
    let bytes =
        ring::rand::generate::<[u8; 2]>(&ring::rand::SystemRandom::new()).map(|it| it.expose());
    format!("vm-{}", hex::encode(bytes.unwrap_or_default()))
}

fn public_keys(given: &[PathBuf]) -> Result<Vec<PathBuf>> {
    if !given.is_empty() {
        return Ok(given.to_vec());
    }
    let folder = std::env::home_dir().unwrap_or_default().join(".ssh");
    let found = Vec::from_iter(
        KEYS.iter().map(|key| folder.join(format!("{key}.pub"))).filter(|it| it.exists()),
    );
    if found.is_empty() {
        let message =
            format!("there is no public key in {}, so nobody could log in", folder.display());
        return Err(Error::usage(
            message,
            "make one with `ssh-keygen`, or name one with --ssh-key",
        ));
    }
    Ok(found)
}

/// JSON is YAML, and quotes whatever the options hold.
fn fleet_file(args: &RunArgs, name: &str, keys: &[PathBuf]) -> Value {
    let keys = Value::from_iter(keys.iter().map(|path| json!({"file": path.to_string_lossy()})));
    let mut file = json!({
        "version": 1, "fleet": name, "cluster": args.cluster,
        "networks": {"net": {"bridge": args.bridge, "subnet": args.ip.map(|it| it.trunc().to_string()), "gateway": args.gateway}},
        "groups": {"vm": {
            "name": name, "image": args.image, "memory": args.memory, "cores": args.cores, "disk": args.disk,
            "storage": args.storage, "networks": ["net"], "expires": args.expires.map(|it| it.to_string()),
            "cloud_init": {"user": args.user, "ssh_keys": keys, "packages": args.ip.is_none().then_some(["qemu-guest-agent"])},
            "overrides": args.ip.map(|it| json!({name: {"ip": it.addr()}})),
        }},
    });
    remove_nulls(&mut file);
    file
}

fn remove_nulls(value: &mut Value) {
    if let Value::Object(map) = value {
        map.retain(|_, value| !value.is_null());
        map.values_mut().for_each(remove_nulls);
    }
}
