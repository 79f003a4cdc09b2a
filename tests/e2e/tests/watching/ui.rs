//! A running `drover ui`.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use drover_e2e::Bed;
use nix::unistd::Pid;

use crate::{Running, find, http};

pub const HOST: &str = "Host: 127.0.0.1";

pub struct Ui {
    pub process: Running,
    pub url: String,
    pub address: String,
    /// The path that every page is below.
    pub base: String,
}

impl Ui {
    pub fn start(bed: &Bed, options: &[&str]) -> Self {
        let mut command = bed.drover_command(&[&["ui"], options].concat());
        let mut child = command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
        let url = BufReader::new(child.stdout.take().unwrap()).lines().next().unwrap().unwrap();
        let (address, base) = (find(r"//(127\.0\.0\.1:\d+)/", &url), find(r"(/\w+/)\?", &url));
        Self { process: Running(child), url, address, base }
    }

    pub fn get(&self, page: &str, headers: &[&str]) -> (u16, String) {
        http(&self.address, &format!("GET {}{page}", self.base), headers)
    }

    pub fn token(&self) -> String {
        find(r"(\?token=\w+)", &self.url)
    }

    /// Spends the token, and gives the header that stands for it from then on.
    pub fn enter(&self) -> String {
        format!("Cookie: {}", find("set-cookie: ([^;]+)", &self.get(&self.token(), &[HOST]).1))
    }

    pub fn page(&self, page: &str) -> String {
        format!("http://{}{}{page}", self.address, self.base)
    }

    pub fn pid(&self) -> Pid {
        Pid::from_raw(self.process.0.id().cast_signed())
    }
}
