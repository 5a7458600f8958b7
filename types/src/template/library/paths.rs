//! Filters for POSIX paths. They work on the text alone, since the files are on another machine.

use minijinja::value::Tuple;
use minijinja::{Error, Value};

use super::call::{Call, Function, Outcome, function, invalid, is_list, items_of, text_of};

pub const FILTERS: &[Function] = &[
    function("basename", "", |call| Ok(split(&call.input()?).1.into())),
    function("dirname", "", |call| {
        let path = call.input()?;
        let (directory, _) = split(&path);
        Ok(Some(directory.trim_end_matches('/')).filter(|name| !name.is_empty()).unwrap_or(directory).into())
    }),
    function("normpath", "", |call| {
        let path = call.input()?;
        let parts = normal_parts(call, &path)?.join("/");
        Ok(if path.starts_with('/') { format!("/{parts}").into() } else { or_dot(parts) })
    }),
    function("path_join", "", join),
    function("relpath", "start", relative),
    function("splitext", "", |call| {
        let path = call.input()?;
        // The dots that a name begins with start no extension.
        let name = split(&path).1.trim_start_matches('.');
        let (root, extension) = path.split_at(path.len() - name.rfind('.').map_or(0, |dot| name.len() - dot));
        Ok(Tuple::from([Value::from(root), extension.into()]).into())
    }),
];

/// Splits a path after its last slash.
fn split(path: &str) -> (&str, &str) {
    path.split_at(path.rfind('/').map_or(0, |slash| slash + 1))
}

fn join(call: &Call) -> Outcome {
    let mut path = String::new();
    for part in if is_list(call.value) { items_of(call.value)? } else { vec![call.value.clone()] } {
        let part = text_of(&part)?;
        if part.starts_with('/') {
            path.clear();
        } else if !path.is_empty() && !path.ends_with('/') {
            path.push('/');
        }
        path.push_str(&part);
    }
    Ok(path.into())
}

fn relative(call: &Call) -> Outcome {
    let (path, start) = (call.input()?, call.text("start")?);
    if path.starts_with('/') != start.starts_with('/') {
        return Err(invalid("both paths must be absolute, or neither"));
    }
    let (path, start) = (normal_parts(call, &path)?, normal_parts(call, &start)?);
    let shared = path.iter().zip(&start).take_while(|(a, b)| a == b).count();
    Ok(or_dot([&vec![".."; start.len() - shared], &path[shared..]].concat().join("/")))
}

/// The names in a path, with each `.` dropped and each `..` resolved where it can be.
fn normal_parts<'p>(call: &Call, path: &'p str) -> Result<Vec<&'p str>, Error> {
    call.charge(path.len() as u64)?;
    let mut parts = Vec::new();
    for part in path.split('/') {
        match part {
            "" | "." => {}
            ".." if path.starts_with('/') || parts.last().is_some_and(|last| *last != "..") => _ = parts.pop(),
            _ => parts.push(part),
        }
    }
    Ok(parts)
}

fn or_dot(path: String) -> Value {
    if path.is_empty() { ".".into() } else { path.into() }
}
