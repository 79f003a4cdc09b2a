//! Keys of a cloud-config that Proxmox's own user data would silently win over.

use super::{config, jinja};
use crate::fleet::CloudInit;
use crate::fleet::read::values::{ValueError, boolean, invalid};
use crate::fleet::yaml::tree::{Kind, Node};

fn flag(node: Option<&Node>) -> Option<bool> {
    boolean(node?.text()?).ok()
}

#[derive(Default)]
pub struct Findings {
    pub errors: Vec<ValueError>,
    pub warnings: Vec<ValueError>,
}

/// What becomes of a list that Proxmox's user data has too.
#[derive(PartialEq)]
pub enum Lists {
    Joined,
    Lost,
}

/// Whether it has a list that Proxmox is certain to write too.
pub fn shares_lists(init: &CloudInit, config: &Node) -> bool {
    let has_keys = config.get("ssh_authorized_keys").is_some() && !init.ssh_keys.is_empty();
    has_keys || shares_users(init, config)
}

/// Proxmox writes `users: [default]` for every user but root.
fn shares_users(init: &CloudInit, config: &Node) -> bool {
    init.user.as_deref() != Some("root")
        && config.get("users").is_some_and(|it| !is_only_default(it))
}

/// cloud-init joins only a list with a list.
pub fn require_list(config: &Node, key: &str, found: &mut Findings) {
    let may_be_list = |it: &Node| {
        matches!(it.kind, Kind::List(_))
            || it.plain().is_some_and(|it| it.contains(jinja::EXPRESSION))
    };
    if config.get(key).is_some_and(|it| !may_be_list(it)) {
        found.errors.push(config::not_a_list(key));
    }
}

fn check_lists(init: &CloudInit, config: &Node, lists: Lists, found: &mut Findings) {
    if lists == Lists::Joined {
        require_list(config, "ssh_authorized_keys", found);
    } else if config.get("ssh_authorized_keys").is_some() {
        let why = "sets `ssh_authorized_keys`, which is lost if the template has its own";
        found.warnings.push(invalid(why, "move it to `cloud_init.ssh_keys`"));
    }
    if !shares_users(init, config) {
        return;
    }
    require_list(config, "users", found);
    let Some(Kind::List(users)) = config.get("users").map(|users| &users.kind) else { return };
    let is_ours = |name: &Node| name.text().is_some() && name.text() == init.user.as_deref();
    for user in users.iter().filter(|user| user.get("name").is_some_and(is_ours)) {
        let preset = ["shell", "sudo", "gecos", "lock_passwd"];
        if let Some(key) = preset.into_iter().find(|key| user.get(key).is_some()) {
            let why = format!(
                "sets `{key}` for `cloud_init.user`, where older cloud-init keeps the image's default"
            );
            let hint = "name that user only in `users`, with its `ssh_authorized_keys`";
            found.warnings.push(invalid(why, hint));
        }
    }
}

pub fn find(init: &CloudInit, config: &Node, lists: Lists, found: &mut Findings) {
    check_lists(init, config, lists, found);
    let Findings { errors, warnings } = found;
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
    let optional = [("user", init.user.is_some()), ("password", init.password.is_some())];
    for (key, is_set) in optional.into_iter().filter(|(key, ..)| config.get(key).is_some()) {
        let remedy = format!("move it to `cloud_init.{key}`");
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
