//! Completes the commands in a hint, so that they run as pasted.
//!
//! Whoever writes a hint may not know whom it is for: a base's failure is that of every VM that waits
//! for it. Hints also come from older agents and stores. So they are completed when they are shown.

use drover_proto::pb::Failure;

/// The commands that need a VM as their target.
const VM_COMMANDS: [&str; 9] =
    ["cancel", "destroy", "explain", "logs", "replace", "restart", "retry", "start", "stop"];

/// Commands whose argument the coordinator cannot know, and words to use instead.
const IN_WORDS: [(&str, &str); 3] = [
    ("run `drover apply`", "apply the file"),
    ("`drover apply`", "applying the file"),
    ("`drover release` it there", "release it there"),
];

/// For a failure that is about no one VM.
pub fn for_fleet(failure: &Failure) -> Failure {
    let reword = |hint: String, (command, words): &(&str, &str)| hint.replace(command, words);
    Failure { hint: IN_WORDS.iter().fold(failure.hint.clone(), reword), ..failure.clone() }
}

/// `target` is `FLEET/VM`.
pub fn for_vm(failure: &Failure, target: &str) -> Failure {
    let mut failure = for_fleet(failure);
    for command in VM_COMMANDS {
        let (bare, whole) = (format!("`drover {command}"), format!("`drover {command} {target}"));
        for (before, after) in [("` it", "`"), ("`", "`"), (" --", " --")] {
            failure.hint = failure.hint.replace(&(bare.clone() + before), &(whole.clone() + after));
        }
    }
    failure
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use clap::Parser;
    use drover_proto::pb::Reason;

    use super::*;
    use crate::cli::Cli;

    fn completed(hint: &str) -> String {
        for_vm(&Failure::new(Reason::TaskFailed, "", hint), "f/web-1").hint
    }

    #[test]
    fn a_command_gets_its_target_once_and_before_its_flags() {
        for (hint, wanted) in [
            (
                "`drover logs` shows it; run `drover retry --allow replace`",
                "`drover logs f/web-1` shows it; run `drover retry f/web-1 --allow replace`",
            ),
            ("or `drover replace` it", "or `drover replace f/web-1`"),
            (
                "run `drover retry f`; see `drover doctor`",
                "run `drover retry f`; see `drover doctor`",
            ),
            ("run `drover apply` again", "apply the file again"),
        ] {
            assert_eq!(completed(hint), wanted);
        }
    }

    /// The code of a file or folder, without tests and comments.
    fn code_in(path: &Path) -> String {
        if path.file_stem().is_some_and(|stem| stem == "tests") {
            return String::new();
        }
        if path.is_dir() {
            return path.read_dir().unwrap().map(|it| code_in(&it.unwrap().path())).collect();
        }
        let text = std::fs::read_to_string(path).unwrap();
        let code = text.lines().take_while(|line| *line != "mod tests {");
        Vec::from_iter(code.filter(|line| !line.trim().starts_with("//"))).join("\n")
    }

    #[test]
    fn every_command_in_the_failure_of_a_vm_parses_once_it_is_completed() {
        let sources = [
            "../agent/src/driver",
            "../agent/src/images",
            "../agent/src/pve",
            "../agent/src/supervisor",
            "src/images",
            "src/server/hooks",
            "src/server/images",
            "src/server/reconcile/give_up.rs",
            "src/server/reconcile/rollout",
            "src/cli/ui/pages",
        ];
        let code = sources.map(|path| code_in(&Path::new(env!("CARGO_MANIFEST_DIR")).join(path)));
        let code = completed(&code.concat().replace("retry{target}", "retry"));
        let commands = code.split("`drover ").skip(1).filter_map(|rest| rest.split('`').next());
        let commands = Vec::from_iter(commands);
        assert!(commands.len() > 50, "{commands:?}");
        for command in commands {
            let parsed = Cli::try_parse_from(["drover"].into_iter().chain(command.split(' ')));
            assert!(parsed.is_ok(), "drover {command}");
        }
    }
}
