//! Turns a post's body, which is JSON or a form, into an event's data.

use http::header::{self, HeaderMap};
use percent_encoding::percent_decode_str;
use serde_json::map::Entry;
use serde_json::{Map, Value};

const FORM: &str = "application/x-www-form-urlencoded";
/// The field in which GitHub puts the JSON, when it is set to send a form.
const PAYLOAD: &str = "payload";

/// An event's data.
pub struct Data {
    /// JSON that came as JSON is stored as it was sent.
    pub text: String,
    pub parsed: Value,
}

/// The error says what is wrong with the body.
pub fn decode(headers: &HeaderMap, body: Vec<u8>) -> Result<Data, String> {
    let text = String::from_utf8(body).map_err(|_| "the body is not UTF-8")?;
    // `curl -d` calls whatever it sends a form, so the type alone cannot decide, and JSON is tried first.
    match parse(&text) {
        Ok(parsed) => Ok(Data { text, parsed }),
        Err(_) if is_form(headers) && text.contains('=') && !opens_json(&text) => from_form(trim(&text)),
        Err(error) => Err(format!("the body is not JSON, nor a form of the type {FORM}: {error}")),
    }
}

fn from_form(form: &str) -> Result<Data, String> {
    let mut fields = Map::new();
    for field in form.split('&').filter(|field| !field.is_empty()) {
        let (name, value) = field.split_once('=').unwrap_or((field, ""));
        let value = Value::from(unescape(value)?);
        match fields.entry(unescape(name)?) {
            Entry::Vacant(first) => _ = first.insert(value),
            Entry::Occupied(mut repeated) => match repeated.get_mut() {
                Value::Array(earlier) => earlier.push(value),
                earlier => *earlier = Value::Array(vec![earlier.take(), value]),
            },
        }
    }
    if let Some(Value::String(text)) = fields.get(PAYLOAD)
        && fields.len() == 1
        && opens_json(text)
    {
        let parsed = parse(text).map_err(|error| format!("the form's {PAYLOAD} is not JSON: {error}"))?;
        return Ok(Data { text: text.clone(), parsed });
    }
    let parsed = Value::Object(fields);
    Ok(Data { text: parsed.to_string(), parsed })
}

fn unescape(text: &str) -> Result<String, &'static str> {
    let spaced = text.replace('+', " ");
    percent_decode_str(&spaced).decode_utf8().map(String::from).map_err(|_| "a field of the form is not UTF-8")
}

fn is_form(headers: &HeaderMap) -> bool {
    let kind = headers.get(header::CONTENT_TYPE).and_then(|kind| kind.to_str().ok()?.split(';').next());
    kind.is_some_and(|kind| kind.trim().eq_ignore_ascii_case(FORM))
}

/// Whether the text was meant as JSON. A mistake in it is then reported, and does not become a form's odd field.
fn opens_json(text: &str) -> bool {
    trim(text).starts_with(['{', '[', '"'])
}

fn parse(text: &str) -> serde_json::Result<Value> {
    serde_json::from_str(text.trim_start_matches('\u{feff}'))
}

fn trim(text: &str) -> &str {
    text.trim_start_matches('\u{feff}').trim()
}

#[cfg(test)]
mod tests {
    use http::HeaderValue;

    use super::*;

    fn data(kind: &'static str, body: &str) -> Result<String, String> {
        let headers = HeaderMap::from_iter([(header::CONTENT_TYPE, HeaderValue::from_static(kind))]);
        decode(&headers, body.into()).map(|data| data.text)
    }

    #[test]
    fn a_form_gives_its_fields_or_its_payload_and_json_stays_as_it_was_sent() {
        for (body, expected) in [
            (r#"{"b": "x=1+2&y=%41", "a": 1}"#, r#"{"b": "x=1+2&y=%41", "a": 1}"#),
            ("\u{feff}a=1&b=caf%C3%A9+%2B%26&c&&d=x=y\r\n", r#"{"a":"1","b":"café +&","c":"","d":"x=y"}"#),
            ("a=1&a=2&a=3", r#"{"a":["1","2","3"]}"#),
            ("payload=%7B%22b%22%3A+1%2C+%22a%22%3A+2%7D", r#"{"b": 1, "a": 2}"#),
            ("payload=plain", r#"{"payload":"plain"}"#),
            ("a=1&payload=%7B%7D", r#"{"a":"1","payload":"{}"}"#),
        ] {
            assert_eq!(data("Application/X-WWW-Form-Urlencoded ; charset=UTF-8", body).as_deref(), Ok(expected));
        }
    }

    #[test]
    fn broken_json_is_never_taken_for_a_form() {
        for (kind, body, cause) in [
            (FORM, r#"{"a": "b=c""#, "not JSON"),
            (FORM, "hello", "not JSON"),
            (FORM, "payload=%7B", "payload is not JSON"),
            (FORM, "a=%FF", "UTF-8"),
            ("application/json", "a=1", "not JSON"),
        ] {
            assert!(data(kind, body).unwrap_err().contains(cause), "{body}");
        }
    }
}
