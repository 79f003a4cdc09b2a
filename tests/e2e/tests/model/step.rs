//! The steps of a sequence. Each is a line of words, so that a failure can be read and replayed.

use clap::{Parser, Subcommand, ValueEnum};

#[derive(Clone, Debug, Parser)]
#[command(no_binary_name = true)]
pub enum Step {
    /// Changes the fleet file, and runs nothing.
    #[command(subcommand)]
    Edit(Edit),
    /// Runs a `drover` command.
    Drover(Order),
    /// Does what an administrator would, with `qm`, to VM 1, 2 or 3 of the fleet.
    Admin {
        vm: u8,
        #[command(subcommand)]
        chore: Chore,
    },
    /// Holds a VM's lock until `resume`.
    Hold {
        vm: u8,
    },
    /// What is killed stays down until `resume`.
    Kill {
        victim: Victim,
    },
    /// Kills the agent too.
    LoseJournal {
        loss: Loss,
    },
    Backup,
    Restore,
    /// Lets a day and a half pass for expiry, once all is at rest.
    Elapse,
    /// Lets work run into a held lock.
    Wait,
    /// Ends every pause and hold, starts what is down, and waits for the work to end.
    Resume,
}

impl Step {
    pub fn read(line: &str) -> Self {
        Self::try_parse_from(line.split_whitespace())
            .unwrap_or_else(|error| panic!("`{line}` is no step: {error}"))
    }
}

/// What a line is counted as: `admin lend`, `drover apply`, `backup`.
pub fn kind_of(line: &str) -> String {
    let words = line.split_whitespace().filter(|word| word.parse::<u8>().is_err());
    Vec::from_iter(words.take(2)).join(" ")
}

/// A value as a step spells it.
pub fn word(value: &impl ValueEnum) -> String {
    value.to_possible_value().unwrap().get_name().to_owned()
}

#[derive(Clone, Debug, Subcommand)]
pub enum Edit {
    AddDisk {
        disk: DataDisk,
        keep: Switch,
    },
    DropDisk {
        disk: DataDisk,
    },
    GrowDisk {
        disk: DataDisk,
    },
    Keep {
        disk: DataDisk,
        keep: Switch,
    },
    GrowSystem,
    Protect {
        protect: Switch,
    },
    Source {
        source: Source,
    },
    Storage {
        storage: Storage,
    },
    Linked {
        linked: Switch,
    },
    Cores {
        cores: u8,
    },
    Start {
        start: Switch,
    },
    Count {
        count: u8,
    },
    Tag {
        tag: u8,
    },
    Hotplug {
        disks: Switch,
    },
    /// Whether `ready` asks for a port that the guest does not answer on.
    BadProbe {
        bad: Switch,
    },
    /// Whether VMs are spread over both nodes.
    Spread {
        spread: Switch,
    },
    /// Whether `scale` sets the count, from 1 to 3.
    Scaled {
        scaled: Switch,
    },
    /// Whether VMs expire after a day.
    Expires {
        expires: Switch,
    },
    /// Whether every event has a hook, which passes.
    Hooks {
        hooks: Switch,
    },
    /// Goes back to the file that was applied before this one.
    Undo,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Switch {
    On,
    Off,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
pub enum DataDisk {
    Data,
    Logs,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Source {
    Plain,
    Twin,
    TwoDisks,
    Uefi,
    Virtio,
    Broken,
    Image,
    BrokenImage,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Storage {
    LocalLvm,
    Nfs,
}

#[derive(Clone, Debug, clap::Args)]
pub struct Order {
    pub verb: Verb,
    pub allow: Allow,
    /// Only this VM, where the verb takes a target. For `scale`, the one to remove.
    #[arg(long)]
    pub vm: Option<u8>,
    /// Pauses the work at `VERB:POINT`, if it gets there, until `resume`.
    #[arg(long)]
    pub until: Option<String>,
    /// Which arrival at that point is paused.
    #[arg(long, default_value_t = 1)]
    pub nth: u8,
    /// Makes the first command to reach `VERB:POINT` fail.
    #[arg(long)]
    pub failing: Option<String>,
    #[arg(long)]
    pub storage: Option<Storage>,
    /// For `scale`.
    #[arg(long, default_value_t = 1)]
    pub size: u8,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Verb {
    Apply,
    Destroy,
    Replace,
    Retry,
    Cancel,
    Start,
    Stop,
    Release,
    Recover,
    Prune,
    Doctor,
    /// To the other node, or with `--storage` to that.
    Move,
    /// The node of the first VM.
    Drain,
    /// To the node that was last drained or killed.
    Return,
    /// That same node.
    Lost,
    Rebalance,
    Restart,
    /// `replace --rolling`.
    Roll,
    Scale,
    /// By two days.
    Extend,
}

/// How far the operator consents. Each includes those before it.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd, ValueEnum)]
pub enum Allow {
    /// Not even `--yes`.
    Nothing,
    Yes,
    Restart,
    Replace,
    Delete,
    /// `delete-data` and `delete-snapshots` too.
    All,
}

#[derive(Clone, Debug, Subcommand)]
pub enum Chore {
    /// A new disk, with a data disk's serial if one is given.
    Add {
        slot: Slot,
        serial: Option<DataDisk>,
    },
    Detach {
        disk: Disk,
    },
    /// Attaches the first unused disk.
    Attach {
        slot: Slot,
    },
    Reslot {
        disk: Disk,
        slot: Slot,
    },
    Erase {
        disk: Disk,
    },
    /// Erases a disk, and puts a new one of the same name, size and options in its place.
    Remake {
        disk: Disk,
    },
    /// Moves a disk to the other storage, and drops the original or leaves it unused.
    Restorage {
        disk: Disk,
        drop: Switch,
    },
    /// Reassigns a disk to another VM of the fleet, or with 0 to the neighbour.
    Give {
        disk: Disk,
        to: u8,
    },
    /// Attaches a disk to the neighbour as well.
    Lend {
        disk: Disk,
    },
    /// Takes every lent disk from the neighbour.
    Reclaim,
    /// Attaches a disk of the neighbour's.
    Borrow {
        slot: Slot,
        from: Storage,
    },
    /// Detaches a disk, and attaches the neighbour's with its slot and options.
    Substitute {
        disk: Disk,
        from: Storage,
    },
    Migrate,
    Snapshot,
    Rollback,
    Unsnapshot,
    Stop,
    Start,
    Destroy,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Slot {
    Scsi0,
    Scsi1,
    Scsi2,
    Scsi3,
    Virtio0,
    Efidisk0,
    Tpmstate0,
}

/// One of a VM's disks, by its part.
#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Disk {
    Boot,
    Data,
    Logs,
    /// The first that is none of the others.
    Other,
    Efi,
    Tpm,
    Unused,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Victim {
    Agent,
    /// The paused command, without its worker.
    Qm,
    Worker,
    Power,
    /// The node drops out of its cluster too, and boots at `resume`.
    Node,
    Coordinator,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Loss {
    /// Each guest's file is empty.
    Emptied,
    /// Each guest's file is gone.
    Removed,
    /// The assignment is gone too.
    Everything,
}
