//! Filters for base64, URLs and digests.

use base64::Engine;
use base64::engine::general_purpose::{STANDARD, STANDARD_NO_PAD, URL_SAFE};
use md5::Md5;
use minijinja::value::ValueKind;
use minijinja::{Error, Value};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use sha1::Sha1;
use sha2::{Digest, Sha224, Sha256, Sha384, Sha512};

use super::call::{
    Buffer, Call, Function, Outcome, check_length, entries_of, function, invalid, is_list, items_of, mismatch, text_of,
};

pub const FILTERS: &[Function] = &[
    function("b64decode", "encoding urlsafe", decode_base64),
    function("b64encode", "encoding urlsafe", encode_base64),
    function("checksum", "", |call| hash(call, "sha1")),
    function("hash", "hashtype", |call| hash(call, &call.text_or("hashtype", "sha1")?)),
    function("md5", "", |call| hash(call, "md5")),
    function("sha1", "", |call| hash(call, "sha1")),
    function("to_uuid", "namespace", to_uuid),
    function("urldecode", "", |call| {
        Ok(Value::from(&*percent_decode_str(&call.input()?.replace('+', " ")).decode_utf8_lossy()))
    }),
    function("urlencode", "", encode_url),
    function("urlsplit", "query", split_url),
];

const IN_QUERY: &AsciiSet = &NON_ALPHANUMERIC.remove(b'_').remove(b'.').remove(b'-').remove(b'~');
const IN_PATH: &AsciiSet = &IN_QUERY.remove(b'/');
/// Ansible's default, so that a name gives the UUID that it gave there.
const UUID_NAMESPACE: &str = "361E6D51-FAEC-444A-9079-341386DA8E2E";

fn encode_base64(call: &Call) -> Outcome {
    check_utf8(call)?;
    let text = call.input()?;
    check_length(text.len())?;
    Ok(if call.flag_or("urlsafe", false) { URL_SAFE.encode(&*text) } else { STANDARD.encode(&*text) }.into())
}

/// Takes either alphabet, with or without padding and line breaks.
fn decode_base64(call: &Call) -> Outcome {
    check_utf8(call)?;
    let mut text = call.input()?.replace('-', "+").replace('_', "/");
    text.retain(|letter| !letter.is_ascii_whitespace());
    let bytes = STANDARD_NO_PAD.decode(text.trim_end_matches('=')).map_err(|_| mismatch("base64", call.value))?;
    String::from_utf8(bytes).map(Value::from).map_err(|_| invalid("the decoded bytes are not UTF-8 text"))
}

fn check_utf8(call: &Call) -> Result<(), Error> {
    let encoding = call.text_or("encoding", "utf-8")?;
    let is_utf8 = ["utf-8", "utf8"].iter().any(|name| name.eq_ignore_ascii_case(&encoding));
    if is_utf8 { Ok(()) } else { Err(invalid("the only encoding is utf-8")) }
}

fn hash(call: &Call, algorithm: &str) -> Outcome {
    let text = call.input()?;
    Ok(match &*algorithm.to_ascii_lowercase() {
        "md5" => hex::encode(Md5::digest(&*text)),
        "sha1" => hex::encode(Sha1::digest(&*text)),
        "sha224" => hex::encode(Sha224::digest(&*text)),
        "sha256" => hex::encode(Sha256::digest(&*text)),
        "sha384" => hex::encode(Sha384::digest(&*text)),
        "sha512" => hex::encode(Sha512::digest(&*text)),
        _ => return Err(invalid("the hash is one of md5, sha1, sha224, sha256, sha384 and sha512")),
    }
    .into())
}

/// A UUID of version 5, which is made from a name.
fn to_uuid(call: &Call) -> Outcome {
    let namespace = hex::decode(call.text_or("namespace", UUID_NAMESPACE)?.replace('-', ""));
    let namespace =
        namespace.ok().filter(|bytes| bytes.len() == 16).ok_or_else(|| invalid("the namespace is no UUID"))?;
    let mut bytes = Sha1::new().chain_update(namespace).chain_update(&*call.input()?).finalize().to_vec();
    bytes[6] = bytes[6] & 0x0f | 0x50;
    bytes[8] = bytes[8] & 0x3f | 0x80;
    Ok([0..4, 4..6, 6..8, 8..10, 10..16].map(|group| hex::encode(&bytes[group])).join("-").into())
}

/// Text becomes a path, and a map or a list of pairs becomes a query.
fn encode_url(call: &Call) -> Outcome {
    let mut out = Buffer::default();
    let pairs = if call.value.kind() == ValueKind::Map {
        entries_of(call.value)?
    } else if is_list(call.value) {
        let pair = |item: Value| <[Value; 2]>::try_from(items_of(&item)?).map_err(|_| mismatch("a pair", &item));
        call.value.try_iter()?.map(|item| pair(item).map(<(_, _)>::from)).collect::<Result<_, _>>()?
    } else {
        utf8_percent_encode(&call.input()?, IN_PATH).try_for_each(|part| out.push(part))?;
        return out.finish();
    };
    for (index, (name, value)) in pairs.iter().enumerate() {
        for (separator, text) in [(if index == 0 { "" } else { "&" }, name), ("=", value)] {
            out.push(separator)?;
            let text = text_of(text)?;
            utf8_percent_encode(&text, IN_QUERY)
                .try_for_each(|part| out.push(if part == "%20" { "+" } else { part }))?;
        }
    }
    out.finish()
}

/// All the parts of a URL as a map, or the one that is named.
fn split_url(call: &Call) -> Outcome {
    let url = call.input()?;
    let (url, fragment) = url.split_once('#').unwrap_or((&url, ""));
    let (url, query) = url.split_once('?').unwrap_or((url, ""));
    let is_scheme = |name: &str| {
        name.starts_with(|c: char| c.is_ascii_alphabetic())
            && name.chars().all(|c| c.is_ascii_alphanumeric() || "+-.".contains(c))
    };
    let (scheme, rest) = url.split_once(':').filter(|(name, _)| is_scheme(name)).unwrap_or(("", url));
    let (netloc, path) =
        rest.strip_prefix("//").map_or(("", rest), |rest| rest.split_at(rest.find('/').unwrap_or(rest.len())));
    let (login, address) = netloc.rsplit_once('@').map_or((None, netloc), |(login, address)| (Some(login), address));
    let (host, port) = address.rsplit_once(':').filter(|(_, port)| !port.contains(']')).unwrap_or((address, ""));
    let port =
        (!port.is_empty()).then(|| port.parse::<u16>()).transpose().map_err(|_| invalid("the port is no number"))?;
    let host = host.trim_matches(['[', ']']).to_lowercase();
    let parts = Value::from_pairs([
        ("fragment", Value::from(fragment)),
        ("hostname", (!host.is_empty()).then_some(host).into()),
        ("netloc", netloc.into()),
        ("password", login.and_then(|login| login.split_once(':')).map(|(_, password)| password).into()),
        ("path", path.into()),
        ("port", port.into()),
        ("query", query.into()),
        ("scheme", scheme.to_ascii_lowercase().into()),
        ("username", login.and_then(|login| login.split(':').next()).into()),
    ]);
    let Some(name) = call.get("query").filter(|name| name.is_true()) else { return Ok(parts) };
    Some(parts.get_item(name)?).filter(|part| !part.is_undefined()).ok_or_else(|| mismatch("a part of a URL", name))
}
