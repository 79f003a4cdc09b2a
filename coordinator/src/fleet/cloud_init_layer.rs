//! The `cloud_init` map of one layer, and the checks that need all layers.

use std::rc::Rc;

use drover_proto::StorageId;

use super::cloud_init::{self, Scope};
use super::reader::{Field, Reader, Setting};
use super::secrets::Purpose;
use super::values::{self, boolean, keyword};
use super::{At, CloudInit, Place, Secret, keys, ssh_keys};

#[derive(Clone)]
pub struct CloudInitLayer {
    user: Setting<At<String>>,
    password: Setting<At<Secret>>,
    ssh_keys: Setting<At<Rc<[String]>>>,
    packages: Setting<At<Rc<[String]>>>,
    upgrade: Setting<At<bool>>,
    user_data: Setting<At<UserData>>,
    storage: Setting<At<StorageId>>,
    raw: Setting<At<bool>>,
    render: Setting<bool>,
}

#[derive(Clone)]
struct UserData {
    tidied: Secret,
    exact: Option<Secret>,
}

/// Whether a `user_data` scalar names a file rather than being the data.
pub fn is_path(text: &str) -> bool {
    !(text.contains('\n') || text.contains(": ") || text.trim_start().starts_with(['#', '{']))
}

impl CloudInitLayer {
    pub fn read(r: &mut Reader<'_>, field: &Field<'_>) -> Option<At<Self>> {
        let f = r.map(field, keys::CLOUD_INIT)?;
        let layer = Self {
            user: f.setting("user", |it| r.value(it, values::user)),
            password: f.setting("password", |it| password(r, it)),
            ssh_keys: f.setting("ssh_keys", |it| {
                let keys = ssh_keys::read(r, it)?;
                Some(r.at(it, keys.into()))
            }),
            packages: f.setting("packages", |it| {
                let packages = r.list(it, 2000, |r, it| r.bare(it, values::package))?;
                Some(r.at(it, packages.into()))
            }),
            upgrade: f.setting("upgrade", |it| r.value(it, boolean)),
            user_data: f.setting("user_data", |it| {
                let content = r.content(it, Purpose::Other, is_path)?;
                let unchanged = content.exact.as_ref() == Some(&content.text);
                let tidied = Secret::new(content.text);
                let exact =
                    if unchanged { Some(tidied.clone()) } else { content.exact.map(Secret::new) };
                Some(r.at(it, UserData { tidied, exact }))
            }),
            storage: f.setting("storage", |it| r.value(it, values::name)),
            raw: f.setting("mode", |it| r.value(it, keyword(&[("merge", false), ("raw", true)]))),
            render: f.setting("render", |it| r.bare(it, boolean)),
        };
        Some(r.at(field, layer))
    }

    pub fn over(&self, lower: &Self) -> Self {
        Self {
            user: self.user.over(&lower.user),
            password: self.password.over(&lower.password),
            ssh_keys: self.ssh_keys.over(&lower.ssh_keys),
            packages: self.packages.over(&lower.packages),
            upgrade: self.upgrade.over(&lower.upgrade),
            user_data: self.user_data.over(&lower.user_data),
            storage: self.storage.over(&lower.storage),
            raw: self.raw.over(&lower.raw),
            render: self.render.over(&lower.render),
        }
    }

    /// `user_data` is left out when it has an error, so that the planner does not meet it again.
    pub fn finish(&self, r: &mut Reader<'_>, scope: &Scope) -> CloudInit {
        let list =
            |it: &Setting<At<Rc<[String]>>>| it.get().map(|it| it.to_vec()).unwrap_or_default();
        let mut init = CloudInit {
            user: self.user.cloned().map(|it| it.value),
            password: self.password.cloned().map(|it| it.value),
            ssh_keys: list(&self.ssh_keys),
            packages: list(&self.packages),
            upgrade: self.upgrade.get().map(|it| it.value),
            user_data: None,
            storage: self.storage.cloned(),
            raw: self.raw.get().is_some_and(|raw| raw.value),
            render: self.render.cloned().unwrap_or(false),
        };
        init.user_data = match self.raw.get().filter(|raw| raw.value) {
            Some(mode) => self.raw_data(r, &mode.place),
            None if self.raw.is_bad() => None,
            None => self.user_data.get().map(|data| data.with(data.tidied.clone())),
        };
        let Some(data) = &init.user_data else { return init };
        let affordable = r.spend(&data.place, data.expose().len()).is_some();
        let findings =
            if affordable { cloud_init::check(&init, scope) } else { Default::default() };
        if !affordable || !findings.errors.is_empty() {
            init.user_data = None;
        }
        findings.errors.into_iter().for_each(|problem| r.errors.add(problem));
        findings.warnings.into_iter().for_each(|problem| r.warnings.add(problem));
        init
    }

    fn raw_data(&self, r: &mut Reader<'_>, mode: &Place) -> Option<At<Secret>> {
        let filled = |it: &Setting<At<Rc<[String]>>>| {
            it.get().filter(|it| !it.is_empty()).map(|it| it.place.clone())
        };
        let ineffective = [
            ("user", self.user.cloned().map(|it| it.place)),
            ("password", self.password.cloned().map(|it| it.place)),
            ("ssh_keys", filled(&self.ssh_keys)),
            ("packages", filled(&self.packages)),
            ("upgrade", self.upgrade.cloned().map(|it| it.place)),
        ];
        for (key, place) in ineffective {
            let Some(place) = place else { continue };
            let message = format!("{} would have no effect, as {} is `raw`", place.path, mode.path);
            let hint = format!(
                "say it in `user_data` and remove it here; if it is inherited, write `{key}: null` beside `mode`"
            );
            r.error(&place, message, hint);
        }
        let Some(data) = self.user_data.get() else {
            if !self.user_data.is_bad() {
                r.error(
                    mode,
                    format!("{} is `raw`, but there is no `user_data`", mode.path),
                    "add it",
                );
            }
            return None;
        };
        if data.exact.is_none() {
            let message = format!("{} is UTF-16 or begins with a byte-order mark", data.place.path);
            let hint = "`mode: raw` passes it on byte for byte; save it as UTF-8 without a BOM";
            r.error(&data.place, message, hint);
        }
        Some(data.with(data.exact.clone()?))
    }
}

fn password(r: &mut Reader<'_>, field: &Field<'_>) -> Option<At<Secret>> {
    let password = r.secret(field)?;
    let fault = if password.is_empty() {
        "is empty"
    } else if password.contains(char::is_control) {
        "holds a line break or another control character"
    } else if password.len() > 256 {
        "is longer than 256 bytes"
    } else if password.starts_with("$y$") {
        let message = format!("{} is a yescrypt hash, which Proxmox would hash again", field.path);
        return r.refuse(field, message, "give the password, or a hash from `openssl passwd -6`");
    } else {
        return Some(r.at(field, Secret::new(password)));
    };
    r.refuse(field, format!("{} {fault}", field.path), "give a password, or its hash, on one line")
}
