//! The parameters in a request's address.

use std::collections::HashMap;
use std::fmt::Display;
use std::str::FromStr;

use crate::exit::Failure;

pub struct Query(HashMap<String, String>);

impl Query {
    pub fn parse(text: &str) -> Result<Query, Failure> {
        let pair = |pair: &str| {
            let (name, value) = pair.split_once('=').unwrap_or((pair, ""));
            Some((decode(name)?, decode(value)?))
        };
        let pairs = text.split('&').map(pair).collect::<Option<_>>();
        pairs.map(Query).ok_or_else(|| Failure::invalid("the address is not percent-encoded UTF-8"))
    }

    /// A parameter's text, which is empty if it is not given.
    pub fn text(&self, name: &str) -> &str {
        self.0.get(name).map_or("", |value| value.trim())
    }

    pub fn optional<T: FromStr<Err: Display>>(&self, name: &str) -> Result<Option<T>, Failure> {
        let given = Some(self.text(name)).filter(|text| !text.is_empty());
        given.map(str::parse::<T>).transpose().map_err(|error| Failure::invalid(format_args!("{name}: {error}")))
    }

    pub fn required<T: FromStr<Err: Display>>(&self, name: &str) -> Result<T, Failure> {
        self.optional(name)?.ok_or_else(|| Failure::invalid(format_args!("{name} is missing")))
    }
}

fn decode(text: &str) -> Option<String> {
    let (mut bytes, mut decoded) = (text.bytes(), Vec::new());
    while let Some(byte) = bytes.next() {
        let mut digit = || char::from(bytes.next()?).to_digit(16);
        decoded.push(match byte {
            b'%' => (digit()? * 16 + digit()?) as u8,
            b'+' => b' ',
            other => other,
        });
    }
    String::from_utf8(decoded).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parameters_are_decoded_once_and_a_fault_names_its_parameter() {
        let query = Query::parse("target=a%26b+%2541%C3%A9&limit=x").unwrap();
        assert_eq!((query.text("target"), query.text("other")), ("a&b %41é", ""));
        assert!(query.optional::<u32>("limit").unwrap_err().message().starts_with("limit: "));
        assert!(["a=%", "a=%4", "a=%zz", "a=%ff"].iter().all(|text| Query::parse(text).is_err()));
    }
}
