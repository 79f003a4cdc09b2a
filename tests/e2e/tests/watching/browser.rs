//! Headless Chromium, spoken to over its DevTools pipe, so that it opens no port.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, ChildStdout, Command, Stdio};

use drover_e2e::eventually;
use nix::sys::signal::{Signal, killpg};
use nix::unistd::{Pid, geteuid};
use serde_json::{Value, json};

const FLAGS: [&str; 8] = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--remote-debugging-pipe",
];

pub struct Browser {
    child: Child,
    answers: BufReader<ChildStdout>,
    calls: u64,
    session: Option<Value>,
    /// Every address the page has asked for.
    pub requests: Vec<String>,
    /// Uncaught exceptions, and what the page's policy has refused.
    pub errors: Vec<Value>,
    /// What the page last showed.
    seen: String,
}

impl Browser {
    pub fn start(profile: &Path) -> Self {
        let mut child = Command::new("sh")
            .args(["-c", r#"exec chromium "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1"#, "sh"])
            .args(FLAGS)
            // Chromium refuses to run as root with its sandbox on.
            .args(geteuid().is_root().then_some("--no-sandbox"))
            .arg(format!("--user-data-dir={}", profile.display()))
            .arg("about:blank")
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let answers = BufReader::new(child.stdout.take().unwrap());
        let (calls, session, requests, errors, seen) = Default::default();
        let mut browser = Self { child, answers, calls, session, requests, errors, seen };
        let tab = browser.call("Target.createTarget", json!({"url": "about:blank"}));
        let attach = json!({"targetId": tab["targetId"], "flatten": true});
        browser.session = Some(browser.call("Target.attachToTarget", attach)["sessionId"].take());
        for domain in ["Network", "Runtime", "Log"] {
            browser.call(&format!("{domain}.enable"), json!({}));
        }
        browser
    }

    fn call(&mut self, method: &str, params: Value) -> Value {
        self.calls += 1;
        let mut call = json!({"id": self.calls, "method": method, "params": params});
        if let Some(session) = &self.session {
            call["sessionId"] = session.clone();
        }
        _ = self.child.stdin.as_mut().unwrap().write_all(format!("{call}\0").as_bytes());
        loop {
            let mut bytes = Vec::new();
            self.answers.read_until(0, &mut bytes).unwrap();
            assert!(bytes.pop().is_some(), "`chromium` has ended or is not on PATH");
            let mut message: Value = serde_json::from_slice(&bytes).unwrap();
            let params = message["params"].take();
            match message["method"].as_str() {
                None if message["id"] == self.calls => return message["result"].take(),
                Some("Network.requestWillBeSent") => {
                    self.requests.push(params["request"]["url"].as_str().unwrap().to_owned());
                }
                Some("Runtime.exceptionThrown") => self.errors.push(params),
                Some("Log.entryAdded") if params["entry"]["source"] == "security" => {
                    self.errors.push(params);
                }
                _ => {}
            }
        }
    }

    pub fn open(&mut self, url: &str) {
        self.call("Page.navigate", json!({"url": url}));
    }

    pub fn eval(&mut self, expression: &str) -> Value {
        let call = json!({"expression": expression, "returnByValue": true});
        self.call("Runtime.evaluate", call)["result"]["value"].take()
    }

    /// Waits until the first element that `selector` picks shows every one of `texts`.
    #[track_caller]
    pub fn sees(&mut self, selector: &str, texts: &[&str]) -> String {
        let visible = "it => document.readyState == 'complete' && it?.checkVisibility()";
        let read = format!("[document.querySelector({selector:?})].find({visible})?.innerText");
        eventually(&format!("{texts:?} in {selector}"), || {
            self.seen = self.eval(&read).as_str()?.to_owned();
            texts.iter().all(|text| self.seen.contains(text)).then(|| self.seen.clone())
        })
    }

    /// Opens a page, and waits until it has taken the place of the last.
    #[track_caller]
    pub fn visit(&mut self, url: &str) {
        self.eval("window.isLeft = true");
        self.open(url);
        self.awaits("!window.isLeft && document.readyState == 'complete' && !!document.querySelector('main')");
    }

    #[track_caller]
    pub fn awaits(&mut self, condition: &str) {
        eventually(condition, || (self.eval(condition) == true).then_some(()));
    }

    /// The text of every element that `selector` picks.
    pub fn texts(&mut self, selector: &str) -> Vec<String> {
        let read = format!("[...document.querySelectorAll({selector:?})].map(it => it.innerText)");
        serde_json::from_value(self.eval(&read)).unwrap()
    }

    pub fn resize(&mut self, width: u32) {
        let screen =
            json!({"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": false});
        self.call("Emulation.setDeviceMetricsOverride", screen);
    }

    /// Follows the link with this text, by keyboard.
    #[track_caller]
    pub fn follow(&mut self, text: &str) {
        let focus = format!(
            "[...document.links].find(it => it.innerText == {text:?})?.focus(); \
             document.activeElement.innerText"
        );
        eventually(&format!("the link {text}"), || (self.eval(&focus) == text).then_some(()));
        self.press("Enter");
    }

    pub fn press(&mut self, key: &str) {
        let (text, code) = if key == "Enter" { ("\r", 13) } else { (key, 0) };
        let down =
            json!({"type": "keyDown", "key": key, "text": text, "windowsVirtualKeyCode": code});
        self.call("Input.dispatchKeyEvent", down);
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("--- last seen\n{}\n--- errors\n{:?}", self.seen, self.errors);
        }
        _ = killpg(Pid::from_raw(self.child.id().cast_signed()), Signal::SIGKILL);
        _ = self.child.wait();
    }
}
