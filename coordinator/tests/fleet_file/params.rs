//! `params`, `--set` and `${name}`.

use drover::fleet::Input;

use super::layers::layered;
use super::*;

/// `params` are on line 3, and the `keys` of group `web` begin on line 7.
fn with_set(params: &str, keys: &str, set: &[(&str, &str)]) -> pb::FleetSource {
    let set = set.iter().map(|(name, value)| ((*name).into(), (*value).into())).collect();
    pb::FleetSource { set, ..source(&format!("{HEAD}params: {{{params}}}\n{}", group(keys))) }
}

fn filled(params: &str, keys: &str, set: &[(&str, &str)]) -> Parsed {
    fleet::parse(&with_set(params, keys, set))
}

#[test]
fn a_param_gives_what_its_value_in_place_gives() {
    for (params, keys, set, same_as) in [
        ("n: 3", "count: ${n}", &[][..], "count: 3"),
        ("n: 3", "count: '${n}'", &[("n", "5")], "count: 5"),
        ("n: ", "memory: ${n}G", &[("n", "8")], "memory: 8G"),
        ("a: x, b: '${a}-y'", "description: ${b}${a}", &[("a", "z")], "description: z-yz"),
        ("t: [a, '${u}'], u: b", "tags: ${t}", &[], "tags: [a, b]"),
        ("t: [a, b]", "tags: ${t}", &[("t", "c")], "tags: [c]"),
        ("r: {tcp: 22}", "ready: ${r}", &[], "ready: {tcp: 22}"),
        ("a: x", "description: $${a} ${HOME} $a ${a", &[], "description: ${a} ${HOME} $a ${a"),
        ("a: ''", "description: é${a}é", &[], "description: éé"),
        (
            "e: prod",
            "name: ${e}-{n}\noverrides:\n  ${e}-1: {cores: 3}",
            &[],
            "name: prod-{n}\noverrides:\n  prod-1: {cores: 3}",
        ),
    ] {
        let parsed = filled(params, keys, set);
        assert_eq!(parsed.warnings, [], "{keys}");
        assert_eq!(accepted(parsed), accepted(parse(&group(same_as))), "{keys}");
    }
}

#[test]
fn what_set_gives_stays_one_text() {
    for value in ["null", "~", "[a, b]", "{env: HOME}", "a\ncores: 9", "*a", "${b}", "\"a\" # b"] {
        let fleet = accepted(filled("a: x, b: y", "description: ${a}", &[("a", value)]));
        let spec = &fleet.groups[0].spec;
        assert_eq!((spec.description.as_deref(), spec.cores.as_deref()), (Some(value), None));
    }
}

#[test]
fn user_data_is_left_alone_but_not_what_is_only_named_so() {
    let text = format!(
        "{HEAD}params: {{a: x}}\nvars: {{user_data: '${{a}}', run: '${{a}}'}}\n{}",
        group("cloud_init:\n  user_data: |\n    #!/bin/sh\n    echo ${a} $${a}")
    );
    let fleet = accepted(fleet::parse(&source(&text)));
    let data = fleet.groups[0].spec.cloud_init.as_ref().unwrap().user_data.as_ref().unwrap();
    assert_eq!(data.expose(), "#!/bin/sh\necho ${a} $${a}\n");
    assert_eq!(["user_data", "run"].map(|name| fleet.vars[name].expose()), ["x", "x"]);
}

#[test]
fn the_last_files_default_reaches_every_file() {
    let base = "version: 1\nfleet: shop-${env}\nparams:\n  env:\n  init: {user: ops}
groups: {web: {template: t, cloud_init: '${init}'}}";
    let prod = "params: {env: prod}\ngroups: {web: {cloud_init: {upgrade: true}}}";
    let fleet = accepted(fleet::parse(&layered(&[base, prod])));
    let init = fleet.groups[0].spec.cloud_init.as_ref().unwrap();
    assert_eq!(fleet.name.as_str(), "shop-prod");
    assert_eq!((init.user.as_deref(), init.upgrade), (Some("ops"), Some(true)));
    for (cut, words) in [("params:", "no value"), ("params: null", "no value")] {
        only(&fleet::parse(&layered(&[base, prod, cut])).errors, words);
    }
}

