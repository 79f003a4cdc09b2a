//! Amounts of memory and disk. Every unit is binary, as in Proxmox.

use std::fmt;

use serde::{Deserialize, Serialize};

#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[serde(transparent)]
pub struct Size(pub u64);

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("`{0}` is not a size; write a number and a unit, such as 512M, 4G or 1.5T")]
pub struct BadSize(pub String);

const UNITS: [(char, Size); 5] =
    [('P', Size(1 << 50)), ('T', Size::TIB), ('G', Size::GIB), ('M', Size::MIB), ('K', Size::KIB)];

impl Size {
    pub const BYTE: Self = Self(1);
    pub const KIB: Self = Self(1 << 10);
    pub const MIB: Self = Self(1 << 20);
    pub const GIB: Self = Self(1 << 30);
    pub const TIB: Self = Self(1 << 40);

    pub const fn from_mib(mib: u64) -> Self {
        Self(mib.saturating_mul(Self::MIB.0))
    }

    pub const fn from_gib(gib: u64) -> Self {
        Self(gib.saturating_mul(Self::GIB.0))
    }

    /// Rounded up.
    pub const fn mib(self) -> u64 {
        self.0.div_ceil(Self::MIB.0)
    }

    /// Reads `4G`, `4Gi`, `4GiB`, `4 GB` or `1.5t`. A number alone counts in `bare`.
    pub fn parse(text: &str, bare: Self) -> Result<Self, BadSize> {
        Self::read(text.trim(), bare).ok_or_else(|| BadSize(text.to_owned()))
    }

    fn read(text: &str, bare: Self) -> Option<Self> {
        let number_end = text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len());
        let (number, unit) = text.split_at(number_end);
        let unit = match unit.trim_start().to_ascii_uppercase().as_str() {
            "" => bare,
            "B" => Self::BYTE,
            unit => UNITS.iter().find_map(|(letter, size)| {
                matches!(unit.strip_prefix(*letter)?, "" | "I" | "B" | "IB").then_some(*size)
            })?,
        };
        let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
        if whole.is_empty() || number.ends_with('.') {
            return None;
        }
        let scale = 10_u128.checked_pow(u32::try_from(fraction.len()).ok()?)?;
        let scaled: u128 = format!("{whole}{fraction}").parse().ok()?;
        u64::try_from(scaled.checked_mul(unit.0.into())?.div_ceil(scale)).ok().map(Self)
    }

    /// The largest unit that loses nothing, as `qm` takes it: `1536M`.
    pub fn exact(self) -> String {
        let unit =
            UNITS.iter().skip(1).find(|(_, unit)| self.0 > 0 && self.0.is_multiple_of(unit.0));
        unit.map_or_else(
            || self.0.to_string(),
            |(letter, unit)| format!("{}{letter}", self.0 / unit.0),
        )
    }
}

/// For people, to one decimal: `2.2G`.
impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some((letter, unit)) = UNITS.iter().find(|(_, unit)| self >= unit) else {
            return f.pad(&format!("{}B", self.0));
        };
        let tenths = (u128::from(self.0) * 10 + u128::from(unit.0) / 2) / u128::from(unit.0);
        match tenths % 10 {
            0 => f.pad(&format!("{}{letter}", tenths / 10)),
            tenth => f.pad(&format!("{}.{tenth}{letter}", tenths / 10)),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn every_spelling_of_a_unit_is_binary() {
        for text in ["4G", "4Gi", "4GiB", "4 GB", "4096M", "4g", " 4096 ", "4294967296B", "4.0 GiB"]
        {
            assert_eq!(Size::parse(text, Size::MIB), Ok(Size::from_gib(4)), "{text}");
        }
        assert_eq!(Size::parse("1.5T", Size::GIB), Ok(Size::from_gib(1536)));
    }

    #[test]
    fn what_is_no_size_is_refused() {
        for text in
            ["", "G", "-1G", "1,5G", "4GG", "1.2.3G", "1.G", "1e3", "99999999999P", "4 gigs"]
        {
            assert_eq!(Size::parse(text, Size::MIB), Err(BadSize(text.into())));
        }
    }

    #[test]
    fn people_read_one_decimal_and_qm_gets_all() {
        assert_eq!(Size::from_mib(2252).to_string(), "2.2G");
        assert_eq!(Size::from_mib(2252).exact(), "2252M");
        assert_eq!(Size::from_gib(1024).to_string(), "1T");
        assert_eq!(Size(0).to_string(), "0B");
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn the_exact_form_reads_back(number in 0_u64..1 << 23, shift in 0_u32..41) {
            let size = Size(number << shift);
            prop_assert_eq!(Size::parse(&size.exact(), Size::BYTE), Ok(size));
        }

        #[test]
        fn any_text_is_a_size_or_is_named(text in "[0-9.]{0,45} ?[KMGTPiB\\PC]{0,3}") {
            if let Err(BadSize(named)) = Size::parse(&text, Size::GIB) {
                prop_assert_eq!(named, text);
            }
        }
    }
}
