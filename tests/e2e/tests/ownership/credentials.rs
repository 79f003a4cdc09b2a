//! No credential in a URL is shown anywhere. Each one here begins with `hush`.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};

use drover_e2e::{Bed, Ran, eventually, repository};

use crate::scene::*;

/// `me:hush-2`, as HTTP sends it.
const GOOD_LOGIN: &str = "Basic bWU6aHVzaC0y";

#[track_caller]
fn assert_quiet(what: &str, text: &str) {
    let shown = Vec::from_iter(text.lines().filter(|line| line.contains("hush")));
    assert!(shown.is_empty(), "{what} shows a credential:\n{}", shown.join("\n"));
}

/// Runs the command with `--json` and then without, and gives the latter.
#[track_caller]
fn quiet(bed: &Bed, line: &str) -> Ran {
    let [_, plain] = [format!("{line} --json"), line.to_owned()].map(|line| {
        let ran = drover(bed, &line);
        assert_quiet(&line, &format!("{}{}", ran.stdout, ran.stderr));
        ran
    });
    plain
}

#[track_caller]
fn quiet_apply(bed: &Bed, fleet: &str, options: &str) -> Ran {
    bed.write("fleet.yaml", fleet);
    let ran = drover(bed, format!("apply fleet.yaml --yes {options}").trim_end());
    assert_quiet("apply", &format!("{}{}", ran.stdout, ran.stderr));
    ran
}

/// The page of one VM, as `drover ui` serves it, and the overview.
fn pages(bed: &Bed, vm: &str) -> String {
    let _ui = Background::of(bed, "ui", &mut bed.drover_command(&["ui"]));
    let url = eventually("the page's address", || {
        fs::read_to_string(bed.path("ui.out")).ok().filter(|text| text.ends_with('\n'))
    });
    let (address, entrance) = url.trim().strip_prefix("http://").unwrap().split_once('/').unwrap();
    let get = |path: &str, cookie: &str| {
        let (mut stream, mut answer) = (TcpStream::connect(address).unwrap(), String::new());
        write!(stream, "GET /{path} HTTP/1.0\r\nHost: 127.0.0.1\r\nCookie: {cookie}\r\n\r\n")
            .unwrap();
        stream.read_to_string(&mut answer).unwrap();
        answer
    };
    let welcome = get(entrance, "none=1");
    let cookie = welcome.split_once("set-cookie: ").unwrap().1.split(';').next().unwrap();
    let base = entrance.split('?').next().unwrap();
    let (fleet, name) = vm.split_once('/').unwrap();
    get(base, cookie) + &get(&format!("{base}vm?fleet={fleet}&name={name}"), cookie)
}

/// Looks at a VM whose probe of `shown` has failed, in every way there is.
fn look_everywhere(bed: &Bed, vm: &str, shown: &str) {
    quiet(bed, "status --all").says(shown);
    quiet(bed, &format!("explain {vm}")).says(shown);
    for line in [&format!("logs {vm}"), "history", "image list", "doctor"] {
        assert!(!quiet(bed, line).stdout.is_empty(), "{line}");
    }
    let pages = pages(bed, vm);
    assert!(pages.contains("health"), "{pages}");
    assert_quiet("the page", &pages);
    assert_logs_quiet(bed);
}

fn assert_logs_quiet(bed: &Bed) {
    for who in ["coordinator", "pve1"] {
        assert_quiet(who, &fs::read_to_string(bed.dir().join(format!("logs/{who}.log"))).unwrap());
    }
}

