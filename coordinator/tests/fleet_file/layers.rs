//! Several files as one fleet.

use std::fs;
use std::path::Path;

use drover::fleet::{Definition, ImageOrigin, Input, Source, limits};

use super::*;

const BASE: &str = "version: 1
fleet: lab
vars: {token: {env: TOKEN}}
images:
  debian: {url: 'https://example.com/a.img', checksum: 'https://example.com/SUMS'}
networks:
  lan: {bridge: vmbr0}
defaults: {cores: 2}
groups:
  web:
    image: debian
    memory: 4G
    tags: [a, b]
    ready: {tcp: 22, timeout: 5m}
    cloud_init: {user: ops, password: {env: TOKEN}}
  db: {template: gold, ready: agent}
";

/// The files are named `0.yaml` and on.
pub fn layered(texts: &[&str]) -> pb::FleetSource {
    let layer = |(number, text): (usize, &&str)| pb::FleetLayer {
        file_name: format!("{number}.yaml"),
        text: (*text).into(),
        ..Default::default()
    };
    let layers = texts.iter().enumerate().map(layer).collect();
    let mut source = pb::FleetSource { layers, ..Default::default() };
    source.env.insert("TOKEN".into(), local("from-env"));
    source.files.insert("token.txt".into(), local("from-file"));
    source
}

fn over_base(text: &str) -> Parsed {
    fleet::parse(&layered(&[BASE, text]))
}

#[test]
fn a_later_file_gives_what_the_same_edit_of_one_file_gives() {
    let url = "{url: 'https://example.com/a.img', checksum: 'https://example.com/SUMS'}";
    for (layer, old, new) in [
        ("{}", "", ""),
        ("groups: {}", "", ""),
        ("{version: 1, fleet: prod}", "fleet: lab", "fleet: prod"),
        ("groups: {web: {memory: 8G}}", "4G", "8G"),
        ("groups: {web: {tags: [c]}}", "[a, b]", "[c]"),
        ("groups: {web: {cloud_init: {user: adm}}}", "ops", "adm"),
        ("groups: {web: {memory: null}}", "    memory: 4G\n", ""),
        ("groups: {web: {cores: null}}", "memory: 4G", "memory: 4G\n    cores: null"),
        ("groups: {db: null}", "  db: {template: gold, ready: agent}\n", ""),
        ("groups: {mq: {template: t}}", "agent}\n", "agent}\n  mq: {template: t}"),
        ("groups: {web: {template: t}}", "image: debian", "template: t"),
        ("groups: {db: {image: debian}}", "template: gold", "image: debian"),
        ("groups: {db: {image: debian, template: null}}", "template: gold", "image: debian"),
        ("images: {debian: {file: ./b.img}}", url, "{file: ./b.img}"),
        ("images: {debian: ./b.img}", url, "./b.img"),
        ("images: {debian: {url: 'https://example.com/b.img'}}", "a.img", "b.img"),
        ("vars: {token: {file: token.txt}}", "{env: TOKEN}", "{file: token.txt}"),
        ("vars: {env: a, file: b}", "vars: {", "vars: {env: a, file: b, "),
        (
            "groups: {web: {cloud_init: {password: {file: token.txt}}}}",
            "password: {env: TOKEN}",
            "password: {file: token.txt}",
        ),
        ("groups: {web: {ready: {http: 'http://{ip}/'}}}", "tcp: 22", "http: 'http://{ip}/'"),
        ("groups: {web: {ready: started}}", "tcp: 22", "started: true"),
        ("groups: {db: {ready: {timeout: 1m}}}", "agent}", "{agent: true, timeout: 1m}}"),
    ] {
        let edited = fleet::parse(&layered(&[&BASE.replacen(old, new, 1)]));
        let merged = over_base(layer);
        assert_eq!(merged.warnings, [], "{layer}");
        assert_eq!(accepted(merged), accepted(edited), "{layer}");
    }
}

#[test]
fn groups_may_be_named_like_keys_that_exclude_each_other() {
    let first = format!("{HEAD}defaults: {{template: t}}\ngroups: {{image: {{}}}}");
    let fleet = accepted(fleet::parse(&layered(&[&first, "groups: {template: {}}"])));
    assert_eq!(fleet.groups.len(), 2);
}

#[test]
fn a_fault_of_a_later_file_is_refused_at_its_line() {
    for (layer, line, words) in [
        ("", 1, "`1.yaml` is empty"),
        ("# nothing yet\n", 1, "only comments"),
        ("\n- a\n", 2, "is no map"),
        ("// by hand\n{\"fleet\": \"a\"}", 1, "begins with `//`"),
        ("groups:\n", 1, "groups has no value"),
        ("groups:\n  web:\n", 2, "groups.web has no value"),
        ("groups:\n  web:\n    memory:", 3, "groups.web.memory has no value"),
        ("groups:\n  web: {tags: [a,", 2, "not valid YAML"),
        ("groups:\n  web:\n    memroy: 4G", 3, "did you mean `memory`"),
        ("groups:\n  web:\n    memory: lots", 3, "`lots`"),
        ("groups:\n  web: {cores: 1}\n  web: {cores: 3}", 3, "on lines 2 and 3"),
        ("groups:\n  web:\n    image: debian\n    template: t", 4, "both"),
        ("\nversion: 2", 2, "reads version 1"),
        ("groups:\n  web: {name: same}\n  db: {name: same}", 3, "line 2 of 1.yaml"),
    ] {
        let error = only(&over_base(layer).errors, words);
        assert_eq!((error.input, error.line), (1, line), "{layer}");
    }
}

