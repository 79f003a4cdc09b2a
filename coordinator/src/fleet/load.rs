//! Gathers a fleet file, and the files and variables it refers to, on the operator's machine.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use drover_proto::pb;
use drover_proto::pb::local_value::Outcome;
use nix::fcntl::{FcntlArg, OFlag, fcntl};

use super::read::resolver::{self, PRIVATE_KEY, Purpose, Resolver};
use super::yaml::document;
use super::{Span, limits, parse, text};

/// Fails only when there is no text that may be sent. Every other error is left for `parse` to report.
pub fn load(path: &Path, counts: BTreeMap<String, u32>) -> Result<pb::FleetSource, pb::Problem> {
    let file_name = path.display().to_string();
    let refuse = |why: String| Span::default().problem(format!("`{file_name}` {why}"));
    let bytes = read(path, limits::FILE_BYTES, Pipes::Read)
        .map_err(|why| refuse(why).hint("give the path of a fleet file"))?;
    if bytes.len() > limits::FILE_BYTES {
        return Err(document::too_large());
    }
    let text = text::decode(&bytes).map_err(|why| refuse(why).hint("save it as UTF-8 text"))?;

    let counts = counts.into_iter().collect();
    let source = pb::FleetSource { file_name, text, counts, ..Default::default() };
    let mut recorder = Recorder { fleet_file: path, found: pb::FleetSource::default(), bytes: 0 };
    if let Some(problem) = parse::parse_with(&source, &mut recorder).private_key {
        return Err(problem);
    }
    Ok(pb::FleetSource { files: recorder.found.files, env: recorder.found.env, ..source })
}

/// Where a path written in `fleet_file` leads.
pub fn local_path(fleet_file: &Path, written: &str) -> PathBuf {
    let under_home = Path::new(written).strip_prefix("~").ok();
    if let Some((home, rest)) = std::env::home_dir().zip(under_home) {
        return home.join(rest);
    }
    fleet_file.parent().unwrap_or(Path::new("")).join(written.strip_prefix("./").unwrap_or(written))
}

#[derive(PartialEq)]
enum Pipes {
    /// As in `drover apply <(generate)`.
    Read,
    Refuse,
}

/// Reads up to one byte past `limit`. The error completes "the file …".
fn read(path: &Path, limit: usize, pipes: Pipes) -> Result<Vec<u8>, String> {
    let failed = |error: io::Error| match error.kind() {
        io::ErrorKind::NotFound => "does not exist".to_owned(),
        _ => format!("cannot be read: {error}"),
    };
    let kind = fs::metadata(path).map_err(failed)?.file_type();
    if kind.is_dir() {
        return Err("is a folder".into());
    }
    if !(kind.is_file() || kind.is_fifo() && pipes == Pipes::Read) {
        return Err("is a device, pipe or socket, not a regular file".into());
    }
    // Opening a pipe that nobody writes to would wait for ever.
    let mut options = File::options();
    let file =
        options.read(true).custom_flags(OFlag::O_NONBLOCK.bits()).open(path).map_err(failed)?;
    fcntl(&file, FcntlArg::F_SETFL(OFlag::empty())).map_err(|errno| failed(errno.into()))?;
    let mut bytes = Vec::new();
    file.take(limit as u64 + 1).read_to_end(&mut bytes).map_err(failed)?;
    Ok(bytes)
}

/// Answers the parser from this machine, and keeps each answer for the parser's next run.
struct Recorder<'a> {
    fleet_file: &'a Path,
    found: pb::FleetSource,
    bytes: usize,
}

impl Recorder<'_> {
    /// Refuses what must not be sent to the coordinator.
    fn check(&mut self, read: Result<Vec<u8>, String>, purpose: Purpose) -> pb::LocalValue {
        let is_private = |bytes: &[u8]| {
            let text =
                text::decode(bytes).unwrap_or_else(|_| String::from_utf8_lossy(bytes).into());
            text::has_private_key(&text)
        };
        let outcome = match read {
            Err(why) => Outcome::Error(why),
            Ok(bytes) if bytes.len() > limits::REFERENCED_FILE_BYTES => {
                Outcome::Error(resolver::too_large())
            }
            Ok(bytes) if purpose == Purpose::PublicKeys && is_private(&bytes) => {
                Outcome::Error(PRIVATE_KEY.into())
            }
            Ok(bytes) if self.bytes + bytes.len() > limits::REFERENCED_BYTES => {
                let limit = limits::mib(limits::REFERENCED_BYTES);
                Outcome::Error(format!("brings the files this fleet refers to past {limit}"))
            }
            // What cannot be read as text might be a key in another format, so it stays here.
            Ok(bytes) => match text::decode(&bytes) {
                Err(why) if purpose == Purpose::PublicKeys => Outcome::Error(why),
                _ => {
                    self.bytes += bytes.len();
                    Outcome::Value(bytes)
                }
            },
        };
        pb::LocalValue { outcome: Some(outcome) }
    }
}

impl Resolver for Recorder<'_> {
    fn file(&mut self, written: &str, purpose: Purpose) -> Result<Vec<u8>, String> {
        if !self.found.files.contains_key(written) {
            let path = local_path(self.fleet_file, written);
            let read = read(&path, limits::REFERENCED_FILE_BYTES, Pipes::Refuse).map_err(|why| {
                let looked = text::excerpt(&path.to_string_lossy());
                if path == Path::new(written) { why } else { format!("({looked}) {why}") }
            });
            let value = self.check(read, purpose);
            self.found.files.insert(written.to_owned(), value);
        }
        resolver::outcome(self.found.files.get(written))
    }

    fn env(&mut self, name: &str, purpose: Purpose) -> Result<Vec<u8>, String> {
        if !self.found.env.contains_key(name) {
            let read = std::env::var_os(name).map(OsStringExt::into_vec);
            let value = self.check(read.ok_or_else(|| "is not set".into()), purpose);
            self.found.env.insert(name.to_owned(), value);
        }
        resolver::outcome(self.found.env.get(name))
    }
}
