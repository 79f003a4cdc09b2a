//! Every `drover` command line that a page shows is one that the argument parser takes.

use anyhow::{Context, Result};
use clap::error::ErrorKind;
use regex::Regex;

use crate::assert_none;
use crate::page::{Page, Snippet};

/// The words of each `drover` command in a `sh` block, or after a prompt in a `console` block.
fn commands_in(block: &Snippet) -> Result<Vec<Vec<String>>> {
    let prompt = match block.language.as_str() {
        "sh" => "",
        "console" => "$ ",
        _ => return Ok(Vec::new()),
    };
    // A substitution may hold spaces, but gives one word.
    let script = Regex::new(r"\$\([^)]*\)")?.replace_all(&block.text, "value").replace("\\\n", "");
    let mut commands = Vec::new();
    for line in script.lines().filter_map(|line| line.strip_prefix(prompt)) {
        let words = shlex::split(line).with_context(|| format!("{}: {line}", block.place))?;
        let simple = words.split(|word| matches!(word.as_str(), "|" | "||" | "&&" | ">" | "<"));
        let of_drover = simple.filter(|words| words.first().is_some_and(|it| it == "drover"));
        commands.extend(of_drover.map(<[String]>::to_vec));
    }
    Ok(commands)
}

#[test]
fn every_command_in_a_block_parses() -> Result<()> {
    let (mut checked, mut problems) = (0, Vec::new());
    for block in Page::all()?.into_iter().flat_map(|page| page.blocks) {
        for words in commands_in(&block)? {
            if let Some(error) = drover::cli::grammar()
                .try_get_matches_from(&words)
                .err()
                .filter(clap::Error::use_stderr)
            {
                problems.push(format!("{}: {}\n{error}", block.place, words.join(" ")));
            }
            checked += 1;
        }
    }
    assert_none(&problems);
    assert!(checked >= 60, "only {checked} commands were found");
    Ok(())
}

/// A sentence may leave arguments out or use placeholders, so only names are checked.
#[test]
fn every_command_and_flag_in_a_sentence_exists() -> Result<()> {
    let spans = Page::all()?.into_iter().flat_map(|page| page.spans);
    let mut problems = Vec::new();
    for span in spans.filter(|span| span.text.starts_with("drover ")) {
        let words = span.text.split(' ').take_while(|word| !word.starts_with(['[', '|', '…']));
        if let Err(error) = drover::cli::grammar().try_get_matches_from(words)
            && matches!(error.kind(), ErrorKind::InvalidSubcommand | ErrorKind::UnknownArgument)
        {
            problems.push(format!("{}: {}\n{error}", span.place, span.text));
        }
    }
    assert_none(&problems);
    Ok(())
}
