//! The variables that user data may name, and their values for one VM.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use drover_proto::{GroupName, Vmid};

use crate::fleet::read::values::{Checked, invalid, is_digits};
use crate::fleet::text::{quoted, suggest};
use crate::fleet::{Fleet, Group, Vm};

/// The VM that documents are made for.
pub struct Context<'a> {
    pub fleet: &'a Fleet,
    pub vm: &'a Vm,
    pub group: &'a Group,
    pub vmid: Vmid,
    /// Its static addresses, in the order of its NICs.
    pub ips: &'a [IpAddr],
    /// The first static address of each VM of each group.
    pub group_ips: &'a BTreeMap<GroupName, Vec<Option<IpAddr>>>,
}

/// What variables may name, as far as the file alone tells.
pub struct Scope {
    pub vars: BTreeSet<String>,
    /// Each group's count, unless an error hides it.
    pub groups: BTreeMap<String, Option<u32>>,
}

pub type Lookup<'a> = dyn Fn(&Variable<'_>) -> Checked<String> + 'a;

#[derive(Clone, Copy)]
pub enum Variable<'a> {
    Name,
    Fleet,
    Group,
    Vmid,
    N,
    Index,
    Ip,
    Var(&'a str),
    GroupIp(&'a str, usize),
}

impl<'a> Variable<'a> {
    pub fn parse(text: &'a str) -> Option<Self> {
        Some(match text {
            "name" => Self::Name,
            "fleet" => Self::Fleet,
            "group" => Self::Group,
            "vmid" => Self::Vmid,
            "n" => Self::N,
            "index" => Self::Index,
            "ip" => Self::Ip,
            _ if text.starts_with("vars.") => Self::Var(text.strip_prefix("vars.")?),
            _ => {
                let (group, index) =
                    text.strip_prefix("groups.")?.strip_suffix(']')?.rsplit_once(".ips[")?;
                Self::GroupIp(group, index.parse().ok().filter(|_| is_digits(index))?)
            }
        })
    }

    pub fn is_number(self) -> bool {
        matches!(self, Self::Vmid | Self::N | Self::Index)
    }

    /// A hint if the file defines no such variable.
    pub fn check(self, scope: &Scope) -> Option<String> {
        match self {
            Self::Var(name) if !scope.vars.contains(name) => {
                Some(suggest(name, "`vars`", scope.vars.iter().map(String::as_str)))
            }
            Self::GroupIp(group, index) => match scope.groups.get(group) {
                None => Some(suggest(group, "groups", scope.groups.keys().map(String::as_str))),
                Some(Some(count)) if index >= *count as usize => Some(format!(
                    "`{group}` has a count of {count}, and the first address is `ips[0]`"
                )),
                Some(_) => None,
            },
            _ => None,
        }
    }

    pub fn value(self, context: &Context<'_>) -> Checked<String> {
        let no_address = |whose: String| {
            let hint =
                "give it a network with a `subnet`; an address from DHCP is not known in advance";
            invalid(format!("needs the address of {whose}, which has no static one"), hint)
        };
        Ok(match self {
            Self::Name => context.vm.name.to_string(),
            Self::Fleet => context.fleet.name.to_string(),
            Self::Group => context.group.name.to_string(),
            Self::Vmid => context.vmid.to_string(),
            Self::N => context.vm.index.saturating_add(1).to_string(),
            Self::Index => context.vm.index.to_string(),
            Self::Ip => {
                let whose = || no_address(format!("a VM of group {}", context.group.name.value));
                context.ips.first().ok_or_else(whose)?.to_string()
            }
            Self::Var(name) => {
                let why = format!("uses the unknown variable {}", quoted(name));
                let unknown = || invalid(why, "add it to `vars`");
                context.fleet.vars.get(name).ok_or_else(unknown)?.expose().to_owned()
            }
            Self::GroupIp(group, index) => {
                let ip = context.group_ips.get(group).and_then(|ips| *ips.get(index)?);
                ip.ok_or_else(|| no_address(format!("VM {index} of group {group}")))?.to_string()
            }
        })
    }
}
