//! Finds the secrets that stand in a fleet file's own text, for a caller that stores that text.

use drover_proto::pb;

use super::Span;
use super::compose::documents;
use super::limits;
use super::text::{excerpt, has_login, has_private_key, may_hold_secret};
use super::yaml::tree::{Kind, Node};

/// The keys that hold a password in a fleet file or in cloud-init's user data.
const PASSWORD_KEYS: [&str; 5] =
    ["password", "cipassword", "passwd", "hashed_passwd", "plain_text_passwd"];
/// Parts of the names under which a URL's query carries a credential.
const QUERY_SECRETS: [&str; 7] = ["auth", "credential", "key", "passw", "secret", "sig", "token"];

const USE_REFERENCE: &str = "write `{env: NAME}` or `{file: PATH}` in its place";
const USE_URL_REFERENCE: &str = "write `{env: NAME}` or `{file: PATH}` in its place, \
                                 as an image's `url` or as the `http` of `ready`";

/// Reads no file or variable. A text that is no YAML has none: `parse` reports that.
pub fn written_secrets(source: &pb::FleetSource) -> Vec<pb::Problem> {
    let mut found = Vec::new();
    for root in documents::read(source).map(|(roots, _)| roots).unwrap_or_default() {
        search(&root, &root, &mut Vec::new(), &mut found);
    }
    found
}

fn search(root: &Node, node: &Node, path: &mut Vec<String>, found: &mut Vec<pb::Problem>) {
    let children: Vec<(String, &Node)> = match &node.kind {
        _ if found.len() >= limits::PROBLEMS => return,
        Kind::List(items) => {
            items.iter().zip(0..).map(|(it, at)| (format!("[{at}]"), &**it)).collect()
        }
        Kind::Map(entries) => (entries.iter())
            .map(|(key, value)| (excerpt(key.text().unwrap_or_default()), &**value))
            .collect(),
        Kind::Scalar { text, .. } => {
            let Some((what, hint)) = secret_in(root, node, text, path) else { return };
            let path = path.join(".").replace(".[", "[");
            let message = format!("{path} holds {what}");
            let (input, line) = (node.position.input, node.position.line);
            return found
                .push(Span { path, input, line, ..Span::default() }.problem(message).hint(hint));
        }
    };
    for (step, child) in children {
        path.push(step);
        search(root, child, path, found);
        path.pop();
    }
}

/// What kind of secret a value is, and the remedy.
fn secret_in(
    root: &Node,
    node: &Node,
    text: &str,
    path: &[String],
) -> Option<(&'static str, &'static str)> {
    let is_named_secret = match path {
        [section, name] if section == "vars" || section == "params" => may_hold_secret(name),
        [.., key] => PASSWORD_KEYS.contains(&key.as_str()),
        [] => false,
    };
    match () {
        () if is_named_secret && is_written_out(root, node) => Some(("a secret", USE_REFERENCE)),
        () if has_private_key(text) => Some(("a private key", USE_REFERENCE)),
        () if sets_password(text) => Some(("a password", USE_REFERENCE)),
        () if text.split_whitespace().any(is_secret_url) => {
            Some(("a URL with credentials", USE_URL_REFERENCE))
        }
        () => None,
    }
}

/// A value that is only a param is as that param's default.
fn is_written_out(root: &Node, node: &Node) -> bool {
    let default_of = |node: &Node| {
        let name = node.text()?.strip_prefix("${")?.strip_suffix('}')?;
        root.get("params")?.get(name)
    };
    let chain = std::iter::successors(Some(node), |node| default_of(node));
    // Params may name each other in a circle.
    let last = chain.take(limits::PARAMS).last();
    last.is_some_and(|it| it.text().is_some() && !it.is_blank() && !it.is_null())
}

/// For user data, in YAML's block or flow style. `{{…}}` is filled in from `vars`.
fn sets_password(text: &str) -> bool {
    const FILLED_IN: &str = "\0";
    let text = text.replace("{{", FILLED_IN);
    let lists_passwords = text.contains("chpasswd") && !text.contains(FILLED_IN);
    let mut pairs = text.split(['\n', '{', '[', ',']).filter_map(|part| part.split_once(':'));
    pairs.any(|(key, value)| match key.trim_matches([' ', '-', '"', '\'']) {
        "list" => lists_passwords,
        key => {
            PASSWORD_KEYS.contains(&key) && !value.trim().is_empty() && !value.contains(FILLED_IN)
        }
    })
}

fn is_secret_url(word: &str) -> bool {
    let Some((_, rest)) = word.split_once("://") else { return false };
    let is_filled_in = |value: &str| value.contains("{{");
    let query = rest.split_once('?').map_or("", |(_, query)| query).to_lowercase();
    let mut pairs = query.split('&').filter_map(|pair| pair.split_once('='));
    (has_login(rest) && !rest.split('@').next().is_some_and(is_filled_in))
        || pairs.any(|(name, value)| {
            !is_filled_in(value) && QUERY_SECRETS.iter().any(|part| name.contains(part))
        })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn paths(text: &str) -> Vec<String> {
        let found = written_secrets(&pb::FleetSource { text: text.into(), ..Default::default() });
        assert!(!format!("{found:?}").contains("hush"), "{found:?}");
        found.into_iter().map(|problem| problem.path).collect()
    }

    #[test]
    fn each_kind_of_secret_is_found_by_its_path() {
        for (text, path) in [
            ("defaults: {cloud_init: {password: hush}}", "defaults.cloud_init.password"),
            ("vars: {api_token: hush}", "vars.api_token"),
            ("params: {db_password: hush}", "params.db_password"),
            ("params: {a: hush, b: '${a}'}\nx: {password: '${b}'}", "x.password"),
            ("x: {password: 'hush${a}'}\nparams: {a: {env: A}}", "x.password"),
            ("params: {a: '${a}'}\nx: {password: '${a}'}", "x.password"),
            ("images: {a: 'https://me:hush@example.com/a'}", "images.a"),
            ("x: [{http: 'http://{ip}/up?X-Sig=hush'}]", "x[0].http"),
            ("user_data: \"users:\\n  - passwd: hush\\n\"", "user_data"),
            (r#"user_data: '{"users":[{"name":"a","passwd":"hush"}]}'"#, "user_data"),
            (r#"user_data: "chpasswd:\n  list: |\n    root:hush""#, "user_data"),
            ("vars: {pem: '-----BEGIN PRIVATE KEY----- hush'}", "vars.pem"),
        ] {
            assert_eq!(paths(text), [path], "{text}");
        }
    }

    #[test]
    fn references_and_plain_values_are_no_secrets() {
        for text in [
            "x: {password: {env: PASSWORD}}\nvars: {api_token: {file: token}, zone: eu}",
            "params: {a: {env: A}}\nx: {password: '${a}'}\ny: {password: null}",
            "groups: {secrets: {ip: {secret-net: 192.0.2.1}, description: 'mailto:me@example.com'}}",
            "images: {a: 'https://example.com:8443/a@1?download=1'}",
            "user_data: \"lock_passwd: false\\npasswd: '{{vars.hash}}'\\nurl: https://me:{{vars.a}}@example.com\"",
            "not: [yaml",
        ] {
            assert_eq!(paths(text), [""; 0], "{text}");
        }
    }
}
