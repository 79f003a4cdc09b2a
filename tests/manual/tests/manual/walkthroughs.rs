//! The task pages, followed from top to bottom in the sandbox.
//!
//! | Block | The reader |
//! |---|---|
//! | `yaml` | Saves it under the name in its first line, `# NAME` |
//! | `diff` | Makes that edit to the file saved last |
//! | `sh` | Runs it, and says yes to each prompt |
//! | `text` | Finds each of its lines in the output of the `sh` block before it |

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use drover_e2e::{Bed, Ran, binary};
use regex::Regex;

use crate::add_public_key;
use crate::page::{Page, Snippet};

/// Without a terminal, a command that would ask exits 5. Repeating it with `--yes` is the answer,
/// and still fails if the page has left out an `--allow`.
const ANSWER_PROMPTS: &str = r#"
drover() { command drover "$@" || { [ $? = 5 ] && command drover "$@" --yes; }; }
"#;

struct Reader {
    bed: Bed,
    /// The name of the file saved last.
    file: String,
    /// What the latest `sh` block printed.
    output: String,
}

impl Reader {
    fn new() -> Result<Self> {
        let bed = Bed::up(&["--nodes", "3"]);
        add_public_key(&bed.path(""))?;
        fs::create_dir(bed.path("bin"))?;
        symlink(binary("drover"), bed.path("bin/drover"))?;
        // The pages' addresses are not this machine's, so nothing may dial them.
        let ssh = bed.write("bin/ssh", "#!/bin/sh\necho \"$@\" >>~/logins\n");
        fs::set_permissions(ssh, fs::Permissions::from_mode(0o755))?;
        Ok(Self { bed, file: String::new(), output: String::new() })
    }

    fn follow(&mut self, page: &str) -> Result<()> {
        for block in Page::read(page)?.blocks {
            self.act_on(&block).with_context(|| format!("at {}", block.place))?;
        }
        Ok(())
    }

    fn act_on(&mut self, block: &Snippet) -> Result<()> {
        let text = self.with_local_images(&block.text)?;
        match block.language.as_str() {
            "yaml" => self.save(&text),
            "diff" => self.edit(&text),
            "sh" => self.run(&text),
            "text" => self.compare(&text),
            other => bail!("a task page cannot have a `{other}` block"),
        }
    }

    /// Puts a small local file of the same name in the place of each image's URL.
    fn with_local_images(&self, text: &str) -> Result<String> {
        let url = Regex::new(r"https://\S+/(\S+\.qcow2)")?;
        for (_, [name]) in url.captures_iter(text).map(|found| found.extract()) {
            if !self.bed.path(name).exists() {
                self.bed.image(name, 4);
            }
        }
        let local = url.replace_all(text, "./$1").into_owned();
        ensure!(!local.contains("://"), "the test must download nothing");
        Ok(local)
    }

    fn save(&mut self, text: &str) -> Result<()> {
        let name = text.lines().next().and_then(|line| line.strip_prefix("# "));
        self.file = name.context("the first line must be `# NAME`")?.into();
        self.bed.write(&self.file, text);
        Ok(())
    }

    fn edit(&self, diff: &str) -> Result<()> {
        let without = |sign: char| -> String {
            let lines = diff.split_inclusive('\n').filter(|line| !line.starts_with(sign));
            lines.filter_map(|line| line.get(1..)).collect()
        };
        let (old, new) = (without('+'), without('-'));
        let file = fs::read_to_string(self.bed.path(&self.file))?;
        ensure!(file.matches(&old).count() == 1, "{} must hold this once:\n{old}", self.file);
        self.bed.write(&self.file, file.replace(&old, &new));
        Ok(())
    }

    fn run(&mut self, script: &str) -> Result<()> {
        let path = format!("{}:{}", self.bed.path("bin").display(), std::env::var("PATH")?);
        let ran = Ran::of(
            Command::new("bash")
                .args(["-euo", "pipefail", "-c", &format!("{ANSWER_PROMPTS}{script}")])
                .current_dir(self.bed.path(""))
                .env("HOME", self.bed.path(""))
                .env("PATH", path)
                .env("DROVER_CONFIG", self.bed.dir().join("drover.toml")),
        );
        self.output = ran.stdout + &ran.stderr;
        ensure!(ran.code == Some(0), "exit code {:?}:\n{}", ran.code, self.output);
        Ok(())
    }

    /// Ignores the width of columns, which depends on the rows that a page leaves out.
    fn compare(&self, shown: &str) -> Result<()> {
        for line in shown.lines().filter(|line| !line.is_empty()) {
            let is_same = |printed: &str| printed.split_whitespace().eq(line.split_whitespace());
            ensure!(self.output.lines().any(is_same), "no `{line}` in:\n{}", self.output);
        }
        Ok(())
    }

    /// Each VM as `NAME PHASE`.
    fn vms(&self) -> Vec<String> {
        self.bed.status().iter().map(|vm| format!("{} {}", vm.name, vm.phase)).collect()
    }
}

const SHOP: [&str; 5] = ["db-1 Ready", "db-2 Ready", "web-1 Ready", "web-2 Ready", "web-3 Ready"];

#[test]
fn a_first_vm_and_fleet_leave_nothing_behind() -> Result<()> {
    let mut reader = Reader::new()?;
    reader.follow("docs/first-vm.md")?;
    let logins = fs::read_to_string(reader.bed.path("logins"))?;
    assert!(logins.contains("192.0.2.50"), "{logins}");
    assert_eq!((reader.bed.guests().len(), reader.bed.volumes().len()), (0, 0));
    Ok(())
}

/// One test, because the later pages work on the fleet that the first has made.
#[test]
fn a_production_fleet_is_made_changed_and_repaired() -> Result<()> {
    let mut reader = Reader::new()?;
    reader.follow("docs/production.md")?;
    assert_eq!(reader.vms(), SHOP);

    reader.follow("docs/everyday.md")?;
    assert_eq!(reader.vms(), SHOP);
    reader.run("drover plan shop.yaml --check")?;

    reader.bed.fault(&["fail", "start", "start failed: QEMU exited with code 1"]);
    reader.run("! drover apply shop.yaml --count web=4")?;
    reader.follow("docs/troubleshooting.md")?;
    assert_eq!(reader.vms(), [&SHOP[..], &["web-4 Ready"]].concat());
    Ok(())
}
