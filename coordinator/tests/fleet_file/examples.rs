//! The files that users start from.

use std::path::Path;

use crate::*;

pub const EXAMPLES: &[&str] = &[
    include_str!("../../../examples/quickstart.yaml"),
    include_str!("../../../examples/cloud-image.yaml"),
    include_str!("../../../examples/template.yaml"),
    include_str!("../../../examples/talos.yaml"),
];

/// With the key and variables that the examples expect of their user.
pub fn with_locals(text: &str) -> pb::FleetSource {
    let mut source = source(text);
    source.files.insert("~/.ssh/id_ed25519.pub".into(), local(&public_key()));
    for name in ["TALOS_MACHINE_TOKEN", "TALOS_CLUSTER_TOKEN"] {
        source.env.insert(name.into(), local("012345.6789"));
    }
    source
}

fn vms(fleet: &Fleet) -> usize {
    fleet.groups.iter().map(|group| group.vms.len()).sum()
}

#[test]
fn the_examples_and_the_manual_s_first_file_are_valid() {
    let manual = include_str!("../../../docs/fleet-file.md");
    let first = manual.split("```").nth(1).unwrap().strip_prefix("yaml").unwrap();
    let counts = EXAMPLES.iter().chain([&first]).map(|text| {
        let parsed = fleet::parse(&with_locals(text));
        assert_eq!(parsed.warnings, []);
        vms(&accepted(parsed))
    });
    assert_eq!(counts.collect::<Vec<_>>(), [9, 4, 12, 6, 6]);
}

#[test]
fn the_quickstart_needs_only_its_image() {
    assert_eq!(accepted(fleet::parse(&source(EXAMPLES[0]))).groups.len(), 3);
}

#[test]
#[ignore = "needs ../shared"]
fn shared_data_fleets_are_read() {
    let dir = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../shared/fleets");
    let read =
        |name: &str| fleet::parse(&fleet::load(&dir.join(name), Default::default()).unwrap());
    for (name, count) in
        [("kubernetes.yaml", 8), ("production-29.yaml", 29), ("windows-clones.yaml", 2)]
    {
        assert_eq!(vms(&accepted(read(name))), count);
    }
    // The other four mistakes take a cluster to see.
    let mistakes = read("six-mistakes.yaml");
    let paths: Vec<_> = mistakes.errors.iter().map(|error| error.path.as_str()).collect();
    assert_eq!(paths, ["groups.typo.memroy", "groups.badname.name"]);
    assert_eq!(mistakes.fleet.unwrap().groups.len(), 5);
}