#[test]
fn a_fault_of_an_earlier_file_stays_at_its_line() {
    for (old, new, line) in [("4G", "lots", 12), ("version: 1", "version: 2", 1)] {
        let source = layered(&[&BASE.replace(old, new), "version: 1\ngroups: {web: {count: 2}}"]);
        let error = only(&fleet::parse(&source).errors, "");
        assert!(matches!(Input::of(&source, &error), Some(Input::File { name: "0.yaml", .. })));
        assert_eq!(error.line, line);
    }
}

#[test]
fn a_misspelt_removal_makes_no_group() {
    let parsed = over_base("groups: {bd: null}");
    only(&parsed.warnings, "no earlier file has it");
    assert_eq!(accepted(parsed).groups.len(), 2);
}

#[test]
fn the_limits_hold_for_all_files_together() {
    let comment = format!("{{}}\n# {}", "a".repeat(limits::FILE_BYTES / 2));
    only(&fleet::parse(&layered(&[BASE, &comment, &comment])).errors, "together are larger");
    let items = |item: &str, count| vec![item; count].join(", ");
    let aliases = format!("x-a: &a [{}]\nx-b: [{}]", items("0", 1000), items("*a", 130));
    accepted(over_base(&aliases));
    only(&fleet::parse(&layered(&[BASE, &aliases, &aliases])).errors, "250000 values");
    only(&fleet::parse(&layered(&["{}"; limits::FILES + 1])).errors, "33 files");
}

fn save(dir: &Path, files: &[(&str, &str)]) {
    for (name, text) in files {
        fs::create_dir_all(dir.join(name).parent().unwrap()).unwrap();
        fs::write(dir.join(name), text).unwrap();
    }
}

#[test]
fn a_path_is_relative_to_the_input_that_wrote_it() {
    let dir = tempfile::tempdir().unwrap();
    let base = "version: 1\nfleet: lab\nparams: {by_default: a, by_flag: a, stem: a}
vars: {base: {file: key}, default: {file: '${by_default}'}, flag: {file: '${by_flag}'}, part: {file: './${stem}y'}}
groups: {a: {image: ./disk.img}}";
    let prod = "params: {by_default: key, stem: ke}\nvars: {prod: {file: ./key}}\ngroups: {b: {image: ./disk.img}}";
    save(dir.path(), &[("base/f.yaml", base), ("prod/f.yaml", prod), ("key", "here")]);
    save(dir.path(), &[("base/key", "base"), ("prod/key", "prod")]);
    save(dir.path(), &[("base/disk.img", "base"), ("prod/disk.img", "prod")]);
    let definition = Definition {
        files: vec![dir.path().join("base/f.yaml"), dir.path().join("prod/f.yaml")],
        set: [("by_flag".into(), "key".into())].into(),
        folder: dir.path().into(),
        ..Default::default()
    };
    let source = definition.load().unwrap();
    assert_eq!(source.text, "", "a coordinator that skips `layers` must find no fleet");
    let fleet = accepted(fleet::parse(&source));
    let vars = ["base", "prod", "default", "flag", "part"].map(|name| fleet.vars[name].expose());
    assert_eq!(vars, ["base", "prod", "prod", "here", "base"]);
    for (group, content) in fleet.groups.iter().zip(["base", "prod"]) {
        let Source::Image(image) = &*group.spec.source else { panic!() };
        let ImageOrigin::File(path) = &*image.origin else { panic!() };
        let path = fleet::local_path(&definition.first_file(), path);
        assert_eq!(fs::read_to_string(path).unwrap(), content);
    }
}

#[test]
fn a_file_given_twice_and_a_replaced_private_key_are_not_sent() {
    let dir = tempfile::tempdir().unwrap();
    let key = "defaults: {cloud_init: {ssh_keys: ['-----BEGIN OPENSSH PRIVATE KEY----- b3Bl']}}";
    let none = "defaults: {cloud_init: {ssh_keys: []}}";
    save(dir.path(), &[("base", BASE), ("sub/key", key), ("none", none)]);
    for (files, words) in [
        (["base", "none", "sub/../base"], "given twice"),
        (["base", "sub/key", "none"], "holds a private key"),
    ] {
        let files = files.map(|file| dir.path().join(file)).into();
        only(&[Definition { files, ..Default::default() }.load().unwrap_err()], words);
    }
}

#[test]
fn one_file_is_sent_without_any_field_for_layers() {
    let text = format!("{HEAD}groups: {{}}");
    let loaded = load(&[("a.yaml", text.as_bytes())]).unwrap();
    assert_eq!(pb::FleetSource { file_name: String::new(), ..loaded }, source(&text));
}
