//! Keys of a cloud-config that Proxmox's own user data would silently win over.

use crate::fleet::CloudInit;
use crate::fleet::read::values::{ValueError, boolean, invalid};
use crate::fleet::yaml::tree::{Kind, Node};

fn flag(node: Option<&Node>) -> Option<bool> {
    boolean(node?.text()?).ok()
}

pub fn find(
    init: &CloudInit,
    config: &Node,
    errors: &mut Vec<ValueError>,
    warnings: &mut Vec<ValueError>,
) {
    let mut lost = |key: &str, remedy: &str| {
        let why = format!("sets `{key}`, which Proxmox's own user data would override");
        errors.push(invalid(why, format!("{remedy}; or set `mode: raw` to replace Proxmox's")));
    };
    let is_root = init.user.as_deref() == Some("root");

    for key in ["hostname", "fqdn"].into_iter().filter(|key| config.get(key).is_some()) {
        lost(
            key,
            "remove it: the guest takes the VM's `name`, and its domain from the network's `search`",
        );
    }
    if config.get("manage_etc_hosts").is_some_and(|it| flag(Some(it)) != Some(true)) {
        lost("manage_etc_hosts", "remove it");
    }
    // Proxmox writes `users: [default]` for every user but root.
    if config.get("users").is_some_and(|users| !is_root && !is_only_default(users)) {
        lost("users", "use `cloud_init.user` and `ssh_keys`, and add further users in `runcmd`");
    }
    if is_root && flag(config.get("disable_root")) == Some(true) {
        lost("disable_root", "remove it, or name another user than root");
    }
    if flag(config.get("chpasswd").and_then(|it| it.get("expire"))) == Some(true) {
        lost("chpasswd.expire", "expire the password in `runcmd`");
    }
    // Proxmox writes `package_upgrade: true` unless told not to, and never writes `false`.
    if flag(config.get("package_upgrade")) == Some(false) && init.upgrade != Some(false) {
        lost("package_upgrade", "use `cloud_init.upgrade: false`");
    }

    // Proxmox writes these only when they are set, which a template may do too.
    let optional = [
        ("user", "user", init.user.is_some()),
        ("password", "password", init.password.is_some()),
        ("ssh_authorized_keys", "ssh_keys", !init.ssh_keys.is_empty()),
    ];
    for (key, ours, is_set) in optional.into_iter().filter(|(key, ..)| config.get(key).is_some()) {
        let remedy = format!("move it to `cloud_init.{ours}`");
        if is_set {
            lost(key, &remedy);
        } else {
            let why = format!("sets `{key}`, which is lost if the template has its own");
            warnings.push(invalid(why, remedy));
        }
    }
    if flag(config.get("package_upgrade")) == Some(true) && init.upgrade == Some(false) {
        let hint = "keep one of them";
        errors.push(invalid("sets `package_upgrade`, but `cloud_init.upgrade` is false", hint));
    }
}

fn is_only_default(users: &Node) -> bool {
    match &users.kind {
        Kind::List(users) => matches!(users.as_slice(), [only] if only.text() == Some("default")),
        _ => users.text() == Some("default"),
    }
}
