//! Man pages and shell completions, made from a program's own definition of its commands.

use std::fs;
use std::io;
use std::path::Path;
use std::process::ExitCode;

use clap::{Command, CommandFactory};
use clap_complete::Shell;
use clap_mangen::Man;

/// Answers `PROGRAM --write-manual DIR`, which fills `DIR` as `/usr/share` is laid out.
/// It is for installers, and so stays out of the help and the completions.
pub fn write_if_asked<Cli: CommandFactory>() -> Option<ExitCode> {
    let words = Vec::from_iter(std::env::args_os().skip(1));
    let [flag, dir] = &words[..] else { return None };
    (flag == "--write-manual").then(|| match write(Cli::command(), Path::new(dir)) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: cannot write in {}: {error}", dir.display());
            ExitCode::FAILURE
        }
    })
}

fn write(command: Command, share: &Path) -> io::Result<()> {
    let name = command.get_name().to_owned();
    for (shell, path) in [
        (Shell::Bash, format!("bash-completion/completions/{name}")),
        (Shell::Zsh, format!("zsh/vendor-completions/_{name}")),
        (Shell::Fish, format!("fish/vendor_completions.d/{name}.fish")),
    ] {
        let mut script = Vec::new();
        clap_complete::generate(shell, &mut command.clone(), &name, &mut script);
        let path = share.join(path);
        fs::create_dir_all(path.parent().unwrap_or(share))?;
        fs::write(path, script)?;
    }
    let pages = share.join("man/man1");
    fs::create_dir_all(&pages)?;
    let mut command = command.disable_help_subcommand(true);
    command.build();
    write_pages(&command, &pages)
}

fn write_pages(command: &Command, dir: &Path) -> io::Result<()> {
    let source = concat!("drover ", env!("CARGO_PKG_VERSION"));
    // An empty date would be left out of the title line, and shift the fields after it.
    Man::new(command.clone()).date(" ").source(source).manual("drover manual").generate_to(dir)?;
    let mut shown = command.get_subcommands().filter(|command| !command.is_hide_set());
    shown.try_for_each(|command| write_pages(command, dir))
}
