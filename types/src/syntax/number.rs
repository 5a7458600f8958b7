//! Exact decimal numbers, for quantities such as `1.5h` that floating point would round.

/// With this many digits, a product with any `u64` unit fits in a `u128`.
const MAX_DIGITS: usize = 19;

#[derive(Clone, Copy)]
pub(super) struct Decimal {
    digits: u128,
    divisor: u128,
}

impl Decimal {
    /// Reads the unsigned number that opens `text`, and returns it with what follows, less leading spaces.
    pub(super) fn split(text: &str) -> Option<(Self, &str)> {
        let end = text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len());
        let (number, rest) = text.split_at(end);
        let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
        if number.ends_with('.') || whole.len() + fraction.len() > MAX_DIGITS {
            return None;
        }
        let digits = format!("{whole}{fraction}").parse().ok()?;
        Some((Self { digits, divisor: 10u128.pow(fraction.len() as u32) }, rest.trim_start()))
    }

    pub(super) fn is_zero(self) -> bool {
        self.digits == 0
    }

    /// The product, if it is a whole number.
    pub(super) fn times_exactly(self, unit: u64) -> Option<u128> {
        (self.digits * u128::from(unit)).is_multiple_of(self.divisor).then(|| self.times(unit))
    }

    /// The product, rounded down.
    pub(super) fn times(self, unit: u64) -> u128 {
        self.digits * u128::from(unit) / self.divisor
    }
}
