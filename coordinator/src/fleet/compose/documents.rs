//! Reads each input of a fleet as a tree, within the limits that hold for them all together.

use std::rc::Rc;

use drover_proto::pb;

use crate::fleet::read::SourceMap;
use crate::fleet::text::quoted;
use crate::fleet::yaml::document;
use crate::fleet::yaml::secret_lines::SecretLines;
use crate::fleet::yaml::tree::{ExpandedSize, Kind, Node};
use crate::fleet::{Input, Span, limits};

/// The root of each file.
pub fn read(source: &pb::FleetSource) -> Result<(Vec<Rc<Node>>, SourceMap<'_>), Vec<pb::Problem>> {
    check_size(source).map_err(|problem| vec![problem])?;
    let is_layered = source.layers.len() > 1;
    let (mut roots, mut inputs, mut errors) = (Vec::new(), Vec::new(), Vec::new());
    let mut total = ExpandedSize::default();
    for (input, number) in Input::all(source).zip(0..) {
        let Input::File { name, text, .. } = input else {
            inputs.push((input, SecretLines::default()));
            continue;
        };
        let at = |line| Span { input: number, line, ..Span::default() };
        match document::read(text, number, &mut total) {
            Err(problems) => errors.extend(problems),
            Ok((Some(root), _)) if is_layered && !matches!(root.kind, Kind::Map(_)) => {
                let problem = at(root.position.line).problem(format!("{} is no map", quoted(name)));
                errors
                    .push(problem.hint("each file holds `key: value` lines, as a fleet file does"));
            }
            Ok((Some(root), secret_lines)) => {
                roots.push(root);
                inputs.push((input, secret_lines));
            }
            // A generator that failed must not leave production with the base file's values.
            Ok((None, _)) if is_layered => errors.push(
                at(1)
                    .problem(format!("{} is empty, or holds only comments", quoted(name)))
                    .hint("check that it is whole; for a file that changes nothing, write `{}`"),
            ),
            Ok((None, _)) => errors.push(
                Span::default()
                    .problem("the fleet file is empty")
                    .hint("it needs `version: 1`, `fleet` and `groups`"),
            ),
        }
        if total.exceeds_limits() || errors.len() >= limits::PROBLEMS {
            break;
        }
    }
    errors.truncate(limits::PROBLEMS);
    if errors.is_empty() { Ok((roots, SourceMap::new(inputs))) } else { Err(errors) }
}

fn check_size(source: &pb::FleetSource) -> Result<(), pb::Problem> {
    let refuse = |message: String, hint: &str| Err(Span::default().problem(message).hint(hint));
    if !source.layers.is_empty() && !source.text.is_empty() {
        return refuse(
            "the source has both `text` and `layers`".into(),
            "put every file in `layers`",
        );
    }
    check_file_count(source.layers.len())?;
    if source.set.len() > limits::PARAMS {
        let hint = format!("a fleet has at most {} params", limits::PARAMS);
        return refuse(format!("--set names {} params", source.set.len()), &hint);
    }
    if Input::all(source).map(|input| input.text().len()).sum::<usize>() > limits::FILE_BYTES {
        return Err(too_large(Input::all(source).count()));
    }
    Ok(())
}

pub fn check_file_count(files: usize) -> Result<(), pb::Problem> {
    if files <= limits::FILES {
        return Ok(());
    }
    let problem = Span::default().problem(format!("the fleet is made of {files} files"));
    Err(problem.hint(format!("it takes up to {}; join some", limits::FILES)))
}

pub fn too_large(inputs: usize) -> pb::Problem {
    let subject =
        if inputs > 1 { "fleet's files and values together are" } else { "fleet file is" };
    Span::default()
        .problem(format!("the {subject} larger than {}", limits::mib(limits::FILE_BYTES)))
        .hint("check that this is the file you meant; split a fleet this large")
}
