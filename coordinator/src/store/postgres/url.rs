//! A `postgres://` URL. It may hold a password, so it is shown, and its errors are worded, without.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use anyhow::{anyhow, bail, ensure};
use percent_encoding::percent_decode_str;
use tokio_postgres::Config;
use tokio_postgres::config::{Host, SslMode, TargetSessionAttrs};

use super::tls::{Check, Tls};

const FORM: &str = "write postgres://USER:PASSWORD@HOST:PORT/DATABASE, \
                    with any of @ : / ? # % in the password percent-encoded";

#[derive(Clone)]
pub struct PostgresUrl {
    text: String,
    config: Box<Config>,
    pub(super) tls: Tls,
}

impl PostgresUrl {
    /// With its password.
    pub fn expose(&self) -> &str {
        &self.text
    }

    pub(super) fn config(&self) -> Config {
        let mut config = Config::clone(&self.config);
        if let (None, Ok(password)) = (config.get_password(), std::env::var("PGPASSWORD")) {
            config.password(password);
        }
        // A replica would grant the lock too.
        config.target_session_attrs(TargetSessionAttrs::ReadWrite);
        if config.get_connect_timeout().is_none() {
            config.connect_timeout(Duration::from_secs(4));
        }
        if config.get_application_name().is_none() {
            config.application_name("drover");
        }
        config
    }
}

impl FromStr for PostgresUrl {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        let text = text.trim();
        let rest = text.strip_prefix("postgres://").or(text.strip_prefix("postgresql://"));
        let rest = rest.ok_or_else(|| anyhow!("the store is not a PostgreSQL URL; {FORM}"))?;
        // Otherwise a part of the password would be taken for a host or a database, and shown.
        let authority = rest.split(['/', '?']).next().unwrap_or_default();
        ensure!(
            rest.matches('@').count() == usize::from(authority.contains('@')),
            "the store's URL has an @ out of place; {FORM}"
        );

        // The driver knows fewer of libpq's TLS options than people use.
        let (base, query) = text.split_once('?').unwrap_or((text, ""));
        let (mut tls, mut mode, mut others) = (Tls::default(), SslMode::Prefer, Vec::new());
        for option in query.split('&').filter(|option| !option.is_empty()) {
            let (name, value) = option.split_once('=').unwrap_or((option, ""));
            let value = percent_decode_str(value).decode_utf8_lossy();
            match (name, &*value) {
                ("sslmode", "disable") => mode = SslMode::Disable,
                ("sslmode", "allow" | "prefer") => mode = SslMode::Prefer,
                ("sslmode", "require") => mode = SslMode::Require,
                ("sslmode", "verify-ca") => (mode, tls.check) = (SslMode::Require, Check::Issuer),
                ("sslmode", "verify-full") | ("sslrootcert", "system") => {
                    (mode, tls.check) = (SslMode::Require, Check::IssuerAndName);
                }
                ("sslmode", other) => bail!(
                    "the store's sslmode `{other}` is none of disable, prefer, require, verify-ca and verify-full"
                ),
                ("sslrootcert", path) => tls.roots = Some(PathBuf::from(path)),
                ("sslcert", path) => tls.certificate = Some(PathBuf::from(path)),
                ("sslkey", path) => tls.key = Some(PathBuf::from(path)),
                _ => others.push(option),
            }
        }
        let mut config: Config =
            format!("{base}?{}", others.join("&")).parse().map_err(|error| {
                anyhow!("the store's URL is not valid: {}; {FORM}", super::errors::describe(&error))
            })?;
        ensure!(
            !config.get_hosts().is_empty() || !config.get_hostaddrs().is_empty(),
            "the store's URL names no host; {FORM}, or end it with ?host=/run/postgresql for a socket"
        );
        ensure!(
            mode != SslMode::Disable || tls.check == Check::Nothing,
            "the store's URL both disables TLS and asks to verify it"
        );
        if tls.check != Check::Nothing {
            mode = SslMode::Require;
        }
        config.ssl_mode(mode);
        Ok(Self { text: text.to_owned(), config: Box::new(config), tls })
    }
}

impl fmt::Display for PostgresUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ports = self.config.get_ports();
        let host = |(position, host): (usize, &Host)| {
            let port = ports.get(position).or(ports.first()).unwrap_or(&5432);
            match host {
                Host::Tcp(name) if name.contains(':') => format!("[{name}]:{port}"),
                Host::Tcp(name) => format!("{name}:{port}"),
                Host::Unix(path) => path.to_string_lossy().replace('/', "%2F"),
            }
        };
        let hosts = Vec::from_iter(self.config.get_hosts().iter().enumerate().map(host));
        let user = self.config.get_user().map(|user| format!("{user}@")).unwrap_or_default();
        let database = self.config.get_dbname().unwrap_or_default();
        write!(f, "postgres://{user}{}/{database}", hosts.join(","))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn neither_a_url_nor_its_error_shows_the_password() {
        let shown = |text: &str| match text.parse::<PostgresUrl>() {
            Ok(url) => url.to_string(),
            Err(error) => format!("{error:#}"),
        };
        assert_eq!(shown("postgres://u:hunter2@a,[::1]:6/d"), "postgres://u@a:5432,[::1]:6/d");
        for text in [
            "postgresql://u@a/d?password=hunter2&sslmode=verify-full",
            "postgres://u:x@hunter2@a/d",
            "postgres://u:x/hunter2@a/d",
            "postgres://u:x?hunter2@a/d",
            "postgres://u:hunter2/d",
            "postgres://u:hunter2@a/d?sslmode=yes",
            "postgres://u:hunter2@a/d?colour=red",
            "postgres://u:hunter2@/d",
            "mysql://u:hunter2@a/d",
            "host=a password=hunter2",
        ] {
            assert!(!shown(text).contains("hunter2"), "{}", shown(text));
        }
    }
}
