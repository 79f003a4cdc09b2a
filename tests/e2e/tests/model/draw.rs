//! Draws a sequence from a seed, as a run of episodes: a change and its apply, an interrupted command, a chore.

use clap::ValueEnum;

use crate::file::Desk;
use crate::menus::*;
use crate::step::{Allow, DataDisk, Edit, Loss, Source, Step, Storage, Switch, Verb, word};

/// SplitMix64.
struct Dice(u64);

impl Dice {
    fn below(&mut self, limit: usize) -> usize {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        usize::try_from((mixed ^ (mixed >> 31)) >> 33).unwrap() % limit
    }

    fn pick<T: Copy>(&mut self, menu: &[(usize, T)]) -> T {
        let tickets = menu.iter().flat_map(|(weight, item)| std::iter::repeat_n(*item, *weight));
        let tickets = Vec::from_iter(tickets);
        tickets[self.below(tickets.len())]
    }

    fn any<T: ValueEnum>(&mut self) -> String {
        word(&T::value_variants()[self.below(T::value_variants().len())])
    }
}

struct Author {
    dice: Dice,
    /// The file as it would be if every apply went through, so that edits are drawn that change it.
    desk: Desk,
    lines: Vec<String>,
    /// Each seed favours some entries of every menu, so that those meet each other often.
    taste: u64,
    /// Where the work of the next apply is likely to pass.
    points: Menu,
}

pub fn sequence(seed: u64) -> Vec<String> {
    let (dice, points) = (Dice(seed), POINTS_OF_A_REPLACE);
    let mut author = Author { dice, desk: Desk::new(), lines: Vec::new(), taste: !seed, points };
    let length = 10 + author.dice.below(22);
    author.offer(&[(1, ""), (7, "edit add-disk data {switch}")]);
    for _ in 0..author.dice.below(4) {
        let line = author.edit(OPENINGS);
        author.say(&line);
    }
    if author.dice.below(10) == 0 {
        author.command(Verb::Apply);
    } else {
        author.say("drover apply yes");
    }
    while author.lines.len() < length {
        author.episode();
    }
    author.lines.truncate(40);
    author.lines
}

impl Author {
    fn episode(&mut self) {
        match self.choose(EPISODES) {
            Episode::Change => self.change(),
            Episode::FailedCanary => {
                self.offer(&[(1, ""), (1, "{edit}")]);
                self.offer(DOOMED);
                self.say("drover apply {enough}");
                self.offer(&[
                    (4, ""),
                    (3, "admin {vm} {chore}"),
                    (1, "lose-journal {loss}; resume"),
                ]);
                self.sequels();
            }
            Episode::Command => {
                let verb = self.choose(VERBS);
                self.command(verb);
            }
            Episode::Chores => {
                self.offer(&[
                    (2, "admin {vm} {chore}"),
                    (1, "admin {vm} {chore}; admin {vm} {chore}"),
                ]);
                self.offer(STRAINS);
            }
            Episode::OldBackup => {
                if !self.lines.iter().any(|line| line == "backup") {
                    self.say("backup");
                }
                for _ in 0..1 + self.dice.below(2) {
                    self.change();
                }
                self.offer(&[(2, "restore"), (1, "restore; drover recover {allow}")]);
                let menu = self.dice.pick(&[(1, SEQUELS), (1, STRAINS)]);
                self.offer(menu);
            }
            Episode::Move => self.relocate(),
            Episode::Expiry => {
                self.offer(&[(1, ""), (2, "edit keep data off; edit protect off")]);
                self.say("edit expires on; drover apply {enough}");
                self.offer(MEANWHILE);
                self.offer(&[(1, "elapse"), (1, "elapse; drover apply {allow}; elapse")]);
                self.say("drover apply {enough}");
            }
            Episode::Scaling => {
                self.say("edit scaled on; drover apply {allow}");
                self.offer(SCALES);
                self.sequels();
            }
            Episode::LostNode => {
                // The templates are on the first node, and a rebuild needs them.
                self.offer(&[
                    (1, ""),
                    (2, "drover move yes"),
                    (2, "drover move yes --storage nfs"),
                ]);
                self.say("kill node; drover lost {enough}; resume");
                self.offer(&[(2, ""), (1, "drover doctor yes")]);
                self.say("drover return {enough}");
                self.offer(STRAINS);
            }
            Episode::LostJournal => {
                self.say("lose-journal {loss}; resume");
                self.offer(STRAINS);
            }
        }
    }

    fn change(&mut self) {
        self.offer(&[(2, "{edit}"), (1, "{edit}; {edit}")]);
        self.command(Verb::Apply);
    }

    /// A move, which may be interrupted or fail.
    fn relocate(&mut self) {
        let order = self.choose(MOVES);
        let point = self.dice.pick(if order.contains("--storage") {
            POINTS_OF_A_DISK_MOVE
        } else {
            POINTS_OF_A_MIGRATION
        });
        match self.dice.below(6) {
            0..2 => self.say(&format!("drover {order}")),
            2 => self.say(&format!("drover {order} --failing {point}")),
            _ => {
                self.say(&format!("drover {order} --until {point}"));
                self.offer(&[(2, "kill worker"), (1, "kill power"), (3, "")]);
                self.offer(INTERRUPTIONS);
                self.say("resume");
            }
        }
        self.say(if order.starts_with("drain") { "drover return {enough}" } else { "" });
        let menu = self.dice.pick(&[(1, SEQUELS), (1, STRAINS)]);
        self.offer(menu);
    }

    fn sequels(&mut self) {
        for _ in 0..1 + self.dice.below(2) {
            self.offer(SEQUELS);
        }
    }

