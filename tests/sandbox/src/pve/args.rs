//! Command lines, read as Proxmox's tools read them: one dash or two, unique abbreviations, and
//! booleans whose value may be left out.

use std::collections::BTreeMap;
use std::fmt;

use anyhow::{Context, Result, anyhow, bail};

use super::formats::boolean;
use super::options;
use super::schema::{self, Field, Kind};
use crate::faults::{self, Point};
use crate::node::{Node, Vmid};

/// An error that is followed by the command's usage line.
#[derive(Debug)]
struct BadUsage(String);

impl fmt::Display for BadUsage {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&self.0)
    }
}

impl std::error::Error for BadUsage {}

fn bad_usage(text: impl ToString) -> anyhow::Error {
    BadUsage(text.to_string()).into()
}

pub fn invalid(name: &str, complaint: impl fmt::Display) -> anyhow::Error {
    invalid_all(vec![format!("{name}: {complaint}")])
}

pub fn invalid_all(complaints: Vec<String>) -> anyhow::Error {
    bad_usage(format!("400 Parameter verification failed.\n{}", complaints.join("\n")))
}

/// One subcommand of a tool.
pub struct Verb {
    /// The words that call it, then any older spellings.
    pub names: &'static [&'static str],
    pub positional: &'static [Field],
    pub options: &'static [Field],
    /// An option that may also be given as one more positional argument.
    pub trailing: Option<&'static str>,
    pub takes_vm_options: bool,
    /// Whether the work happens in a task, which then marks its own beginning and end.
    pub is_task: bool,
    pub run: fn(&Node, &Args) -> Result<()>,
}

impl Verb {
    pub const fn plain(
        names: &'static [&'static str],
        positional: &'static [Field],
        options: &'static [Field],
        run: fn(&Node, &Args) -> Result<()>,
    ) -> Self {
        Self {
            names,
            positional,
            options,
            trailing: None,
            takes_vm_options: false,
            is_task: false,
            run,
        }
    }

    pub const fn then_maybe(self, option: &'static str) -> Self {
        Self { trailing: Some(option), ..self }
    }

    pub const fn in_task(self) -> Self {
        Self { is_task: true, ..self }
    }

    pub const fn with_vm_options(self) -> Self {
        Self { takes_vm_options: true, ..self }
    }

    /// What faults call it: the last word of its name.
    pub fn short_name(&self) -> &'static str {
        self.names.first().and_then(|name| name.rsplit(' ').next()).unwrap_or_default()
    }

    fn kind(&self, node: &Node, name: &str) -> Option<Kind> {
        let kind = schema::lookup(&[self.options], name)
            .or_else(|| options::kind(name).filter(|_| self.takes_vm_options))?;
        match kind {
            Kind::Since9(kind) => node.is_pve9().then_some(*kind),
            _ => Some(kind),
        }
    }

    /// The option that was meant, or the complaint.
    fn resolve(&self, node: &Node, typed: &str) -> Result<(String, Kind), String> {
        if let Some(kind) = self.kind(node, typed) {
            return Ok((typed.to_owned(), kind));
        }
        let typed = typed.to_lowercase();
        let own = self.options.iter().map(|(name, _)| (*name).to_owned());
        let all = own.chain(options::names().filter(|_| self.takes_vm_options));
        let mut matches: Vec<(String, Kind)> = all
            .filter(|name| name.to_lowercase().starts_with(&typed))
            .filter_map(|name| self.kind(node, &name).map(|kind| (name, kind)))
            .collect();
        matches.sort_by(|a, b| a.0.cmp(&b.0));
        let exact = matches.iter().find(|(name, _)| name.to_lowercase() == typed);
        match (exact, &matches[..]) {
            (Some(found), _) | (None, [found]) => Ok(found.clone()),
            (None, []) => Err(format!("Unknown option: {typed}")),
            (None, _) => {
                let names = Vec::from_iter(matches.iter().map(|(name, _)| name.as_str()));
                Err(format!("Option {typed} is ambiguous ({})", names.join(", ")))
            }
        }
    }

    fn parse(&self, node: &Node, words: &[String]) -> Result<Args> {
        let (mut values, mut loose) = (BTreeMap::<String, String>::new(), Vec::new());
        let (mut words, mut unreadable) = (words.iter().peekable(), Vec::new());
        let is_option = |word: &str| word.len() > 1 && word.starts_with('-');
        while let Some(word) = words.next() {
            if word == "--" {
                loose.extend(words.by_ref());
            } else if is_option(word) {
                let word = word.strip_prefix("--").unwrap_or(&word[1..]);
                let (typed, attached) =
                    word.split_once('=').map_or((word, None), |(name, value)| (name, Some(value)));
                let (name, kind) = match self.resolve(node, typed) {
                    Ok(found) => found,
                    Err(complaint) => {
                        unreadable.push(complaint);
                        continue;
                    }
                };
                let may_omit = matches!(kind, Kind::Bool | Kind::Password);
                let given = attached.or_else(|| {
                    words.next_if(|next| !may_omit || !is_option(next)).map(String::as_str)
                });
                let value = match (kind, given) {
                    (Kind::Bool, None | Some("")) => "1".to_owned(),
                    (Kind::Bool, Some(text)) => {
                        boolean(text).map_or(text.to_owned(), |on| u8::from(on).to_string())
                    }
                    (Kind::Password, None | Some("")) => read_password()?,
                    (Kind::List(..), Some(text)) => {
                        values.get(&name).map_or(text.to_owned(), |old| format!("{old},{text}"))
                    }
                    (_, Some(text)) => text.to_owned(),
                    (_, None) => {
                        unreadable.push(format!("Option {name} requires an argument"));
                        continue;
                    }
                };
                values.insert(name, decode_by_locale(value));
            } else {
                loose.push(word);
            }
        }
        if !unreadable.is_empty() {
            return Err(bad_usage(unreadable.join("\n") + "\n400 unable to parse option"));
        }
        if let Some(name) = self.trailing.filter(|_| loose.len() == self.positional.len() + 1) {
            values.extend(loose.pop().map(|word| (name.to_owned(), word.clone())));
        }
        if loose.len() != self.positional.len() {
            let few = loose.len() < self.positional.len();
            return Err(bad_usage(if few {
                "400 not enough arguments"
            } else {
                "400 too many arguments"
            }));
        }
        values.extend(
            self.positional
                .iter()
                .zip(loose)
                .map(|((name, _), word)| ((*name).to_owned(), word.clone())),
        );
        let complaint = |(name, value): (&String, &String)| {
            let kind =
                schema::lookup(&[self.positional], name).or_else(|| self.kind(node, name))?;
            Some(format!("{name}: {}", kind.check(node, name, value).err()?))
        };
        let complaints: Vec<String> = values.iter().filter_map(complaint).collect();
        if complaints.is_empty() { Ok(Args(values)) } else { Err(invalid_all(complaints)) }
    }
}

