//! Keys, passwords and variables arrive whole, and show nowhere.

use crate::*;

const SECRET: &str = "c2VjcmV0";

fn private_key() -> String {
    let armour = |edge| format!("-----{edge} OPENSSH PRIVATE KEY-----\n");
    format!("{}{SECRET}\n{}", armour("BEGIN"), armour("END"))
}

fn with_key_file(content: &str) -> (pb::FleetSource, Parsed) {
    let text = format!("{HEAD}{}", group("cloud_init: {ssh_keys: [keys]}"));
    let source = load(&[("f", text.as_bytes()), ("keys", content.as_bytes())]).unwrap();
    let parsed = fleet::parse(&source);
    (source, parsed)
}

#[test]
fn public_keys_are_read_in_every_form() {
    let (key, data) = (public_key(), key_data());
    assert!(data.contains('+') && data.contains('/'));
    let options = format!("from=\"192.0.2.1\",command=\"echo \\\"a b\\\"\" {key} backup");
    let (start, end) = data.split_at(30);
    let rfc_4716 = format!(
        "---- BEGIN SSH2 PUBLIC KEY ----\nComment: \"from \\\nPuTTY\"\n{start}\n{end}\n---- END SSH2 PUBLIC KEY ----"
    );
    let file = format!(
        "# team\r\n\r\n  {key} cardno:1 2  \r\n{options}\n{rfc_4716}\n{key} note: x\n{options}\n"
    );
    let (_, parsed) = with_key_file(&file);
    only(&parsed.warnings, "comment is left out");
    assert_eq!(
        accepted(parsed).groups[0].spec.cloud_init.as_ref().unwrap().ssh_keys,
        [format!("{key} cardno:1 2"), options, format!("{key} from PuTTY"), key.clone()]
    );
    assert_eq!(
        spec(&format!("cloud_init:\n  ssh_keys: {key}")).cloud_init.unwrap().ssh_keys,
        [key]
    );
}

#[test]
fn what_is_no_usable_key_is_refused() {
    let key = public_key();
    for (content, words) in [
        (format!("{key}\n{}", &key[..60]), "cut short, on its line 2"),
        (format!("command=\"a: b\" {key}"), "key options"),
        ("<html>".into(), "not an SSH public key"),
        ("# none\n".into(), "holds no key"),
        ("\n".into(), "is empty"),
    ] {
        only(&with_key_file(&content).1.errors, words);
    }
}

#[test]
fn a_private_key_stays_on_this_machine() {
    let (source, parsed) = with_key_file(&format!("{}\n{}", public_key(), private_key()));
    only(&parsed.errors, "holds a private key; give the public key");
    assert!(matches!(source.files["keys"].outcome, Some(pb::local_value::Outcome::Error(_))));

    let block =
        group(&format!("cloud_init:\n  ssh_keys:\n    - |\n{}", indented(&private_key(), 6)));
    let unindented = format!("{}{}", group("cloud_init:\n  ssh_keys:"), private_key());
    for body in [block, unindented] {
        let refused = load(&[("f", format!("{HEAD}{body}").as_bytes())]).unwrap_err();
        assert!(refused.line >= 7 && (refused.start, refused.end) == (0, 0), "{refused:?}");
        assert_eq!(parse(&body).errors, [refused]);
    }
}

#[test]
fn no_problem_shows_or_points_at_a_secret() {
    for keys in [
        "cloud_init: {user: 'o p', password: SECRET}",
        "cloud_init: {pasword: SECRET}",
        "cloud_init: {password: a,SECRET}",
        "cloud_init: {password: {SECRET}}",
        "cloud_init: {password: \"SECRET\\n\"}",
        "cloud_init: {password: !SECRET x}",
        "cloud_init:\n  password: \"SECRET",
        "cloud_init:\n  password: SECRET\n  password: SECRET",
        "cloud_init:\n  password:SECRET\n  user: ops",
        "cloud_init: {password:SECRET}",
        "cloud_init: {user: ops password=SECRET}",
        "cloud_init:\n  password SECRET",
        "cloud_init: {password: SECRET, mode: raw, user_data: '{}'}",
        "cloud_init:\n  user_data: \"#cloud-config\\nhostname: SECRET\"",
        "cloud_init: {render: true, user_data: '#!/bin/sh {{ $SECRET }}'}",
        "overrides: {web-1: {image: 'ftp://me:SECRET@example.org/a.img'}}",
    ] {
        let text = format!("{HEAD}{}", group(&keys.replace("SECRET", SECRET)));
        let parsed = fleet::parse(&source(&text));
        assert!(!parsed.errors.is_empty(), "{keys}");
        assert!(!format!("{parsed:?}").contains(SECRET), "{keys}: {:?}", parsed.errors);
        for problem in parsed.errors.iter().filter(|problem| problem.end > 0) {
            assert!(
                !text.lines().nth(problem.line as usize - 1).unwrap().contains(SECRET),
                "{keys}"
            );
        }
    }
}

#[test]
fn the_planner_cannot_point_at_a_line_with_a_password_either() {
    let fleet = accepted(parse(
        "groups:\n  web: {template: t, cloud_init: {password: x}}\n  db: {template: t}",
    ));
    let ends = fleet
        .groups
        .iter()
        .map(|group| (group.spec.source.place.line, group.spec.source.place.end > 0));
    assert_eq!(ends.collect::<Vec<_>>(), [(4, false), (5, true)]);
}

#[test]
fn load_records_only_what_the_file_names() {
    let text = format!(
        "{HEAD}vars:\n  a: {{env: PATH}}\n  b: {{env: DROVER_UNSET}}\n  c: {{file: gone}}\ngroups: {{}}"
    );
    let source = load(&[("f", text.as_bytes())]).unwrap();
    assert_eq!((source.env.len(), source.files.len()), (2, 1));
    let parsed = fleet::parse(&source);
    assert_eq!(parsed.fleet.unwrap().vars["a"].expose(), std::env::var("PATH").unwrap());
    only(&parsed.errors[..1], "`DROVER_UNSET` is not set");
    only(&parsed.errors[1..], "/gone) does not exist");
}

#[test]
fn a_url_with_credentials_may_come_from_a_variable() {
    let with = |image: &str, probe: &str, url: &str| {
        let group = format!("web: {{image: a, networks: [lan], ready: {{http: {probe}}}}}");
        let mut source =
            source(&format!("{HEAD}{LAN}images: {{a: {{url: {image}}}}}\ngroups: {{{group}}}"));
        source.env.insert("URL".into(), local(url));
        fleet::parse(&source)
    };
    let url = format!("https://me:{SECRET}@example.com/a.img");
    let (reference, written) = ("{env: URL}", format!("'{url}'"));
    let by_reference = accepted(with(reference, reference, &format!("{url}\n")));
    assert_eq!(by_reference, accepted(with(&written, &written, "")));

    let errors = with(reference, &written, SECRET).errors;
    let error = only(&errors, "environment variable `URL` is not an HTTP URL");
    assert!(error.path == "images.a.url" && !format!("{error:?}").contains(SECRET), "{error:?}");
}
