//! An old agent reports its probe's URL whole, and today's coordinator does not pass that on.

use std::fs;

use drover_e2e::{Bed, Mix, Release};

use crate::scene::*;

#[test]
#[ignore = "needs the binaries of 0.2.0; see releases/README.md"]
fn the_credentials_in_an_old_agents_reports_are_not_shown() {
    let bed = Bed::mixed(Mix { agent: Release::Old, ..Mix::TODAY }, &["--nodes", "1"]);
    bed.image("a.qcow2", 64);
    let fleet = "version: 1\nfleet: f\n\
        networks:\n  lan: { bridge: vmbr0, subnet: 127.0.21.0/24, range: 127.0.21.10-127.0.21.19 }\n\
        groups:\n  web:\n    image: ./a.qcow2\n    networks: [lan]\n    \
        ready: { http: 'http://me:hush@{ip}:8081/health?sig=hush', timeout: 3s }\n";
    bed.write("fleet.yaml", fleet);
    let (applied, explained) =
        (drover(&bed, "apply fleet.yaml --yes"), drover(&bed, "explain web-1"));
    let log = fs::read_to_string(bed.dir().join("logs/coordinator.log")).unwrap();
    for text in [applied.stdout + &applied.stderr, explained.stdout, log] {
        assert!(
            text.contains("http://127.0.21.10:8081/health") && !text.contains("hush"),
            "{text}"
        );
    }
}