/// Outside a UTF-8 locale, every byte beyond ASCII is lost.
fn decode_by_locale(value: String) -> String {
    let set = |name| std::env::var(name).ok().filter(|locale| !locale.is_empty());
    let locale = ["LC_ALL", "LC_CTYPE", "LANG"].into_iter().find_map(set).unwrap_or_default();
    if locale.to_lowercase().replace('-', "").contains("utf8") {
        return value;
    }
    let decode = |byte: u8| if byte.is_ascii() { byte.into() } else { char::REPLACEMENT_CHARACTER };
    value.bytes().map(decode).collect()
}

fn read_password() -> Result<String> {
    let mut lines = std::io::stdin().lines();
    let mut next =
        || lines.next().context("EOF while reading password")?.context("cannot read password");
    let password = next()?;
    if password != next()? {
        bail!("passwords do not match");
    }
    Ok(password)
}

/// Finds the verb that `words` start with, and runs it.
pub fn dispatch(node: &Node, tool: &str, verbs: &[Verb], words: &[String]) -> Result<()> {
    let called = verbs.iter().find_map(|verb| {
        verb.names.iter().find_map(|name| {
            let (start, rest) = words.split_at_checked(name.split(' ').count())?;
            (start.join(" ") == *name).then_some((verb, name, rest))
        })
    });
    let Some((verb, name, rest)) = called else {
        let known: Vec<&str> = verbs.iter().flat_map(|verb| verb.names.first().copied()).collect();
        bail!(
            "ERROR: unknown command '{tool} {}'\nThe sandbox has: {}",
            words.join(" "),
            known.join(", ")
        );
    };
    let attempt = || {
        let args = verb.parse(node, rest)?;
        node.call.set((verb.short_name(), args.number("newid").or(args.number("vmid"))));
        if verb.is_task {
            return (verb.run)(node, &args);
        }
        faults::reach(node, Point::Begin)?;
        (verb.run)(node, &args)?;
        faults::reach(node, Point::End)
    };
    attempt().map_err(|error| {
        if !error.is::<BadUsage>() {
            return error;
        }
        let positional: String =
            verb.positional.iter().map(|(name, _)| format!(" <{name}>")).collect();
        let trailing = verb.trailing.map_or(String::new(), |name| format!(" [<{name}>]"));
        anyhow!("{error}\n{tool} {name}{positional}{trailing} [OPTIONS]")
    })
}

/// Checked arguments by name, positional ones included.
#[derive(Clone)]
pub struct Args(pub BTreeMap<String, String>);

impl Args {
    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    pub fn required(&self, name: &str) -> Result<&str> {
        self.get(name).ok_or_else(|| invalid(name, "property is missing and it is not optional"))
    }

    pub fn flag(&self, name: &str) -> bool {
        self.get(name) == Some("1")
    }

    pub fn number<T: std::str::FromStr>(&self, name: &str) -> Option<T> {
        self.get(name)?.parse().ok()
    }

    pub fn vmid(&self) -> Result<Vmid> {
        Ok(self.required("vmid")?.parse()?)
    }
}
