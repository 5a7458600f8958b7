//! Numbers of hosts, as a count or a share, and the batches of a rolling run.

use std::fmt;
use std::ops::Range;
use std::str::FromStr;

use super::error::{SyntaxError, quote};
use super::number::Decimal;

/// The largest count of hosts.
const MAX_COUNT: u32 = 1_000_000_000;
/// The most sizes in a list of batches.
const MAX_BATCH_SIZES: usize = 64;

/// 100%, in the hundredths of a percent that shares are kept in.
const WHOLE: u32 = 10_000;

/// A number of hosts: `3`, or a share such as `25%` or `0.5%`. The default is zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Amount {
    number: u32,
    is_share: bool,
}

impl Amount {
    /// The number of hosts that this means among `total`. A share rounds down; a count may exceed `total`.
    pub fn of(&self, total: usize) -> usize {
        self.scaled(total, |product, whole| product / whole)
    }

    /// The same, but a share of more than nothing is at least one host.
    pub fn of_at_least_one(&self, total: usize) -> usize {
        self.of(total).max((self.is_share && self.number > 0).into())
    }

    fn scaled(&self, total: usize, divide: fn(u128, u128) -> u128) -> usize {
        if self.is_share {
            divide(total as u128 * u128::from(self.number), WHOLE.into()) as usize
        } else {
            self.number as usize
        }
    }

    fn read(text: &str) -> Result<Self, String> {
        let (scale, limit, number) = match Decimal::split(text) {
            Some((number, "")) => (1, MAX_COUNT, number),
            Some((number, "%")) => (100, WHOLE, number),
            _ => return Err(format!("{} is neither a count nor a percentage", quote(text))),
        };
        let is_share = scale > 1;
        match number.times_exactly(scale) {
            Some(number) if number <= limit.into() => Ok(Self { number: number as u32, is_share }),
            Some(_) => Err(format!("{} is more than {}", quote(text), Self { number: limit, is_share })),
            None if is_share => Err(format!("{} has more than two decimal places", quote(text))),
            None => Err(format!("{} is not a whole number", quote(text))),
        }
    }
}

impl FromStr for Amount {
    type Err = SyntaxError;

    fn from_str(text: &str) -> Result<Self, SyntaxError> {
        Self::read(text.trim()).map_err(|problem| {
            SyntaxError::invalid("number of hosts", text, format!("{problem}; write it like `3` or `25%`"))
        })
    }
}

impl fmt::Display for Amount {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_share { write!(f, "{}%", f64::from(self.number) / 100.0) } else { write!(f, "{}", self.number) }
    }
}

/// The sizes of a rolling run's batches: `3`, `25%`, or a list such as `1,10%`, whose last size repeats.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Batches(Vec<Amount>);

impl Batches {
    /// Cuts `0..total` into consecutive batches of at least one host. A share is of `total`, and rounds up.
    pub fn bounds(&self, total: usize) -> Vec<Range<usize>> {
        let (mut bounds, mut start) = (Vec::new(), 0);
        while start < total {
            let end = start + self.size(bounds.len(), total).min(total - start);
            bounds.push(start..end);
            start = end;
        }
        bounds
    }

    /// The size of one batch, counted from 0, among `total` hosts.
    pub fn size(&self, batch: usize, total: usize) -> usize {
        self.0[batch.min(self.0.len() - 1)].scaled(total, u128::div_ceil)
    }
}

impl FromStr for Batches {
    type Err = SyntaxError;

    fn from_str(text: &str) -> Result<Self, SyntaxError> {
        let read = |(index, size): (usize, &str)| match Amount::read(size.trim())? {
            _ if index == MAX_BATCH_SIZES => Err(format!("it lists more than {MAX_BATCH_SIZES} sizes")),
            Amount { number: 0, .. } => Err("a batch needs at least one host".to_owned()),
            size => Ok(size),
        };
        text.split(',').enumerate().map(read).collect::<Result<_, _>>().map(Self).map_err(|problem| {
            SyntaxError::invalid("batch size", text, format!("{problem}; write it like `3`, `25%` or `1,10%`"))
        })
    }
}

impl fmt::Display for Batches {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0.iter().map(Amount::to_string).collect::<Vec<_>>().join(","))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::syntax::{assert_refused, seeded};

    #[test]
    fn a_share_of_failures_rounds_down() {
        for (text, total, expected) in [("0", 9, 0), ("3", 2, 3), (" 25 %", 7, 1), ("0.5%", 1000, 5), ("100%", 7, 7)] {
            assert_eq!(text.parse::<Amount>().unwrap().of(total), expected, "{text}");
        }
    }

    #[test]
    fn a_share_of_a_batch_rounds_up_and_the_last_size_repeats() {
        let batches: Batches = "1, 25%".parse().unwrap();
        assert_eq!(batches.bounds(9), [0..1, 1..4, 4..7, 7..9]);
        assert!(batches.bounds(0).is_empty());
    }

    #[test]
    fn a_bad_batch_size_is_refused_with_its_cause() {
        for (text, cause) in [
            ("0", "at least one"),
            ("1,0%", "at least one"),
            ("1,", "neither"),
            ("-1", "neither"),
            ("1.5", "whole number"),
            ("101%", "more than 100%"),
            ("0.001%", "decimal places"),
            (&["1"; MAX_BATCH_SIZES + 1].join(","), "more than 64"),
        ] {
            assert_refused(text.parse::<Batches>(), cause);
        }
    }

    proptest! {
        #![proptest_config(seeded(500))]

        #[test]
        fn batches_read_back_and_cover_each_host_once(
            text in r"[1-9][0-9]?%?(,[0-9]\.[0-9][1-9]%|,[1-9]){0,3}",
            total in 0..300usize,
        ) {
            let batches: Batches = text.parse().unwrap();
            prop_assert_eq!(batches.to_string(), text);
            let bounds = batches.bounds(total);
            prop_assert!(bounds.iter().all(|batch| !batch.is_empty()));
            prop_assert!(bounds.into_iter().flatten().eq(0..total));
        }
    }
}