/// Serves `image` under any name, by way of a redirect that has credentials of its own.
fn serve(image: Vec<u8>, sum: String) -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    let answer = move |mut client: TcpStream| {
        let lines = BufReader::new(&client).lines().map_while(Result::ok);
        let request = Vec::from_iter(lines.take_while(|line| !line.is_empty())).join("\n");
        let redirect = |scheme: &str, name: &str| {
            format!("302 Found\r\nlocation: {scheme}://me:hush-r@{address}/{name}?sig=hush-r")
        };
        let (status, body) = match request.split([' ', '?']).nth(1).unwrap_or_default() {
            "/a.qcow2" | "/b.qcow2" if request.contains("?sig=hush") => {
                (redirect("http", "mirror"), &[][..])
            }
            "/mirror" => ("200 OK".into(), &image[..]),
            "/SUMS" => ("200 OK".into(), sum.as_bytes()),
            "/loop" => (redirect("http", "loop"), &[][..]),
            "/ftp" => (redirect("ftp", "a.qcow2"), &[][..]),
            "/health" if request.contains(GOOD_LOGIN) => ("200 OK".into(), &[][..]),
            _ => ("401 Unauthorized".into(), &[][..]),
        };
        let length = body.len();
        let head =
            format!("HTTP/1.1 {status}\r\nconnection: close\r\ncontent-length: {length}\r\n\r\n");
        _ = client.write_all(&[head.as_bytes(), body].concat());
    };
    std::thread::spawn(move || listener.incoming().flatten().for_each(answer));
    address
}

/// One node, whose agent and coordinator log all that they can, and a web server.
fn talkative() -> (Bed, SocketAddr) {
    let bed = Bed::up(&["--nodes", "1"]);
    for who in ["pve1", "coordinator"] {
        bed.sandbox("kill", &[who]).ok();
    }
    Ran::of(bed.sandbox_command("up", &[]).env("DROVER_LOG", "trace,h2=off,rustls=off")).ok();
    let image = bed.image("a.qcow2", 64);
    let sum = Ran::of(std::process::Command::new("sha256sum").arg(&image)).ok().stdout;
    let web = serve(fs::read(image).unwrap(), format!("{}  a.qcow2\n", &sum[..64]));
    (bed, web)
}

fn fleet_with(image: &str, keys: &str) -> String {
    format!(
        "version: 1\nfleet: f\nimages:\n  os: {image}\ngroups:\n  web:\n    image: os\n    \
         storage: local-lvm\n    {keys}\n"
    )
}

#[test]
fn no_credential_of_an_image_url_is_shown_and_a_new_one_is_noticed() {
    let (bed, web) = talkative();
    let url = |name: &str| format!("http://me:hush-1@{web}/{name}?sig=hush-1#hush-1");
    let listed = format!("{{ url: '{}', checksum: '{}' }}", url("a.qcow2"), url("SUMS"));
    quiet_apply(&bed, &fleet_with(&listed, ""), "").ok();
    quiet(&bed, "plan fleet.yaml --check").ok();
    drover(&bed, "operator add eye --viewer").ok();

    let (a, b) = (format!("http://{web}/a.qcow2"), format!("http://{web}/b.qcow2"));
    for (image, change) in [
        (url("b.qcow2"), format!("{a} -> {b}")),
        (
            url("a.qcow2").replace("hush-1", "hush-2"),
            format!("{a} -> (other credentials or query)"),
        ),
    ] {
        bed.write("next.yaml", fleet_with(&image, ""));
        quiet(&bed, "--config eye.toml plan next.yaml --out plan.json")
            .says(&change)
            .says("1 to replace");
        assert_quiet("a saved plan", &fs::read_to_string(bed.path("plan.json")).unwrap());
    }
    let outdated = fleet_with(&url("b.qcow2"), "replace_on: []");
    quiet_apply(&bed, &outdated, "").ok().says("warning");
    quiet(&bed, "replace f --yes").ok();
    quiet(&bed, "image list").ok().says(&a);
    quiet(&bed, &format!("image update {}", url("a.qcow2"))).ok();
    quiet(&bed, &format!("image update {}", url("c.qcow2"))).exits(2).says("c.qcow2");
    quiet(&bed, "explain web-1").ok();
    assert_logs_quiet(&bed);
}

