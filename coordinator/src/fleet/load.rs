//! Gathers a fleet's files, and the files and variables they refer to, on the operator's machine.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::path::{Component, Path, PathBuf};

use drover_proto::pb;
use drover_proto::pb::local_value::Outcome;
use nix::fcntl::{FcntlArg, OFlag, fcntl};

use super::compose::documents;
use super::read::resolver::{self, PRIVATE_KEY, Purpose, Resolver};
use super::{Span, limits, parse, text};

const STDIN: &str = "-";

/// Fails only when there is no text that may be sent. Every other error is left for `parse` to report.
pub fn load(path: &Path, counts: BTreeMap<String, u32>) -> Result<pb::FleetSource, pb::Problem> {
    // Here `-` is a file's name.
    let path = if path == Path::new(STDIN) { Path::new("./-") } else { path };
    Definition { files: vec![path.to_owned()], counts, ..Default::default() }.load()
}

/// All that the command line says a fleet is made from.
#[derive(Clone, Default)]
pub struct Definition {
    /// Each is merged over those before it. `-` is stdin.
    pub files: Vec<PathBuf>,
    /// Values for `params`.
    pub set: BTreeMap<String, String>,
    pub counts: BTreeMap<String, u32>,
    /// The groups and VMs that a plan is limited to. Empty for all.
    pub targets: Vec<String>,
    /// Where the relative paths in stdin and `set` begin. Empty for the current folder.
    pub folder: PathBuf,
}

impl Definition {
    /// As [`load`]. A problem's `input` counts through [`names`](Self::names).
    pub fn load(&self) -> Result<pb::FleetSource, pb::Problem> {
        documents::check_file_count(self.files.len())?;
        self.refuse_repeats()?;
        let mut source = pb::FleetSource {
            counts: self.counts.clone(),
            targets: self.targets.clone(),
            ..self.names()
        };
        let mut room = limits::FILE_BYTES;
        for (index, file) in self.files.iter().enumerate() {
            let text = self.read_file(file, &mut room)?;
            match source.layers.get_mut(index) {
                Some(layer) => (layer.text, layer.folder) = (text, self.folder_from_first(file)?),
                None => source.text = text,
            }
        }
        if !self.set.is_empty() {
            source.set_folder = self.folder_from_first(Path::new(STDIN))?;
        }
        with_references(source, &self.first_file())
    }

    /// The source as far as it is known before any file is read.
    pub fn names(&self) -> pb::FleetSource {
        let mut source = pb::FleetSource { set: self.set.clone(), ..Default::default() };
        let layer =
            |file: &PathBuf| pb::FleetLayer { file_name: name_of(file), ..Default::default() };
        match self.files.as_slice() {
            [only] => source.file_name = name_of(only),
            files => source.layers = files.iter().map(layer).collect(),
        }
        source
    }

    /// What [`local_path`] takes to find the fleet's local images, whichever input named them.
    pub fn first_file(&self) -> PathBuf {
        self.files.first().map(|file| self.place_of(file)).unwrap_or_default()
    }

    pub fn is_stdin(file: &Path) -> bool {
        file.as_os_str() == STDIN
    }

    pub fn reads_stdin(&self) -> bool {
        self.files.iter().any(|file| Self::is_stdin(file))
    }

    /// Stdin counts as a file in `folder`.
    fn place_of(&self, file: &Path) -> PathBuf {
        if Self::is_stdin(file) { self.folder.join(file) } else { file.to_owned() }
    }

    /// The same wherever the command runs and the files are moved together, as a saved plan needs.
    fn folder_from_first(&self, file: &Path) -> Result<String, pb::Problem> {
        let refuse = |why: String| {
            let message = format!("the folder of `{}` {why}", name_of(file));
            Span::default().problem(message).hint("run drover in another folder, or move the file")
        };
        let find = |file: PathBuf| {
            folder_of(&file).map_err(|error| refuse(format!("cannot be found: {error}")))
        };
        let (first, own) = (find(self.first_file())?, find(self.place_of(file))?);
        let way = if first == own { PathBuf::new() } else { path_between(&first, &own) };
        way.into_os_string()
            .into_string()
            .map_err(|_| refuse("has a name that is not UTF-8".into()))
    }

    /// In `base.yaml *.yaml`, the second base would undo the files before it.
    fn refuse_repeats(&self) -> Result<(), pb::Problem> {
        let mut seen = BTreeSet::new();
        for file in &self.files {
            if !seen.insert(file.canonicalize().unwrap_or_else(|_| file.clone())) {
                let problem =
                    Span::default().problem(format!("`{}` is given twice", name_of(file)));
                return Err(problem.hint("name each file once, with the one that wins last"));
            }
        }
        Ok(())
    }

    /// `room` is what the files before it have left of the limit.
    fn read_file(&self, file: &Path, room: &mut usize) -> Result<String, pb::Problem> {
        let refuse = |why: String| Span::default().problem(format!("`{}` {why}", name_of(file)));
        let bytes = if Self::is_stdin(file) {
            read_past(io::stdin().lock(), *room).map_err(|error| format!("cannot be read: {error}"))
        } else {
            read(file, *room, Pipes::Read)
        };
        let bytes = bytes.map_err(|why| refuse(why).hint("give the path of a fleet file"))?;
        *room =
            room.checked_sub(bytes.len()).ok_or_else(|| documents::too_large(self.files.len()))?;
        text::decode(&bytes).map_err(|why| refuse(why).hint("save it as UTF-8 text"))
    }
}

/// As [`load`], for a fleet file that is in memory. Its paths begin in the current folder.
pub fn load_text(name: &str, text: String) -> Result<pb::FleetSource, pb::Problem> {
    let refuse = |why| Span::default().problem(format!("`{name}` {why}")).hint("write it as text");
    let text = text::decode(text.as_bytes()).map_err(refuse)?;
    with_references(
        pb::FleetSource { file_name: name.into(), text, ..Default::default() },
        Path::new(""),
    )
}

/// Adds the files and variables that the source refers to.
fn with_references(
    source: pb::FleetSource,
    fleet_file: &Path,
) -> Result<pb::FleetSource, pb::Problem> {
    let mut recorder = Recorder { fleet_file, found: pb::FleetSource::default(), bytes: 0 };
    if let Some(problem) = parse::parse_with(&source, &mut recorder, &|_, _| 0).private_key {
        return Err(problem);
    }
    Ok(pb::FleetSource { files: recorder.found.files, env: recorder.found.env, ..source })
}

fn name_of(file: &Path) -> String {
    if Definition::is_stdin(file) { "<stdin>".into() } else { file.display().to_string() }
}

/// Absolute, and through no link.
pub fn folder_of(file: &Path) -> io::Result<PathBuf> {
    Path::new(".").join(file.parent().unwrap_or(Path::new(""))).canonicalize()
}

/// The path from one folder to another; absolute when they have only the root in common.
pub fn path_between(from: &Path, to: &Path) -> PathBuf {
    let shared = from.components().zip(to.components()).take_while(|(a, b)| a == b).count();
    if shared <= 1 {
        return to.to_owned();
    }
    let up = from.components().skip(shared).map(|_| Component::ParentDir);
    up.chain(to.components().skip(shared)).collect()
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
    read_past(file, limit).map_err(failed)
}

fn read_past(input: impl Read, limit: usize) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    input.take(limit as u64 + 1).read_to_end(&mut bytes)?;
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
