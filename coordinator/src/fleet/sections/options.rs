//! The key `options`: what is passed on to `qm set`.

use std::collections::BTreeMap;

use drover_proto::options::{self, Class};

use crate::fleet::Spanned;
use crate::fleet::read::values::{self, Checked, invalid, is_digits};
use crate::fleet::read::{Field, Layered, Reader};
use crate::fleet::text::{nearest, quoted};

/// For these, `true` would stand for the number 1.
const NUMBERS: [&str; 9] = [
    "affinity",
    "cpulimit",
    "cpuunits",
    "hugepages",
    "migrate_downtime",
    "migrate_speed",
    "shares",
    "smp",
    "vcpus",
];

pub type QmOptions = BTreeMap<String, Layered<Spanned<String>>>;

pub fn read(r: &mut Reader, field: &Field) -> Option<QmOptions> {
    let mut all = QmOptions::new();
    for (key, entry) in r.entries(field)? {
        let value = if entry.node.is_null() {
            Layered::Cleared
        } else {
            r.value(&entry, |text| option_value(key, text)).map_or(Layered::Invalid, Layered::Set)
        };
        let place = r.key_span(&entry);
        match options::classify(key, value.get().map_or("", |it| it.as_str())) {
            Class::Plain | Class::ReachesHost => drop(all.insert(key.to_owned(), value)),
            Class::Managed(remedy) => {
                r.error(&place, format!("{} is an option drover sets", entry.path), remedy)
            }
            Class::Unknown if options::may_be_newer(key) && similar_option(key).is_none() => {
                let message = format!("{} is an option that drover does not know", entry.path);
                r.warn(&place, message, "a plan asks the nodes whether their Proxmox has it");
                all.insert(key.to_owned(), value);
            }
            Class::Unknown => {
                let message = format!("unknown option {} in {}", quoted(key), field.path);
                r.error(&place, message, unknown_option_hint(key));
            }
        }
    }
    Some(all)
}

fn similar_option(key: &str) -> Option<&'static str> {
    let numbered = ["serial0", "usb0", "numa0", "ide0", "sata0", "scsi1", "efidisk0", "tpmstate0"];
    let known = options::PLAIN.iter().copied().chain(numbered).chain(["args", "hookscript"]);
    nearest(key, known)
}

fn unknown_option_hint(key: &str) -> String {
    match similar_option(key) {
        Some(near) => format!("did you mean `{near}`?"),
        None => "use an option's full name from `man qm`, without dashes before it".into(),
    }
}

fn option_value(key: &str, text: &str) -> Checked<String> {
    if text.is_empty() || text.len() > 4096 || text.contains(char::is_control) {
        let hint = "write it as `qm set` takes it, on one line of up to 4096 characters";
        return Err(invalid("cannot stand in a VM's config", hint));
    }
    let is_true = values::boolean(text).is_ok_and(|on| on);
    if key == "balloon" && (is_true || text.parse::<u32>().is_ok_and(|mib| (1..16).contains(&mib)))
    {
        let hint = "give the least memory in MiB, as in 1024; 0 turns ballooning off";
        return Err(invalid(
            format!("would let the guest shrink to {} MiB", text.parse().unwrap_or(1)),
            hint,
        ));
    }
    if NUMBERS.contains(&key) && is_true && !is_digits(text) {
        return Err(invalid("would mean the number 1", "give a number"));
    }
    Ok(match values::boolean(text) {
        // The keyboard `no` is Norwegian.
        Ok(flag) if key != "keyboard" => u8::from(flag).to_string(),
        _ => text.to_owned(),
    })
}
