//! The files of Proxmox's firewall, and drover's part of a VM's.
//!
//! A rule is drover's if its comment says so, and an IP set if its name does. Every other line stays.

use std::collections::BTreeMap;

use drover_proto::firewall::{MARK, set_name};
use drover_proto::pb;

use super::Config;

const OPTIONS: &str = "options";
const RULES: &str = "rules";

/// An empty IP set, which says that the VM's switch was off until drover turned it on. Proxmox keeps
/// no comment of its own line when it writes the file anew.
const SWITCHED_ON: &str = "ipset drover_switched_on";

/// Addresses by the name of their group.
pub type Peers = BTreeMap<String, std::sync::Arc<[String]>>;

#[derive(Clone, Debug, Default, PartialEq)]
struct Section {
    /// Empty for the lines before the first section.
    header: String,
    lines: Vec<String>,
}

impl Section {
    /// What is between the brackets, in lower case, as Proxmox reads it.
    fn title(&self) -> String {
        let inside =
            self.header.trim().trim_start_matches('[').split(']').next().unwrap_or_default();
        Vec::from_iter(inside.split_whitespace()).join(" ").to_lowercase()
    }

    fn own_set(&self) -> Option<String> {
        let name = self.title().strip_prefix("ipset ")?.to_owned();
        name.starts_with(&format!("{MARK}-")).then_some(name)
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct FirewallFile(Vec<Section>);

fn is_active(line: &str) -> bool {
    !line.trim_start().starts_with('#')
}

fn is_own_rule(line: &str) -> bool {
    let comment = line.split_once('#').map(|(_, comment)| comment.trim());
    is_active(line) && comment.is_some_and(|it| it.split(':').next() == Some(MARK))
}

fn option_in(line: &str) -> Option<(String, &str)> {
    line.split_once(':').map(|(key, value)| (key.trim().to_lowercase(), value.trim()))
}

impl FirewallFile {
    pub fn parse(text: &str) -> Self {
        let mut sections = vec![Section::default()];
        for line in text.lines().filter(|line| !line.trim().is_empty()) {
            if line.trim_start().starts_with('[') {
                sections.push(Section { header: line.to_owned(), lines: Vec::new() });
            } else if let Some(section) = sections.last_mut() {
                section.lines.push(line.to_owned());
            }
        }
        Self(sections)
    }

    pub fn text(&self) -> String {
        let parts = self.0.iter().flat_map(|it| [it.header.clone(), it.lines.join("\n")]);
        parts.filter(|part| !part.is_empty()).map(|part| part + "\n\n").collect()
    }

    fn lines(&self, title: &str) -> impl Iterator<Item = &str> {
        let sections = self.0.iter().filter(move |it| it.title() == title);
        sections.flat_map(|it| &it.lines).map(|it| it.trim()).filter(|it| is_active(it))
    }

    /// The last line of a key counts.
    fn option(&self, key: &str) -> Option<&str> {
        self.lines(OPTIONS).filter_map(option_in).filter(|(it, _)| it == key).last().map(|it| it.1)
    }

    fn sections_mut(&mut self, title: &str) -> impl Iterator<Item = &mut Section> {
        self.0.iter_mut().filter(move |it| it.title() == title)
    }

    fn append(&mut self, title: &str, lines: Vec<String>) {
        match self.0.iter().rposition(|it| it.title() == title) {
            Some(last) => self.0[last].lines.extend(lines),
            None if lines.is_empty() => {}
            None => self.0.push(Section { header: format!("[{}]", title.to_uppercase()), lines }),
        }
    }

    pub fn unset_option(&mut self, key: &str) {
        for section in self.sections_mut(OPTIONS) {
            section.lines.retain(|line| option_in(line).is_none_or(|(it, _)| it != key));
        }
    }

    fn set_option(&mut self, key: &str, value: &str) {
        if self.option(key) != Some(value) {
            self.unset_option(key);
            self.append(OPTIONS, vec![format!("{key}: {value}")]);
        }
    }

    fn own_rules(&self) -> Vec<&str> {
        self.lines(RULES).filter(|line| is_own_rule(line)).collect()
    }

    /// They take the place of the first that was there. New ones come last, so that others' rules win.
    fn set_rules(&mut self, rules: Vec<String>) {
        if self.own_rules() == rules {
            return;
        }
        let mut rules = Some(rules);
        for section in self.sections_mut(RULES) {
            let first = section.lines.iter().position(|line| is_own_rule(line));
            section.lines.retain(|line| !is_own_rule(line));
            if let Some(first) = first {
                section.lines.splice(first..first, rules.take().unwrap_or_default());
            }
        }
        self.append(RULES, rules.unwrap_or_default());
    }

    /// Gives each of drover's sets that is there the addresses that its group has now.
    pub fn follow(&mut self, peers: &Peers) {
        for (group, addresses) in peers {
            let title = format!("ipset {}", set_name(group));
            self.sections_mut(&title).for_each(|set| set.lines = addresses.to_vec());
        }
    }

    fn set_peers(&mut self, peers: &Peers) {
        let wanted = Vec::from_iter(peers.keys().map(|group| set_name(group)));
        // Someone's own rule may name a set of drover's, and would be skipped without it.
        let rules = Vec::from_iter(self.lines(RULES).map(str::to_lowercase));
        let is_named = |set: &str| {
            rules.iter().flat_map(|rule| rule.split([' ', '/', '+'])).any(|word| word == set)
        };
        self.0.retain(|it| it.own_set().is_none_or(|set| wanted.contains(&set) || is_named(&set)));
        for name in wanted {
            if !self.0.iter().any(|it| it.own_set().as_ref() == Some(&name)) {
                // Proxmox drops a rule whose set it has not read yet.
                let before =
                    self.0.iter().position(|it| it.title() == RULES).unwrap_or(self.0.len());
                self.0.insert(
                    before,
                    Section { header: format!("[IPSET {name}]"), lines: Vec::new() },
                );
            }
        }
        self.follow(peers);
    }

    pub fn apply(&mut self, firewall: &pb::Firewall, config: &Config, peers: &Peers) {
        let was_off = self.option("enable") != Some("1");
        wanted_options(firewall).for_each(|(key, value)| self.set_option(key, value));
        if was_off && self.sections_mut(SWITCHED_ON).next().is_none() {
            self.0.push(Section { header: "[IPSET drover_switched_on]".into(), lines: Vec::new() });
        }
        self.set_rules(wanted_rules(firewall, config));
        self.set_peers(peers);
    }

    /// The switch goes back to what it was. Left on, its policy alone would cut the VM off.
    pub fn withdraw(&mut self) {
        self.set_rules(Vec::new());
        self.set_peers(&Peers::new());
        if self.sections_mut(SWITCHED_ON).next().is_some() {
            self.0.retain(|it| it.title() != SWITCHED_ON);
            self.set_option("enable", "0");
        }
    }

    /// Each key that is not as it should be, with what it has and what it should have.
    pub fn differences(
        &self,
        firewall: &pb::Firewall,
        config: &Config,
        peers: &Peers,
    ) -> Vec<[String; 3]> {
        let mut found = Vec::new();
        for (key, wanted) in wanted_options(firewall) {
            let held = self.option(key).unwrap_or_default();
            if !held.eq_ignore_ascii_case(wanted) {
                found.push([format!("firewall.{key}"), held.to_owned(), wanted.to_owned()]);
            }
        }
        let (held, wanted) = (self.own_rules(), wanted_rules(firewall, config));
        let rule = |at: usize| (held.get(at).copied(), wanted.get(at).map(String::as_str));
        if let Some((held, wanted)) =
            (0..held.len().max(wanted.len())).map(rule).find(|(a, b)| a != b)
        {
            found.push(
                [Some("firewall.rules"), held, wanted].map(|it| it.unwrap_or_default().to_owned()),
            );
        }
        for (group, addresses) in peers {
            let title = format!("ipset {}", set_name(group));
            let mut held = Vec::from_iter(self.lines(&title));
            held.sort_unstable();
            if !self.0.iter().any(|it| it.title() == title) || held != **addresses {
                found.push([
                    "firewall.addresses".into(),
                    "others".into(),
                    format!("those of {group}"),
                ]);
            }
        }
        found
    }

    /// For the datacenter's file. Any number but 0 turns it on.
    pub fn describe_cluster(&self) -> pb::ClusterFirewall {
        let named = |kind: &str| {
            self.0.iter().filter_map(|it| Some(it.title().strip_prefix(kind)?.to_owned())).collect()
        };
        let aliases = self.lines("aliases").filter_map(|line| line.split_whitespace().next());
        pb::ClusterFirewall {
            enabled: self
                .option("enable")
                .is_some_and(|it| it.parse::<u64>().is_ok_and(|on| on > 0)),
            groups: named("group "),
            ip_sets: named("ipset "),
            aliases: aliases.map(str::to_lowercase).collect(),
        }
    }
}

fn wanted_options(firewall: &pb::Firewall) -> impl Iterator<Item = (&str, &str)> {
    let named = firewall.options.iter().map(|(key, value)| (key.as_str(), value.as_str()));
    [("enable", "1")].into_iter().chain(named)
}

/// A rule for a NIC that the VM lacks is left out: without its `-i` it would hold for all the others.
fn wanted_rules(firewall: &pb::Firewall, config: &Config) -> Vec<String> {
    let nics = config.with_pending().numbered("net");
    let line = |rule: &pb::FirewallRule| match rule.nic {
        None => Some(rule.line(None)),
        Some(position) => Some(rule.line(Some(&format!("net{}", nics.get(position as usize)?.0)))),
    };
    firewall.rules.iter().filter_map(line).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const THEIRS: &str = "# by hand\n[OPTIONS]\nenable: 0\nipfilter: 1\n[IPSET office] # ours\n192.0.2.9\n\
                          [RULES]\nIN DROP -source +office # drover's neighbour\n";

    fn firewall(port: &str) -> pb::Firewall {
        let [r#type, action, source, proto, dport] =
            ["IN", "ACCEPT", "+guest/drover-web", "tcp", port].map(str::to_owned);
        let rule = pb::FirewallRule {
            r#type,
            action,
            source,
            proto,
            dport,
            nic: Some(0),
            ..Default::default()
        };
        let options = [("policy_in".into(), "DROP".into())].into();
        pb::Firewall { options, rules: vec![rule], peer_groups: vec!["web".into()] }
    }

    fn web(addresses: &[&str]) -> Peers {
        [("web".into(), addresses.iter().map(|it| (*it).to_owned()).collect())].into()
    }

    fn applied(text: &str, port: &str) -> FirewallFile {
        let mut file = FirewallFile::parse(text);
        file.apply(&firewall(port), &config(), &web(&["192.0.2.1"]));
        FirewallFile::parse(&file.text())
    }

    fn config() -> Config {
        Config::parse(b"net3: virtio=BC:24:11:00:00:01,bridge=vmbr0\n")
    }

    fn lines(file: &FirewallFile) -> String {
        file.text().replace("\n\n", "\n").replace('\n', "|")
    }

    #[test]
    fn others_lines_stay_and_a_set_comes_before_the_rules() {
        assert_eq!(
            lines(&applied(THEIRS, "22")),
            "# by hand|[OPTIONS]|ipfilter: 1|enable: 1|policy_in: DROP|[IPSET office] # ours|192.0.2.9|\
             [IPSET drover-web]|192.0.2.1|[RULES]|IN DROP -source +office # drover's neighbour|\
             IN ACCEPT -i net3 -source +guest/drover-web -p tcp -dport 22 # drover|[IPSET drover_switched_on]|"
        );
    }

    #[test]
    fn changed_rules_keep_their_place_among_others() {
        let changed = applied(
            &applied(THEIRS, "22").text().replace("# drover\n", "# drover\nOUT REJECT\n"),
            "80",
        );
        assert!(lines(&changed).contains("-dport 80 # drover|OUT REJECT|"), "{changed:?}");
        assert_eq!(applied(&changed.text(), "80"), changed);
    }

    #[test]
    fn each_hand_edit_of_drover_s_part_is_a_difference() {
        let text = applied(THEIRS, "22").text();
        let keys = |text: &str| {
            let found = FirewallFile::parse(text).differences(
                &firewall("22"),
                &config(),
                &web(&["192.0.2.1"]),
            );
            Vec::from_iter(found.into_iter().map(|[key, ..]| key)).join(" ")
        };
        assert_eq!(keys(&text.replace("[RULES]", "[RULES]\nOUT REJECT")), "");
        assert_eq!(keys(&text.replace("enable: 1", "enable: 0")), "firewall.enable");
        assert_eq!(keys(&text.replace("IN ACCEPT", "|IN ACCEPT")), "firewall.rules");
        assert_eq!(keys(&text.replace("IN ACCEPT", "# IN ACCEPT")), "firewall.rules");
        assert_eq!(
            keys(&text.replace("192.0.2.1\n", "192.0.2.1\n192.0.2.7\n")),
            "firewall.addresses"
        );
    }

    #[test]
    fn withdrawing_puts_the_switch_back_as_it_was() {
        let withdrawn = |text| {
            let mut file = applied(text, "22");
            file.withdraw();
            lines(&file)
        };
        let [was_off, was_on] = [withdrawn(THEIRS), withdrawn("[OPTIONS]\nenable: 1\n")];
        assert!(
            was_off.contains("enable: 0")
                && was_off.contains("IN DROP")
                && !was_off.contains("IPSET drover")
        );
        assert!(was_on.contains("enable: 1") && !was_on.contains("drover"), "{was_on}");
    }
}
