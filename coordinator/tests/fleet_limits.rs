//! Oversized input is refused in little memory. One test, so that the process's peak is its own.
#![cfg(test)]

use std::path::Path;

use drover::fleet::{self, Parsed, limits};

const HEAD: &str = "version: 1\nfleet: lab\n";

fn read(path: &Path) -> Parsed {
    match fleet::load(path, Default::default()) {
        Ok(source) => fleet::parse(&source),
        Err(problem) => Parsed { errors: vec![problem], ..Default::default() },
    }
}

fn peak_mib() -> u64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    peak.trim().trim_end_matches(" kB").parse::<u64>().unwrap() / 1024
}

fn lines(count: usize, line: impl Fn(usize) -> String) -> String {
    (1..=count).map(|n| line(n) + "\n").collect()
}

#[test]
fn every_limit_holds_within_256_mib() {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("fleet.yaml");
    let pipe = dir.path().join("pipe");
    nix::unistd::mkfifo(&pipe, nix::sys::stat::Mode::S_IRWXU).unwrap();
    std::fs::File::create(dir.path().join("huge")).unwrap().set_len(1 << 36).unwrap();
    std::fs::write(dir.path().join("full"), "x".repeat(limits::REFERENCED_FILE_BYTES)).unwrap();

    let var = |file: &str| format!("groups: {{}}\nvars: {{a: {{file: {file}}}}}");
    let vars = |lines: String| format!("groups: {{}}\nvars:\n{lines}");
    let overrides = lines(10_000, |n| format!("      web-{n}: {{cores: 1, node: pve1}}"));
    let largest =
        format!("groups:\n  web:\n    template: t\n    count: 10000\n    overrides:\n{overrides}");
    let packages = vec!["p".repeat(100); 2000].join(",");
    let aliases = lines(30, |n| format!("x-{n}: &a{n} [*a{0}, *a{0}, *a{0}]", n - 1));
    let cases = [
        ("#".repeat(limits::FILE_BYTES), "larger than 4 MiB"),
        (format!("x-a: {}", "[".repeat(100_000)), "nested more than 64"),
        (format!("x-a:\n{}", "- ".repeat(100_000)), "nested more than 64"),
        (
            format!("x-0: &a0 a\n{}", lines(99, |n| format!("x-{n}: &a{n} [*a{}]", n - 1))),
            "nested more",
        ),
        (format!("x-0: &a0 a\n{aliases}"), "aliases written out"),
        (
            format!("x-a: &a {}\nx-b: [{}]", "a".repeat(1 << 20), "*a,".repeat(99)),
            "aliases written out",
        ),
        (format!("x-a: [[{}]]", "a,".repeat(2_000_000)), "more than 250000 values"),
        (lines(100_000, |n| format!("k{n}: 1")), "only the first 500"),
        ("groups: {a: {template: t, count: 1000000000}}".into(), "from 0 to 10000"),
        ("defaults: {template: t, count: 6000}\ngroups: {a: {}, b: {}}".into(), "has 12000 VMs"),
        (format!("groups:\n{}", lines(1001, |n| format!("  g{n}:"))), "has 1001 groups"),
        (
            format!("defaults: {{cloud_init: {{packages: [{packages}]}}}}\n{largest}"),
            "exceed 96 MiB",
        ),
        (var("/dev/zero"), "not a regular file"),
        (var("pipe"), "not a regular file"),
        (var("."), "is a folder"),
        (var("huge"), "larger than 1 MiB"),
        (vars(lines(9, |n| format!("  v{n}: {{file: .{}/full}}", "/.".repeat(n)))), "past 8 MiB"),
        (vars(lines(1000, |n| format!("  v{n}: {{file: full}}"))), "exceed 96 MiB"),
    ];
    let refused = |path: &Path, words: &str| {
        let errors = read(path).errors;
        assert!(
            errors.iter().any(|it| it.message.contains(words) || it.hint.contains(words)),
            "{words}: {errors:?}"
        );
        assert!(peak_mib() < 256, "{words}: {} MiB", peak_mib());
    };
    for (body, words) in cases {
        std::fs::write(&path, format!("{HEAD}{body}")).unwrap();
        refused(&path, words);
    }
    refused(Path::new("/dev/zero"), "not a regular file");
    refused(&pipe, "is empty");
    refused(&dir.path().join("huge"), "larger than 4 MiB");

    std::fs::write(&path, format!("{HEAD}{largest}")).unwrap();
    let parsed = read(&path);
    assert_eq!(parsed.errors, []);
    assert_eq!(parsed.fleet.unwrap().groups[0].vms.len(), 10_000);
    assert!(peak_mib() < 256);
}