#[test]
fn an_error_points_at_what_gave_the_value() {
    for (params, keys, set, words, place) in [
        ("n: many", "count: ${n}", &[][..], "`many`", Ok(3)),
        ("m: 1, n: 1", "count: ${n}", &[("m", "2"), ("n", "many")], "`many`", Err("n")),
        ("n: 1", "count: ${n}", &[("n", "")], "count is ``", Err("n")),
        ("n: many", "memory: ${n}G", &[], "`manyG`", Ok(7)),
        ("n: ", "count: ${n}", &[], "--set n=VALUE", Ok(3)),
        ("n: null", "", &[], "has no default", Ok(3)),
        ("nodes: 1", "", &[("ndoes", "2")], "did you mean `nodes`", Err("ndoes")),
        ("n: [1]", "memory: ${n}G", &[], "list or map", Ok(7)),
        ("a: 'x${b}', b: '${a}'", "pool: ${a}", &[], "needs itself", Ok(3)),
        ("a.b: 1", "", &[], "name is not valid", Ok(3)),
        ("a: 1, a: 2", "", &[], "duplicate", Ok(3)),
        ("n: 1", "ready: { tcp: ${n} }", &[], "in quotes", Ok(7)),
        ("n: 1", "tags: [${n}]", &[], "in quotes", Ok(7)),
        ("n: 1", "cloud_init:\n  user_data: ${n}.yaml", &[], "takes no params", Ok(8)),
    ] {
        let source = with_set(params, keys, set);
        let error = only(&fleet::parse(&source).errors, words);
        let found = match Input::of(&source, &error).unwrap() {
            Input::File { .. } => Ok(error.line),
            Input::Set { name, .. } => Err(name),
        };
        assert_eq!(found, place, "{error:?}");
    }
}

#[test]
fn a_name_that_looks_meant_as_a_param_is_warned_of() {
    only(&filled("owner: a", "description: by ${onwer}", &[]).warnings, "`${owner}`");
    only(&filled("owner: a", "description: by ${ owner }", &[]).warnings, "`${owner}`");
    only(&filled("owner: a", "cloud_init:\n  password: ${pw}", &[]).warnings, "declare it");
    assert_eq!(parse(&group("description: ${owner}")).warnings, []);
}

#[test]
fn a_param_is_secret_by_what_it_feeds_in_any_file() {
    let base = "version: 1\nfleet: lab
params: {a: 1, b: '${c}', c: 1, d: 1, e: 1, f: 'https://u:p@example.com', api_token: 1, n: 1, stem: token}
vars: {x: '${b}', y: {file: '${stem}.txt'}}
images: {i: 'https://u:${d}@example.com/a.img'}
groups: {web: {template: t, count: '${n}', cloud_init: {password: 'x${a}'}}}";
    let parsed = fleet::parse(&layered(&[base, "groups: {web: {cloud_init: null}}"]));
    assert_eq!(Vec::from_iter(&parsed.secret_params), ["a", "api_token", "b", "c", "d", "f"]);
    accepted(parsed);
}

#[test]
fn no_error_quotes_a_secret_param() {
    for (rest, words) in [
        ("defaults: {cloud_init: {password: '${p}'}, pool: '${p}'}", "a param of its own"),
        ("vars: {token: '${p}'}\ndefaults: {pool: '${p}'}", "a param of its own"),
        ("vars: {v: '${p}'}\ndefaults: {memory: '${p}'}", "memory is `…`"),
        ("vars: {v: '${p}'}\ndefaults: {memory: '${p}G'}", "memory is `…`"),
        ("vars: {v: '${p}'}\ndefaults: {rollout: '${p}'}", "not a rollout"),
        ("vars: {v: '${p}'}\ndefaults: {name: 'a_${p}'}", "name"),
        ("vars: {v: '${p}'}\ndefaults: {count: '${n}'}", "`many`"),
        ("defaults: {cloud_init: {password: '$y$${n}${p}'}}", "yescrypt"),
    ] {
        let text = format!("{HEAD}params: {{p: hunter2, n: many}}\n{rest}\n{}", group(""));
        let error = only(&fleet::parse(&source(&text)).errors, words);
        assert!(!format!("{error:?}").contains("hunter2"), "{error:?}");
        assert!(error.line != 3 || error.end == 0, "{error:?}");
    }
}

#[test]
fn params_cannot_blow_up() {
    let chain = |first: &str, length: usize, next: fn(String) -> String| {
        let later = (1..=length).map(|n| format!(", p{n}: {}", next(format!("${{p{}}}", n - 1))));
        let params = format!("p0: '{first}'{}", later.collect::<String>());
        filled(&params, &format!("description: ${{p{length}}}"), &[]).errors
    };
    only(&chain("", 40, |it| format!("'{it}{it}'")), "250000 values");
    only(&chain(&"a".repeat(1 << 20), 20, |it| format!("'{it}{it}'")), "16 MiB");
    only(&chain("a", 25, |it| format!("['{it}', '{it}']")), "250000 values");
    only(&chain("a", 900, |it| format!("'{it}'")), "64 levels");
    only(&chain("a", 1000, |_| "a".into()), "1001 params");
}
