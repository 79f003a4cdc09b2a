//! Reads the options of a NIC, a drive, a PCI device or an HA resource, each as its table says.

use std::collections::BTreeMap;

use drover_proto::Size;
use drover_proto::tuning::{Form, Tuning};

use crate::fleet::read::values::{self, Checked, invalid};
use crate::fleet::read::{Field, Fields, Layered, Reader};
use crate::fleet::{Options, Spanned};

/// What one layer says of each option.
pub type OptionsLayer = BTreeMap<&'static str, Layered<Spanned<String>>>;

pub fn read(r: &mut Reader, fields: &Fields, table: &[Tuning]) -> OptionsLayer {
    let all =
        table.iter().map(|it| (it.name, fields.read(it.name, |field| value(r, field, it.form))));
    all.filter(|(_, value)| !value.is_unset()).collect()
}

pub fn over(upper: &OptionsLayer, lower: &OptionsLayer) -> OptionsLayer {
    lower.clone().into_iter().chain(upper.clone()).collect()
}

pub fn finish(layer: &OptionsLayer) -> Options {
    Options(layer.iter().filter_map(|(name, value)| Some((*name, value.cloned()?))).collect())
}

fn value(r: &mut Reader, field: &Field, form: Form) -> Option<Spanned<String>> {
    let accepted = |text: String, what: &str, hint: &str| match form.accepts(&text) {
        true => Ok(text),
        false => Err(invalid(format!("is not {what}"), hint)),
    };
    if form == Form::Vlans {
        let hint = "write tags from 1 to 4094, and ranges such as 20-29, as a list";
        let tags = r.list(field, 4094, |r, it| {
            r.unspanned(it, |text| accepted(text.into(), "a VLAN tag", hint))
        })?;
        return Some(r.spanned(field, tags.join(";")));
    }
    r.value(field, |text| match form {
        // Proxmox's own word for a `discard` that is off.
        Form::Flag if text == "ignore" && field.path.ends_with("discard") => Ok("0".into()),
        Form::Flag => values::boolean(text).map(|on| u8::from(on).to_string()),
        Form::Whole(..) => values::number(text, field.shape).map(|number| number.to_string()),
        Form::Words(_) => values::word(text, field.shape).map(str::to_owned),
        Form::Megabytes => rate(text),
        Form::Name(longest) => accepted(
            text.into(),
            "a name that Proxmox takes here",
            &format!("use up to {longest} letters, digits, `_`, `-` or `.`"),
        ),
        Form::HexId => {
            accepted(text.to_ascii_lowercase(), "a PCI id", "write 0x and four hex digits")
        }
        Form::Wwn | Form::Vlans => accepted(
            text.to_ascii_lowercase(),
            "a worldwide name",
            "write 0x and sixteen hex digits",
        ),
    })
}

/// In MiB a second, which is also what a bare number counts.
pub fn rate(text: &str) -> Checked<String> {
    let refused = || {
        invalid(
            "is not a rate",
            "write bytes a second, not bits, as in 100M or 1.5G; 0 is no limit",
        )
    };
    let bytes =
        Size::parse(text.strip_suffix("/s").unwrap_or(text), Size::MIB).map_err(|_| refused())?.0;
    let thousandths =
        (u128::from(bytes) * 1000 + u128::from(Size::MIB.0 / 2)) / u128::from(Size::MIB.0);
    let number = format!("{}.{:03}", thousandths / 1000, thousandths % 1000);
    let number = number.trim_end_matches('0').trim_end_matches('.');
    // `Mb/s` means bits to those who write it.
    let is_clear = Form::Megabytes.accepts(number)
        && !text.ends_with("b/s")
        && (bytes == 0 || thousandths > 0);
    is_clear.then(|| number.to_owned()).ok_or_else(refused)
}
