//! Sizes in bytes, such as `64KiB`.

use super::error::{SyntaxError, quote};
use super::number::Decimal;

/// The largest size: 1024 TiB.
const MAX_SIZE: u64 = 1 << 50;

const PREFIXES: [char; 4] = ['K', 'M', 'G', 'T'];

/// Parses `4096`, `64KiB`, `10MB` or `1.5G` into bytes, rounding down. As with `dd`, `KB` is 1000 bytes, while `K` and
/// `KiB` are 1024.
pub fn parse_size(text: &str) -> Result<u64, SyntaxError> {
    let text = text.trim();
    bytes(text).map_err(|problem| {
        SyntaxError::invalid("size", text, format!("{problem}; write it like `4096`, `64KiB`, `10MB` or `1G`"))
    })
}

fn bytes(text: &str) -> Result<u64, String> {
    let (number, name) = Decimal::split(text).ok_or("it does not start with a number from 0 up")?;
    let bytes = match unit_named(&name.to_ascii_uppercase()) {
        None => return Err(format!("{} is not a unit of size", quote(name))),
        Some(1) => number.times_exactly(1).ok_or("it is not a whole number of bytes")?,
        Some(unit) => number.times(unit),
    };
    if bytes > MAX_SIZE.into() {
        return Err(format!("it is larger than {}", format_size(MAX_SIZE)));
    }
    Ok(bytes as u64)
}

fn unit_named(name: &str) -> Option<u64> {
    if matches!(name, "" | "B" | "BYTE" | "BYTES") {
        return Some(1);
    }
    PREFIXES.into_iter().zip(1..).find_map(|(prefix, power)| match name.strip_prefix(prefix)? {
        "" | "I" | "IB" => Some(1024u64.pow(power)),
        "B" => Some(1000u64.pow(power)),
        _ => None,
    })
}

/// Writes a size for people, to a tenth of its unit, in a form that [`parse_size`] accepts: `512B`, `1.5GiB`.
pub fn format_size(bytes: u64) -> String {
    let mut text = format!("{bytes}B");
    let mut tenths = u128::from(bytes) * 10;
    for (prefix, power) in PREFIXES.into_iter().zip(1..) {
        if tenths < 10_240 {
            break;
        }
        let unit = 1024u128.pow(power);
        tenths = (u128::from(bytes) * 10 + unit / 2) / unit;
        text = match tenths % 10 {
            0 => format!("{}{prefix}iB", tenths / 10),
            fraction => format!("{}.{fraction}{prefix}iB", tenths / 10),
        };
    }
    text
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::syntax::{assert_refused, seeded};

    #[test]
    fn only_units_like_mb_are_decimal() {
        for (text, bytes) in [("0", 0), ("12 B", 12), (" 64kib", 65_536), ("10MB", 10_000_000), ("1.5G", 3 << 29)] {
            assert_eq!(parse_size(text), Ok(bytes), "{text}");
        }
    }

    #[test]
    fn a_bad_size_is_refused_with_its_cause() {
        for (text, cause) in [("-1K", "from 0 up"), ("1.5", "whole"), ("3 KG", "`KG`"), ("1025T", "than 1024TiB")] {
            assert_refused(parse_size(text), cause);
        }
    }

    #[test]
    fn a_size_is_written_in_the_largest_unit_that_it_fills() {
        let written = [1023, 65_536, (1 << 20) - 1, 3 << 29].map(format_size);
        assert_eq!(written, ["1023B", "64KiB", "1MiB", "1.5GiB"]);
    }

    proptest! {
        #![proptest_config(seeded(500))]

        #[test]
        fn a_written_size_reads_back_to_within_its_rounding(bytes in 0..=MAX_SIZE, shift in 0..50) {
            let bytes: u64 = bytes >> shift;
            prop_assert!(parse_size(&format_size(bytes)).unwrap().abs_diff(bytes) <= bytes / 19);
        }
    }
}
