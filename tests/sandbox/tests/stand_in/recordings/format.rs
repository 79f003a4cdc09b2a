//! Reading recordings, and masking what differs from run to run.

use std::sync::LazyLock;

use regex::Regex;

/// One command and what followed it.
#[derive(Default)]
pub struct Block {
    pub command: String,
    pub node: String,
    pub exit: i32,
    /// Each `--- heading` and its text.
    pub sections: Vec<(String, String)>,
}

impl Block {
    pub fn section(&self, heading: &str) -> &str {
        self.sections.iter().find(|(name, _)| name == heading).map_or("", |(_, text)| text)
    }

    /// The command's words. Bash's `$'…'` is used for newlines only.
    pub fn words(&self) -> Vec<String> {
        let plain = match self.command.split_once(" $'") {
            Some((start, quoted)) => format!("{start} '{}", quoted.replace("\\n", "\n")),
            None => self.command.clone(),
        };
        shlex::split(&plain).unwrap()
    }
}

pub fn parse(text: &str) -> Vec<Block> {
    let lines: Vec<&str> = text.lines().collect();
    let (mut blocks, mut in_section) = (Vec::<Block>::new(), false);
    for (number, line) in lines.iter().enumerate() {
        let is_note = line.starts_with("# ")
            && lines.get(number + 1).is_some_and(|next| next.starts_with("$ "));
        if let Some(command) = line.strip_prefix("$ ") {
            let note = number.checked_sub(1).and_then(|above| lines[above].strip_prefix("# on "));
            let node = note.filter(|it| it.starts_with("pve")).map_or("pve1", |it| &it[..4]).into();
            blocks.push(Block { command: command.to_owned(), node, ..Block::default() });
            in_section = false;
        } else if let Some(block) =
            blocks.last_mut().filter(|_| !is_note && !line.starts_with("# took "))
        {
            if let Some(heading) = line.strip_prefix("--- ") {
                block.sections.push((heading.to_owned(), String::new()));
                in_section = true;
            } else if let Some(status) = line.strip_prefix("exit ") {
                (block.exit, in_section) = (status.parse().unwrap(), false);
            } else if let Some((_, text)) = block.sections.last_mut().filter(|_| in_section) {
                *text += &format!("{line}\n");
            }
        }
    }
    blocks
}

pub fn mask(text: &str) -> String {
    static MASKS: LazyLock<Vec<(Regex, &str)>> = LazyLock::new(|| {
        let masks = [
            (r"UPID:pve\d(:[0-9A-F]{8,9}){3}", "UPID"),
            (r"(root@pam:(?: 1)?) [0-9A-F]{8}", "$1 END"),
            (r"BC:24:11(:[0-9A-F]{2}){3}", "MAC"),
            (r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", "UUID"),
            (r"\b[0-9a-f]{40}\b", "DIGEST"),
            (r#"(ctime=|"version": |"starttime": |"vmlist": )\d+"#, "${1}N"),
            (r"\$5\$[./0-9A-Za-z]{8}\$[./0-9A-Za-z]{43}", "HASH"),
            (
                r"(?m)^(\\ \d+ (more transferred lines|progress lines? left out)|transferred .*\(([1-9]\d?\.\d\d)%\))\n",
                "",
            ),
            (r"(?m)^([\w-]+ +\w+ +active)[ \d.]+%$", "$1 SIZES"),
            (r"(?m)^\d{4}-\d\d-\d\d \d\d:\d\d:\d\d ", ""),
            (r"\(duration [\d:]+\)|\([\d.]{9,}\)|conf\.tmp\.\d+|creation-qemu=[\d.]+", "VARIES"),
            (r" at /usr/share/perl5/\S+ line \d+\.", ""),
            // What `dd` says on both ends of a migration, and the pipe between them.
            (
                r"(?m)^(\d+\+\d+ records (in|out)|\d+ bytes .*copied.*|using a bandwidth limit .*)\n",
                "",
            ),
            (r"(?m)^(command 'dd .* got signal 13|import: no size found .*)\n", ""),
            (r"(pvesm export [^ ']+).*' failed", "$1 PIPE failed"),
            (r"\Aabsent\n", ""),
            // The sandbox keeps a Btrfs disk as a plain file.
            (r"(?m)^(/mnt/btr/\S+?)(/disk)?\.raw (raw \d+) mode=\d+$", "$1 $3"),
            // Only root can set the flag.
            (r" immutable", ""),
        ];
        masks.map(|(pattern, replacement)| (Regex::new(pattern).unwrap(), replacement)).into()
    });
    let masked = MASKS
        .iter()
        .fold(text.to_owned(), |text, (pattern, by)| pattern.replace_all(&text, *by).into_owned());
    let mut lines: Vec<&str> = masked.trim_end_matches('\n').lines().collect();
    lines.dedup_by(|a, b| a == b && (a.starts_with("transferred ") || a.contains("acquire cfs")));
    // Proxmox goes through a VM's volumes in hash order.
    let is_unordered = |line: &&str| {
        ["found ", "  Renamed "].iter().any(|start| line.starts_with(start))
            || line.ends_with("successfully removed.")
            || (line.contains("/base-") && line.ends_with(" changed."))
    };
    lines.chunk_by_mut(|a, b| is_unordered(a) && is_unordered(b)).for_each(<[_]>::sort_unstable);
    if masked.contains("\"ids\": {") {
        // pmxcfs lists guests in hash order.
        lines = lines.iter().map(|line| line.trim_end_matches([',', '}'])).collect();
        lines.sort_unstable();
    }
    lines.join("\n")
}
