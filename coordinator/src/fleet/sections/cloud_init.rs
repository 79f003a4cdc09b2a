//! The `cloud_init` map of one layer, and the checks that need all layers.

use std::rc::Rc;

use drover_proto::StorageId;

use super::ssh_keys;
use crate::fleet::cloud_init::{self, Scope};
use crate::fleet::read::resolver::Purpose;
use crate::fleet::read::values::{self, boolean};
use crate::fleet::read::{Field, Layered, Reader, references};
use crate::fleet::text::is_user_data_path;
use crate::fleet::{CloudInit, Secret, Span, Spanned, known_keys};

type List = Layered<Spanned<Rc<[String]>>>;

#[derive(Clone)]
pub struct CloudInitLayer {
    user: Layered<Spanned<String>>,
    password: Layered<Spanned<Secret>>,
    ssh_keys: List,
    packages: List,
    upgrade: Layered<Spanned<bool>>,
    user_data: Layered<Spanned<UserData>>,
    storage: Layered<Spanned<StorageId>>,
    raw: Layered<Spanned<bool>>,
    render: Layered<bool>,
}

#[derive(Clone)]
struct UserData {
    normalized: Secret,
    exact: Option<Secret>,
}

impl CloudInitLayer {
    pub fn read(r: &mut Reader, field: &Field) -> Option<Spanned<Self>> {
        let f = r.map(field, known_keys::CLOUD_INIT)?;
        let layer = Self {
            user: f.read("user", |it| r.value(it, values::user)),
            password: f.read("password", |it| password(r, it)),
            ssh_keys: f.read("ssh_keys", |it| {
                let keys = ssh_keys::read(r, it)?;
                Some(r.spanned(it, keys.into()))
            }),
            packages: f.read("packages", |it| {
                let packages = r.list(it, 2000, |r, it| r.unspanned(it, values::package))?;
                Some(r.spanned(it, packages.into()))
            }),
            upgrade: f.read("upgrade", |it| r.value(it, boolean)),
            user_data: f.read("user_data", |it| user_data(r, it)),
            storage: f.read("storage", |it| r.value(it, values::name)),
            raw: f.read("mode", |it| r.word(it).map(|mode| mode.with(mode.value == "raw"))),
            render: f.read("render", |it| r.unspanned(it, boolean)),
        };
        Some(r.spanned(field, layer))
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
    pub fn finish(&self, r: &mut Reader, scope: &Scope) -> CloudInit {
        let list = |it: &List| it.get().map(|it| it.to_vec()).unwrap_or_default();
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
            None if self.raw.is_invalid() => None,
            None => self.user_data.get().map(|data| data.with(data.normalized.clone())),
        };
        if !cloud_init::check(r, &init, scope) {
            init.user_data = None;
        }
        init
    }

    fn raw_data(&self, r: &mut Reader, mode: &Span) -> Option<Spanned<Secret>> {
        let filled = |it: &List| it.get().filter(|it| !it.is_empty()).map(|it| it.place.clone());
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
            if !self.user_data.is_invalid() {
                let message = format!("{} is `raw`, but there is no `user_data`", mode.path);
                r.error(mode, message, "add it");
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

fn user_data(r: &mut Reader, field: &Field) -> Option<Spanned<UserData>> {
    r.charge(&r.span(field), 0)?;
    let content = references::content(r, field, Purpose::UserData, is_user_data_path)?;
    let readable = cloud_init::readable(&content.text);
    let unpacked = readable.as_ref().map_or(0, |it| it.len().saturating_sub(content.text.len()));
    r.charge(&r.span(field), unpacked)?;
    let text = readable.unwrap_or(content.text);
    let unchanged = content.exact.as_ref() == Some(&text);
    let normalized = Secret::new(text);
    let exact = unchanged.then(|| normalized.clone()).or_else(|| content.exact.map(Secret::new));
    Some(r.spanned(field, UserData { normalized, exact }))
}

fn password(r: &mut Reader, field: &Field) -> Option<Spanned<Secret>> {
    let password = references::secret(r, field)?;
    let why = if password.is_empty() {
        "is empty"
    } else if password.contains(char::is_control) {
        "holds a line break or another control character"
    } else if password.len() > 256 {
        "is longer than 256 bytes"
    } else if password.starts_with("$y$") {
        let message = format!("{} is a yescrypt hash, which Proxmox would hash again", field.path);
        return r.refuse(field, message, "give the password, or a hash from `openssl passwd -6`");
    } else {
        return Some(r.spanned(field, Secret::new(password)));
    };
    r.refuse(field, format!("{} {why}", field.path), "give a password, or its hash, on one line")
}
