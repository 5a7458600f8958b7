//! Filters for sizes, arithmetic, times and choices that look random.

use jiff::tz::TimeZone;
use minijinja::{Error, Value};
use sha2::{Digest, Sha256};

use super::call::{
    Call, Function, Outcome, function, integer_of, invalid, is_list, items_of, list, mismatch, number_of,
};

pub const FILTERS: &[Function] = &[
    function("filesizeformat", "binary", file_size),
    function("human_readable", "isbits unit", human_readable),
    function("human_to_bytes", "default_unit isbits", human_to_bytes),
    function("log", "base", |call| {
        let number = number_of(call.value)?;
        finite(match call.get("base").map(number_of).transpose()? {
            None => number.ln(),
            Some(10.0) => number.log10(),
            Some(base) => number.log(base),
        })
    }),
    function("pow", "y", |call| finite(number_of(call.value)?.powf(number_of(call.required("y")?)?))),
    function("random", "start step seed", random),
    function("root", "base", |call| {
        finite(number_of(call.value)?.powf(1.0 / call.get("base").map_or(Ok(2.0), number_of)?))
    }),
    function("shuffle", "seed", |call| {
        let (seed, items) = (seed(call)?, items_of(call.value)?);
        call.charge(WORK_PER_DRAW * items.len() as u64)?;
        let mut drawn = Vec::from_iter((0..).zip(items).map(|(index, item)| (draw(&seed, index), item)));
        drawn.sort_by_key(|(number, _)| *number);
        list(drawn.into_iter().map(|(_, item)| item))
    }),
    function("strftime", "second utc", format_time),
];

/// The first letters of the units, each a thousand or 1,024 times the one before it.
const UNITS: &str = "BKMGTPEZY";
const WORK_PER_DRAW: u64 = 16;
const MAX_TIME_FORMAT: usize = 1024;

fn finite(number: f64) -> Outcome {
    if number.is_finite() { Ok(number.into()) } else { Err(invalid("the result is no finite number")) }
}

/// The index of the largest unit of which there is at least one.
fn fitting_unit(size: f64, base: f64) -> usize {
    (1..UNITS.len()).take_while(|power| size >= base.powi(*power as i32)).count()
}

fn unit_named(name: &str) -> Result<usize, Error> {
    let letter = name.chars().next().unwrap_or('B').to_ascii_uppercase();
    let rest = name.get(1..).unwrap_or_default().to_ascii_lowercase();
    let is_known = ["", "b", "ib"].contains(&&*rest)
        || ["byte", "bytes", "bit", "bits"].iter().any(|end| name.to_ascii_lowercase().ends_with(end));
    UNITS.find(letter).filter(|_| is_known).ok_or_else(|| mismatch("a unit such as MB", &name.into()))
}

fn file_size(call: &Call) -> Outcome {
    let (size, is_binary) = (number_of(call.value)?, call.flag_or("binary", false));
    let base: f64 = if is_binary { 1024.0 } else { 1000.0 };
    let unit = fitting_unit(size, base);
    let (scaled, letter) = (size / base.powi(unit as i32), &UNITS[unit..=unit]);
    Ok(Value::from(match unit {
        0 if size == 1.0 => "1 Byte".to_owned(),
        0 => format!("{} Bytes", size as i64),
        _ if is_binary => format!("{scaled:.1} {letter}iB"),
        1 => format!("{scaled:.1} kB"),
        _ => format!("{scaled:.1} {letter}B"),
    }))
}

fn human_readable(call: &Call) -> Outcome {
    let size = number_of(call.value)?;
    let unit = call.get("unit").map_or(Ok(fitting_unit(size, 1024.0)), |_| unit_named(&call.text("unit")?))?;
    let name = match (unit, call.flag_or("isbits", false)) {
        (0, false) => "Bytes".to_owned(),
        (0, true) => "bits".to_owned(),
        (_, is_bits) => format!("{}{}", &UNITS[unit..=unit], if is_bits { 'b' } else { 'B' }),
    };
    Ok(format!("{:.2} {name}", size / 1024_f64.powi(unit as i32)).into())
}

fn human_to_bytes(call: &Call) -> Outcome {
    let (text, default_unit) = (call.input()?, call.text_or("default_unit", "B")?);
    let (number, unit) = text.trim().split_at(text.trim().find(char::is_alphabetic).unwrap_or(text.trim().len()));
    let unit = unit_named(if unit.is_empty() { &default_unit } else { unit })?;
    let bytes = (number_of(&number.into())? * 1024_f64.powi(unit as i32)).round_ties_even();
    if (0.0..u64::MAX as f64).contains(&bytes) {
        Ok((bytes as u64).into())
    } else {
        Err(mismatch("a size", call.value))
    }
}

/// A new leader expands a job's templates again, and must get the same text. So there is no choice without a seed.
fn seed(call: &Call) -> Result<Vec<u8>, Error> {
    match call.get("seed") {
        Some(_) => Ok(Sha256::digest(&*call.text("seed")?).to_vec()),
        None => Err(invalid("a template must give the same text each time, so name a seed, as in seed=host.name")),
    }
}

/// A digest stays the same in every release, which a generator from a library does not promise.
fn draw(seed: &[u8], index: u64) -> u64 {
    let digest = Sha256::new().chain_update(seed).chain_update(index.to_be_bytes()).finalize();
    digest.iter().take(8).fold(0, |number, byte| number << 8 | u64::from(*byte))
}

/// An item of a list, or a number below the value.
fn random(call: &Call) -> Outcome {
    let number = draw(&seed(call)?, 0);
    let nothing = || invalid("there is nothing to choose from");
    if is_list(call.value) {
        let items = items_of(call.value)?;
        return number.checked_rem(items.len() as u64).map(|index| items[index as usize].clone()).ok_or_else(nothing);
    }
    let (start, end) = (i128::from(call.integer("start")?.unwrap_or(0)), i128::from(integer_of(call.value)?));
    let step = i128::from(call.integer("step")?.unwrap_or(1));
    if step < 1 || end <= start {
        return Err(nothing());
    }
    Ok(((start + i128::from(number) % ((end - start + step - 1) / step) * step) as i64).into())
}

/// Writes a time in UTC. The value is the format, and the argument is Unix seconds or text such as `event.time`.
fn format_time(call: &Call) -> Outcome {
    let format = call.input()?;
    if format.len() > MAX_TIME_FORMAT {
        return Err(invalid(format!("the limit of a time's format is {MAX_TIME_FORMAT} bytes")));
    }
    let given =
        call.get("second").ok_or_else(|| invalid("a template has no clock, so name a time, such as event.time"))?;
    let time = match number_of(given) {
        Ok(seconds) => jiff::Timestamp::from_second(seconds as i64).ok(),
        Err(_) => given.as_str().and_then(|text| text.parse().ok()),
    };
    let time = time.ok_or_else(|| mismatch("a time", given))?.to_zoned_datetime(TimeZone::UTC);
    call.charge(format.len() as u64)?;
    jiff::fmt::strtime::format(format.as_bytes(), &time).map(Value::from).map_err(|error| invalid(error.to_string()))
}
