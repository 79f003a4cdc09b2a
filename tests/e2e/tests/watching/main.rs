//! The page, metrics and health.

#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]

mod browser;
mod browsing;
mod metrics;
mod page;
mod ui;
mod work;

use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::Child;

use drover_e2e::{Bed, Ran};

/// Killed when dropped.
struct Running(Child);

impl Drop for Running {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

fn drover(bed: &Bed, line: &str) -> Ran {
    bed.drover(&Vec::from_iter(line.split(' ')))
}

fn fleet(name: &str, group: &str) -> String {
    format!("version: 1\nfleet: {name}\ngroups:\n  {group}\n")
}

/// The status and the whole answer. `request` is a method and a path.
fn http(address: &str, request: &str, headers: &[&str]) -> (u16, String) {
    let mut stream = TcpStream::connect(address).unwrap();
    let headers: String = headers.iter().map(|header| format!("{header}\r\n")).collect();
    stream.write_all(format!("{request} HTTP/1.0\r\n{headers}\r\n").as_bytes()).unwrap();
    let mut answer = String::new();
    stream.read_to_string(&mut answer).unwrap();
    (answer.split(' ').nth(1).unwrap().parse().unwrap(), answer)
}

/// The first group of the last match.
#[track_caller]
fn find(pattern: &str, text: &str) -> String {
    let found = regex::Regex::new(pattern).unwrap().captures_iter(text).last();
    found.unwrap_or_else(|| panic!("no {pattern} in {text}"))[1].to_owned()
}
