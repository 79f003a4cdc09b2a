//! A sandbox whose coordinator leads on PostgreSQL, and a standby that was set up as the manual says.

use std::fs::{self, File};
use std::path::Path;
use std::process::{Child, Command, Stdio};

use drover_e2e::{Bed, Database, Ran, eventually, free_port};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

/// Killed when dropped.
pub struct Running(pub Child);

impl Drop for Running {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

/// With both its streams in the sandbox's log of that name.
pub fn spawn(bed: &Bed, name: &str, command: &mut Command) -> Running {
    let log = File::create(bed.dir().join(format!("logs/{name}.log"))).unwrap();
    Running(
        command.stdin(Stdio::null()).stdout(log.try_clone().unwrap()).stderr(log).spawn().unwrap(),
    )
}

pub fn log(bed: &Bed, name: &str) -> String {
    fs::read_to_string(bed.dir().join(format!("logs/{name}.log"))).unwrap()
}

/// The folder of the sandbox's own coordinator, from where commands run.
pub const FIRST: &str = "sandbox/coordinator";

pub struct Pair {
    _second: Running,
    pub bed: Bed,
    pub database: Database,
    second_address: String,
}

impl Pair {
    pub fn up(nodes: &str) -> Self {
        Self::with_settings(nodes, |_| String::new())
    }

    /// Each coordinator's sessions have its name: `first` or `second`.
    pub fn with_settings(nodes: &str, settings: impl FnOnce(&Bed) -> String) -> Self {
        let (bed, database) = (Bed::up(&["--nodes", nodes]), Database::up());
        let url = |name: &str| format!("{}?application_name={name}", database.url());
        bed.sandbox("kill", &["coordinator"]).ok();
        bed.add_settings(&settings(&bed));
        bed.drover(&["store", "move", &url("first"), "--dir", FIRST]).ok();
        bed.sandbox("up", &[]).ok();

        let address = format!("127.0.0.1:{}", free_port());
        bed.drover(&["standby", "export", "kit", "--dir", FIRST]).ok();
        let join = ["standby", "join", "kit", "--dir", "second", "--address", &address];
        let mut join = bed.drover_command(&join);
        Ran::of(join.args(["--listen", &address]).env("DROVER_STORE", url("second"))).ok();
        let second = spawn(&bed, "second", &mut bed.drover_command(&["serve", "--dir", "second"]));

        let pair = Self { _second: second, bed, database, second_address: address };
        pair.await_roles("leader", "standby");
        for node in pair.bed.nodes() {
            let noted = pair.bed.on(&node, "var/lib/drover-agent/credentials.toml.addresses");
            eventually("an agent that knows the standby", || {
                pair.names_second(&noted).then_some(())
            });
        }
        pair.bed.await_agents();
        let token = pair.bed.drover(&["token"]).ok().stdout;
        let addresses = drover_proto::Credentials::from_token(&token).unwrap().addresses;
        assert!(addresses.contains(&pair.second_address), "{addresses:?}");
        pair
    }

    fn names_second(&self, file: &Path) -> bool {
        fs::read_to_string(file).is_ok_and(|text| text.contains(&self.second_address))
    }

    pub fn roles(&self) -> Option<[String; 2]> {
        let listed = self.bed.drover(&["standby", "list", "--json"]).json();
        let role = |second: bool| {
            let mut all = listed["coordinators"].as_array()?.iter();
            let it = all.find(|it| (it["addresses"][0] == *self.second_address) == second)?;
            it["role"].as_str().map(str::to_owned)
        };
        Some([role(false)?, role(true)?])
    }

    #[track_caller]
    pub fn await_roles(&self, first: &str, second: &str) {
        eventually(&format!("a {first} and a {second}"), || {
            self.roles().filter(|roles| *roles == [first, second])
        });
    }

    pub fn await_second_leading(&self) {
        eventually("the takeover", || self.roles().filter(|[_, second]| second == "leader"));
    }

    pub fn signal_first(&self, signal: Signal) {
        let pid = fs::read_to_string(self.bed.dir().join("run/coordinator.pid")).unwrap();
        kill(Pid::from_raw(pid.trim().parse().unwrap()), signal).unwrap();
    }
}