#[test]
fn no_error_quotes_a_credential() {
    let (bed, web) = talkative();
    let signed = |name: &str| format!("http://{web}/{name}?sig=hush");
    let images = [
        signed("gone"),
        signed("loop"),
        signed("ftp"),
        format!("{{ url: '{}', checksum: '{}' }}", signed("a.qcow2"), signed("gone")),
        format!("{{ url: '{}', checksum: '{}' }}", signed("b.qcow2"), signed("SUMS")),
        format!("{{ url: '{}', chekcsum: x }}", signed("a.qcow2")),
        format!("{{ file: '{}' }}", signed("a.qcow2")),
        format!("{{ volume: 'me:hush@{web}/a.qcow2' }}"),
        format!("{{ url: '{web}/a.qcow2?sig=hush' }}"),
        format!("{{ url: '{}'", signed("a.qcow2")),
        format!("http://{web}/gone#hush"),
        format!("http://me:hush/1@{web}/a.qcow2"),
        format!("http://me:hush 1@{web}/a.qcow2"),
        format!("http:/me:hush@{web}/a.qcow2"),
        format!("htp://{web}/a.qcow2?hush"),
        format!("me:hush@{web}/a.qcow2"),
        format!("./none.qcow2 # was {}", signed("a.qcow2")),
    ];
    let keys = [
        "ready: { http: 'me:hush@{ip}/health' }",
        "ready: { http: 'http://{host}/health?key=hush' }",
        "ready: { http: http://{ip}/health?key=hush }",
        "ready: { http: 'http://{ip}/health?key=hush', timeout: soon }",
        "ready: http://{ip}/health?key=hush",
    ];
    let fleets = images.iter().map(|image| fleet_with(image, ""));
    for fleet in fleets.chain(keys.map(|keys| fleet_with("./a.qcow2", keys))) {
        bed.write("fleet.yaml", &fleet);
        let refused = quiet(&bed, "plan fleet.yaml");
        assert!(refused.stderr.contains("fleet.yaml:"), "{fleet}\n{refused:?}");
        assert_ne!(refused.code, Some(0), "{fleet}");
    }
    assert_logs_quiet(&bed);
}

#[test]
fn no_credential_of_a_probe_is_shown_and_the_probe_gets_a_new_one() {
    let (bed, web) = talkative();
    let fleet = |password: &str| {
        let url = format!("http://me:{password}@{web}/health?key=hush-key");
        fleet_with("./a.qcow2", &format!("ready: {{ http: '{url}', timeout: 1s }}"))
    };
    let shown = format!("http://{web}/health answers 401");
    quiet_apply(&bed, &fleet("hush-1"), "").exits(1).says(&shown);
    look_everywhere(&bed, "f/web-1", &shown);

    quiet_apply(&bed, &fleet("hush-2"), "").ok();
    assert_eq!(bed.status()[0].phase, "Ready");
    quiet(&bed, "plan fleet.yaml --check").ok();

    // A VM at rest takes it up too, for the next time it starts.
    bed.write("fleet.yaml", fleet("hush-3"));
    quiet(&bed, "plan fleet.yaml").says("/health -> (other credentials or query)");
    quiet_apply(&bed, &fleet("hush-3"), "").ok();
    drover(&bed, "stop f --yes").ok();
    quiet(&bed, "start f --yes");
    assert_failed(&bed.status()[0], "GuestTimeout", &shown);
    assert_logs_quiet(&bed);
}

#[test]
fn no_credential_that_release_0_2_0_stored_is_shown() {
    let _addresses = crate::releases::ADDRESSES.lock();
    let bed = Bed::up(&["--nodes", "1"]);
    crate::releases::install(&bed, &repository().join("tests/e2e/releases/0.2.0"));
    bed.sandbox("up", &[]).ok();
    quiet(&bed, "watch roll").ok();
    look_everywhere(&bed, "deaf/mute-1", "http://127.0.20.20:8081/health");
    quiet(&bed, "plan roll.yaml --check").ok();

    let roll = fs::read_to_string(bed.path("roll.yaml")).unwrap();
    let unsigned = roll.lines().map(|line| match line.split_once(": ") {
        Some(("    image", _)) => "    image: ./disk.qcow2.xz",
        Some(("    ready", _)) => "    ready: started",
        _ => line,
    });
    bed.write("next.yaml", Vec::from_iter(unsigned).join("\n"));
    quiet(&bed, "plan next.yaml").says("http://127.0.20.1:8020/build-2.qcow2 -> ./disk.qcow2.xz");
    bed.write("next.yaml", roll.replace("hush-probe-password", "hush-2"));
    quiet(&bed, "plan next.yaml").says("(other credentials or query)");
}
