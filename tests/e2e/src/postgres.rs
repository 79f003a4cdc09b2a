//! A throw-away PostgreSQL server on loopback. The coordinator's store tests use this file too.

use std::net::TcpListener;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use nix::unistd::{User, geteuid};
use tempfile::TempDir;

/// The user `drover`, who is no superuser, owns the database `drover`.
pub struct Database {
    home: TempDir,
    pub port: u16,
}

/// PostgreSQL refuses to run as root.
fn unprivileged() -> Option<User> {
    geteuid().is_root().then(|| User::from_name("nobody").unwrap().unwrap())
}

fn program(name: &str) -> PathBuf {
    let releases = std::fs::read_dir("/usr/lib/postgresql").into_iter().flatten().flatten();
    let bins = releases.map(|release| release.path().join("bin"));
    let newest = bins.filter(|bin| bin.join("initdb").exists()).max();
    newest.expect("PostgreSQL is not installed; packaging/test installs it").join(name)
}

#[track_caller]
fn run(command: &mut Command) -> String {
    let output = command.stdin(Stdio::null()).output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap().trim_end().to_owned()
}

/// Below the ephemeral range, so that no outgoing connection takes it while its server is down.
pub fn free_port() -> u16 {
    use std::hash::{BuildHasher, RandomState};
    let draws = (0..100).map(|draw| 10_000 + RandomState::new().hash_one(draw) % 22_000);
    let mut ports = draws.map(|port| u16::try_from(port).unwrap());
    ports.find(|port| TcpListener::bind(("127.0.0.1", *port)).is_ok()).unwrap()
}

impl Database {
    pub const PASSWORD: &str = "sesame-1f4c";

    pub fn up() -> Self {
        let home = tempfile::Builder::new().prefix("drover-pg-").tempdir().unwrap();
        let database = Self { home, port: free_port() };
        database.own(database.home.path());
        let options = "-D data -U admin -E UTF8 --no-locale --no-sync --auth-local trust --auth-host scram-sha-256";
        run(database.command("initdb").args(options.split(' ')));
        database.start("");
        let user = format!("CREATE USER drover PASSWORD '{}'", Self::PASSWORD);
        let statements = ["-c", &user, "-c", "CREATE DATABASE drover OWNER drover"];
        run(database.psql("admin", "postgres").args(statements));
        database
    }

    fn own(&self, path: &Path) {
        std::os::unix::fs::chown(path, unprivileged().map(|user| user.uid.as_raw()), None).unwrap();
    }

    /// Puts a private file where the server looks for those that its settings name.
    pub fn write(&self, name: &str, contents: &str) -> PathBuf {
        let path = self.home.path().join("data").join(name);
        drover_proto::files::write_private(&path, contents.as_bytes()).unwrap();
        self.own(&path);
        path
    }

    fn command(&self, name: &str) -> Command {
        let mut command = Command::new(program(name));
        command.current_dir(self.home.path()).env_clear();
        if let Some(user) = unprivileged() {
            command.uid(user.uid.as_raw()).gid(user.gid.as_raw());
        }
        command
    }

    /// `more` are further options of the server.
    pub fn start(&self, more: &str) {
        let (port, home) = (self.port, self.home.path().display());
        let options = format!("-h 127.0.0.1 -p {port} -k {home} -F -c shared_buffers=16MB {more}");
        run(self.command("pg_ctl").args(["start", "-D", "data", "-l", "log", "-o", &options]));
    }

    /// As a crash would.
    pub fn stop(&self) {
        _ = self.command("pg_ctl").args(["stop", "-D", "data", "-m", "immediate"]).output();
    }

    pub fn url(&self) -> String {
        format!("postgres://drover:{}@127.0.0.1:{}/drover", Self::PASSWORD, self.port)
    }

    pub fn psql(&self, user: &str, database: &str) -> Command {
        let mut psql = self.command("psql");
        psql.args(["-XAtq", "-v", "ON_ERROR_STOP=1", "-U", user, "-d", database]);
        psql.args(["-p", &self.port.to_string(), "-h"]).arg(self.home.path());
        psql
    }

    /// Gives the rows, one a line.
    #[track_caller]
    pub fn sql(&self, statements: &str) -> String {
        run(self.psql("drover", "drover").args(["-c", statements]))
    }
}

impl Drop for Database {
    fn drop(&mut self) {
        self.stop();
    }
}
