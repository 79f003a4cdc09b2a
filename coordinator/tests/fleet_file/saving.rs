//! However a file was saved or mangled: the same fleet, or a message that names the cause.

use proptest::prelude::*;
use proptest::sample::{Index, select};

use crate::examples::{EXAMPLES, with_locals};
use crate::*;

fn resaved(text: &str, line_end: &str, encoding: u8) -> Vec<u8> {
    let text = text.replace('\n', line_end);
    let marked = format!("\u{FEFF}{text}");
    match encoding {
        0 => text.into_bytes(),
        1 => marked.into_bytes(),
        2 => marked.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        3 => marked.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        _ => text.encode_utf16().flat_map(u16::to_le_bytes).collect(),
    }
}

fn saving() -> impl Strategy<Value = (&'static str, u8)> {
    (select(&["\n", "\r\n", "\r"][..]), 0..5_u8)
}

/// What an editor or a converter may make of a YAML file without changing its meaning.
fn rewritten(text: &str, how: u8) -> String {
    let value = || serde_saphyr::from_str::<serde_json::Value>(text).unwrap();
    match how {
        0 => format!("---\n{text}...\n"),
        1 => format!("%YAML 1.2\n---\n{text}---\n"),
        2 => indented(text, 2),
        3 => value().to_string(),
        4 => serde_json::to_string_pretty(&value()).unwrap().replace("\n  ", "\n\t"),
        _ => text.to_owned(),
    }
}

fn sorted(mut fleet: Fleet) -> Fleet {
    fleet.groups.sort_by(|a, b| a.name.cmp(&b.name));
    fleet
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn an_example_saved_again_is_the_same_fleet(example in select(EXAMPLES), how in 0..6_u8, (end, encoding) in saving()) {
        let bytes = resaved(&rewritten(example, how), end, encoding);
        let text = load(&[("fleet.yaml", &bytes)]).unwrap().text;
        let [again, clean] = [text.as_str(), example].map(|text| sorted(accepted(fleet::parse(&with_locals(text)))));
        prop_assert_eq!(again, clean);
    }

    #[test]
    fn files_it_refers_to_are_read_alike((end, encoding) in saving()) {
        let text = format!("{HEAD}{}", group("cloud_init: {ssh_keys: k, password: {file: p}, user_data: u}"));
        let script = "#!/bin/sh\necho é\n";
        let [keys, password, data] =
            [&format!("# mine\n\n{}\n", public_key()), "pässword \n", script].map(|it| resaved(it, end, encoding));
        let source = load(&[("f", text.as_bytes()), ("k", &keys), ("p", &password), ("u", &data)]).unwrap();
        let init = accepted(fleet::parse(&source)).groups[0].spec.cloud_init.clone().unwrap().value;
        prop_assert_eq!(init.ssh_keys, [public_key()]);
        prop_assert_eq!(init.password.unwrap(), fleet::Secret::new("pässword "));
        prop_assert_eq!(init.user_data.unwrap().value, fleet::Secret::new(script));
    }
}

fn edit() -> impl Strategy<Value = (Index, usize, String)> {
    #[rustfmt::skip]
    let tokens = &[
        "", "\n", "\r", "\t", " ", ": ", "- ", "[", "]", "{", "}", "{{", "}}", "'", "\"", "&a ", "*a", "<<: ", "? ",
        "|", "!", "#", "---\n", "null", "é", "\u{A0}", "\u{FEFF}", "99999999999999999999", "0", "/", "-", "\\",
    ][..];
    (
        any::<Index>(),
        0..12_usize,
        prop_oneof![4 => select(tokens).prop_map(String::from), 1 => "\\PC{0,4}"],
    )
}

proptest! {
    #![proptest_config(seeded(3000))]

    #[test]
    fn a_mangled_file_gives_a_fleet_or_errors_inside_it(
        example in select(EXAMPLES),
        edits in prop::collection::vec(edit(), 1..4),
    ) {
        let mut chars: Vec<char> = example.chars().collect();
        for (at, removed, inserted) in edits {
            let at = at.index(chars.len());
            chars.splice(at..chars.len().min(at + removed), inserted.chars());
        }
        let text = String::from_iter(chars);
        let parsed = fleet::parse(&with_locals(&text));
        prop_assert!(parsed.fleet.is_some() || !parsed.errors.is_empty());
        for problem in parsed.errors.iter().chain(&parsed.warnings) {
            prop_assert!(text.get(problem.start as usize..problem.end as usize).is_some(), "{problem:?}");
            prop_assert!(!problem.hint.is_empty() && !problem.message.contains(char::is_control), "{problem:?}");
        }
    }
}

#[test]
fn what_cannot_be_read_is_named_with_its_line() {
    for (line, words) in [
        ("\tcores: 2", "a tab"),
        ("\u{A0}\u{A0}\u{A0}\u{A0}cores: 2", "non-breaking space"),
        ("    cores:\u{A0}2", "non-breaking space"),
        ("    \u{200B}cores: 2", "zero-width"),
        ("    description: “mine”", "curly quote"),
        ("    vmid: 7–9", "typographic dash"),
        ("    description: !vault x", "YAML tag"),
        ("```", "Markdown code fence"),
        ("<<<<<<< HEAD", "merge conflict"),
        ("--- {fleet: other}\n...", "second YAML document"),
        ("    name: {group}-{n}", "quote a value"),
        ("    tags: &a [*a]", "inside its own anchor"),
    ] {
        let errors = parse(&format!("{}{line}\n", group(""))).errors;
        assert_eq!(only(&errors, words).line, 6, "{line}");
    }
    let prose = "it’s “mine” – 4\u{A0}GB";
    assert_eq!(spec(&format!("description: {prose}")).description.unwrap(), prose);
}

#[test]
fn another_encoding_is_named() {
    for (bytes, words) in [
        (&b"version: 1\r\n# caf\xE9\r\n"[..], "not UTF-8 at line 2"),
        (b"QFI\xFB\0\0\0\x03", "binary data"),
        (b"\xFF\xFEa\0b", "damaged UTF-16"),
    ] {
        only(&[load(&[("f", bytes)]).unwrap_err()], words);
    }
    let text = format!("{HEAD}{}", group("cloud_init: {password: {file: p}}"));
    let source = load(&[("f", text.as_bytes()), ("p", b"caf\xE9")]).unwrap();
    only(&fleet::parse(&source).errors, "Latin-1");
}