    fn choose<T: Copy>(&mut self, menu: &[(usize, T)]) -> T {
        let mut taste = Dice(self.taste.rotate_left(u32::try_from(menu.len()).unwrap()));
        let weighted =
            menu.iter().map(|(weight, item)| (weight * taste.pick(&[(2, 1), (1, 5)]), *item));
        self.dice.pick(&Vec::from_iter(weighted))
    }

    /// One that changes the file, if a few tries find one.
    fn edit(&mut self, menu: Menu) -> String {
        for _ in 0..50 {
            let pattern = self.choose(menu);
            let line = format!("edit {}", self.fill(pattern));
            if matches!(Step::read(&line), Step::Edit(edit) if self.desk.clone().edit(&edit)) {
                return line;
            }
        }
        String::new()
    }

    /// A command, which may be interrupted, fail, or meet a held lock.
    fn command(&mut self, verb: Verb) {
        let points = match verb {
            Verb::Apply => self.points,
            Verb::Destroy => POINTS_OF_A_DESTROY,
            Verb::Replace | Verb::Roll | Verb::Retry => POINTS_OF_A_REPLACE,
            Verb::Restart => POINTS_OF_A_RESTART,
            _ => return self.say(&format!("drover {} {{allow}} {{target}}", word(&verb))),
        };
        let target = if verb == Verb::Apply { "" } else { "{target}" };
        let order = format!("drover {} {{enough}} {target}", word(&verb));
        match self.dice.below(10) {
            0..3 => {
                self.say(&order.replace("{enough}", "{allow}"));
                return self.say(if verb == Verb::Destroy { "drover apply {allow}" } else { "" });
            }
            3..8 => {
                let point = self.dice.pick(points);
                self.say(&format!("{order} --until {point}"));
                for _ in 0..1 + self.dice.below(2) {
                    self.offer(INTERRUPTIONS);
                }
                self.say("resume");
            }
            8 => {
                self.say(&format!("hold {{vm}}; {order}"));
                self.offer(&[(4, "drover cancel yes"), (2, "wait"), (1, "backup"), (1, "restore")]);
                self.say("resume");
            }
            _ => {
                let point = self.dice.pick(FAILURES);
                self.say(&format!("{order} --failing {point}"));
            }
        }
        self.sequels();
    }

    fn offer(&mut self, menu: Menu) {
        let pattern = self.choose(menu);
        self.say(pattern);
    }

    fn say(&mut self, pattern: &str) {
        for line in pattern.split(';') {
            let line = self.fill(line);
            if line.trim().is_empty() {
                continue;
            }
            match Step::read(&line) {
                Step::Edit(edit) => {
                    self.desk.edit(&edit);
                    match edit {
                        Edit::Source { .. } | Edit::Storage { .. } | Edit::Linked { .. } => {
                            self.points = POINTS_OF_A_REPLACE;
                        }
                        Edit::Count { count: 1 } => self.points = POINTS_OF_A_DESTROY,
                        _ => {}
                    }
                }
                Step::Drover(order) if order.verb == Verb::Apply => {
                    self.desk.note_applied();
                    self.points = POINTS_OF_A_CHANGE;
                }
                _ => {}
            }
            self.lines.push(Vec::from_iter(line.split_whitespace()).join(" "));
        }
    }

    fn fill(&mut self, pattern: &str) -> String {
        let Some((before, rest)) = pattern.split_once('{') else { return pattern.to_owned() };
        let (blank, after) = rest.split_once('}').unwrap();
        let dice = &mut self.dice;
        let drawn = match blank {
            "name" => dice.any::<DataDisk>(),
            "switch" => dice.any::<Switch>(),
            "held" => {
                let held = Vec::from_iter(self.desk.file.disks.keys().map(|disk| (1, *disk)));
                word(&if held.is_empty() { DataDisk::Data } else { dice.pick(&held) })
            }
            "edit" => self.edit(EDITS),
            "enough" => word(&dice.pick(&[(1, Allow::Delete), (3, Allow::All)])),
            "storage" => dice.any::<Storage>(),
            "loss" => dice.any::<Loss>(),
            "bootable" => word(&dice.pick(&[
                (2, Source::Plain),
                (2, Source::Twin),
                (3, Source::TwoDisks),
                (2, Source::Uefi),
                (1, Source::Virtio),
                (2, Source::Image),
            ])),
            "allow" => word(&dice.pick(&[
                (1, Allow::Nothing),
                (6, Allow::Yes),
                (3, Allow::Restart),
                (2, Allow::Replace),
                (5, Allow::Delete),
                (6, Allow::All),
            ])),
            "number" => dice.pick(&[(3, 1), (3, 2), (1, 3)]).to_string(),
            "later" => (2 + dice.below(3)).to_string(),
            "vm" => (1 + dice.below(usize::from(self.desk.file.count))).to_string(),
            "target" => dice.pick(&[(1, ""), (1, "--vm {vm}")]).to_owned(),
            "edge" => dice.pick(&[(1, "begin"), (1, "end")]).to_owned(),
            "disk" => dice.pick(DISKS).to_owned(),
            "slot" => dice.pick(SLOTS).to_owned(),
            "chore" => self.choose(CHORES).to_owned(),
            _ => panic!("nothing fills {{{blank}}}"),
        };
        before.to_owned() + &self.fill(&(drawn + after))
    }
}

#[test]
fn a_seed_fixes_its_10_to_40_steps() {
    let sequences = Vec::from_iter((1..=20).map(sequence));
    assert!(sequences.iter().all(|lines| (10..=40).contains(&lines.len())));
    assert_eq!(sequences[6], sequence(7));
    assert_ne!(sequences[6], sequence(8));
}
