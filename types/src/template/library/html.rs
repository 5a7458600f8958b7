//! Jinja's filters for HTML and XML.

use minijinja::{Error, Value};

use super::call::{Buffer, Call, Function, Outcome, entries_of, function, invalid};
use crate::template::inserted_text;

pub const FILTERS: &[Function] = &[
    function("forceescape", "", |call| {
        let mut out = Buffer::default();
        escape(&mut out, &call.input()?)?;
        out.finish()
    }),
    function("striptags", "", striptags),
    function("urlize", "", urlize),
    function("xmlattr", "autospace", xmlattr),
];

const ENTITIES: [(&str, char); 6] =
    [("amp", '&'), ("lt", '<'), ("gt", '>'), ("quot", '"'), ("apos", '\''), ("nbsp", '\u{a0}')];

fn escape(out: &mut Buffer, text: &str) -> Result<(), Error> {
    text.chars().try_for_each(|letter| match letter {
        '&' => out.push("&amp;"),
        '<' => out.push("&lt;"),
        '>' => out.push("&gt;"),
        '"' => out.push("&#34;"),
        '\'' => out.push("&#39;"),
        _ => out.push(letter.encode_utf8(&mut [0; 4])),
    })
}

fn striptags(call: &Call) -> Outcome {
    let text = without(&without(&call.input()?, "<!--", "-->"), "<", ">");
    let mut spaced = String::new();
    for word in text.split_whitespace() {
        spaced.extend([if spaced.is_empty() { "" } else { " " }, word]);
    }
    let mut parts = spaced.split('&');
    let mut out = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        let (letter, rest) =
            part.split_once(';').and_then(|(name, rest)| Some((entity(name)?, rest))).unwrap_or(('&', part));
        out.push(letter);
        out.push_str(rest);
    }
    Ok(out.into())
}

/// Removes each part that lies between `open` and `close`, with both.
fn without(mut text: &str, open: &str, close: &str) -> String {
    let mut out = String::new();
    while let Some((before, rest)) = text.split_once(open)
        && let Some((_, after)) = rest.split_once(close)
    {
        out.push_str(before);
        text = after;
    }
    out + text
}

fn entity(name: &str) -> Option<char> {
    let Some(number) = name.strip_prefix('#') else {
        return ENTITIES.iter().find(|(known, _)| *known == name).map(|(_, letter)| *letter);
    };
    let (digits, radix) = number.strip_prefix(['x', 'X']).map_or((number, 10), |digits| (digits, 16));
    char::from_u32(u32::from_str_radix(digits, radix).ok()?)
}

/// Escapes text, and makes a link of each word that is a web address.
fn urlize(call: &Call) -> Outcome {
    let mut out = Buffer::default();
    for word in call.input()?.split_inclusive(char::is_whitespace) {
        let rest = word.trim_start_matches(['(', '<']);
        let address = rest.trim_end().trim_end_matches([')', '>', '.', ',']);
        let Some(start) = ["http://", "https://", "www."].into_iter().find(|start| address.starts_with(start)) else {
            escape(&mut out, word)?;
            continue;
        };
        escape(&mut out, &word[..word.len() - rest.len()])?;
        out.push(if start == "www." { "<a href=\"https://" } else { "<a href=\"" })?;
        escape(&mut out, address)?;
        out.push("\" rel=\"noopener\">")?;
        escape(&mut out, address)?;
        out.push("</a>")?;
        escape(&mut out, &rest[address.len()..])?;
    }
    out.finish()
}

fn xmlattr(call: &Call) -> Outcome {
    let mut out = Buffer::default();
    let mut separator = if call.flag_or("autospace", true) { " " } else { "" };
    let is_given = |(_, value): &(Value, Value)| !value.is_none();
    for (name, value) in entries_of(call.value)?.into_iter().filter(is_given) {
        let name = inserted_text(&name)?;
        if name.contains(|c: char| c.is_whitespace() || "/>=".contains(c)) {
            return Err(invalid("an attribute's name cannot hold a space, `/`, `>` or `=`"));
        }
        out.push(separator)?;
        escape(&mut out, &name)?;
        out.push("=\"")?;
        escape(&mut out, &inserted_text(&value)?)?;
        out.push("\"")?;
        separator = " ";
    }
    out.finish()
}
