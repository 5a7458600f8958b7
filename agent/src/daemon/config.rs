//! Turns the settings of a TOML file into the flags that the command line and environment left out.

use std::error::Error;
use std::ffi::OsString;
use std::io::Read;
use std::path::{Path, PathBuf};

use clap::parser::ValueSource;
use clap::{Arg, ArgAction, ArgMatches, Command};
use toml::de::{DeTable, DeValue};

const MAX_BYTES: u64 = 1 << 20;

/// A configuration file cannot be used.
#[derive(Debug, thiserror::Error)]
#[error("{}{}: {problem}", file.display(), line.map(|line| format!(":{line}")).unwrap_or_default())]
pub struct ConfigError {
    file: PathBuf,
    line: Option<usize>,
    problem: String,
}

/// Returns `args` with a flag added for each setting of the file that `--config` names.
///
/// It applies to whichever subcommand `args` selects, if that has an argument `config`. Keys are that subcommand's
/// long flags, with `-` or `_`. A flag wins over its environment variable, and both win over the file.
pub fn with_config(command: Command, mut args: Vec<OsString>) -> Result<Vec<OsString>, ConfigError> {
    // Required flags may yet come from the file. Whatever else is wrong, the real parse will say.
    let mut lenient = command.ignore_errors(true);
    let Ok(matches) = lenient.try_get_matches_from_mut(&args) else { return Ok(args) };
    let (mut command, mut matches) = (&lenient, &matches);
    while let Some((name, inner)) = matches.subcommand()
        && let Some(subcommand) = command.find_subcommand(name)
    {
        (command, matches) = (subcommand, inner);
    }
    let Some(file) = matches.try_get_raw("config").ok().flatten().and_then(|mut values| values.next()) else {
        return Ok(args);
    };
    let text = read(file.as_ref()).map_err(|problem| ConfigError { file: file.into(), line: None, problem })?;
    let flags = flags(&text, command, matches).map_err(|(at, problem)| {
        let line = text.bytes().take(at).filter(|byte| *byte == b'\n').count() + 1;
        ConfigError { file: file.into(), line: Some(line), problem }
    })?;
    let end = args.iter().position(|arg| arg == "--").unwrap_or(args.len());
    args.splice(end..end, flags.into_iter().map(OsString::from));
    Ok(args)
}

fn read(file: &Path) -> Result<String, String> {
    let mut bytes = Vec::new();
    std::fs::File::open(file)
        .and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|error| format!("cannot read the configuration: {error}"))?;
    if bytes.len() as u64 > MAX_BYTES {
        return Err("a configuration file may have at most 1 MiB".into());
    }
    let text = String::from_utf8(bytes).map_err(|_| "it is not UTF-8 text; save it as UTF-8")?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

/// A failure carries its place in `text`.
fn flags(text: &str, command: &Command, given: &ArgMatches) -> Result<Vec<String>, (usize, String)> {
    let table = DeTable::parse(text).map_err(|error| {
        let problem = format!("{}; write each setting as key = \"value\"", error.message());
        (error.span().map_or(0, |span| span.start), problem)
    })?;
    let settable = || {
        let named = command.get_arguments().filter_map(|arg| Some((arg.get_long()?, arg)));
        named.filter(|(long, _)| !["config", "help", "version"].contains(long))
    };
    let (mut flags, mut seen) = (Vec::new(), Vec::new());
    for (key, value) in table.get_ref() {
        let (at, key) = (key.span().start, key.get_ref());
        let name = key.trim().to_ascii_lowercase().replace('_', "-");
        let Some((long, arg)) = settable().find(|(long, _)| *long == name) else {
            return Err((at, unknown_key(key, &name, settable().map(|(long, _)| long).collect())));
        };
        if seen.contains(&long) {
            return Err((at, format!("`{long}` is set twice; keep one")));
        }
        seen.push(long);
        let words = words(long, arg, value.get_ref()).map_err(|problem| (at, format!("`{long}`: {problem}")))?;
        if given.value_source(arg.get_id().as_str()).is_none_or(|source| source == ValueSource::DefaultValue) {
            flags.extend(words);
        }
    }
    Ok(flags)
}

fn unknown_key(key: &str, name: &str, known: Vec<&str>) -> String {
    let scored = known.iter().map(|long| (strsim::jaro_winkler(name, long), long));
    match scored.max_by(|a, b| a.0.total_cmp(&b.0)).filter(|(score, _)| *score > 0.8) {
        Some((_, meant)) => format!("unknown key {key:?}; did you mean `{meant}`?"),
        None => format!("unknown key {key:?}; the keys are {}", known.join(", ")),
    }
}

fn words(long: &str, arg: &Arg, value: &DeValue<'_>) -> Result<Vec<String>, String> {
    if !arg.get_action().takes_values() {
        let on = value.as_bool().ok_or("write true or false, without quotes")?;
        return Ok(on.then(|| format!("--{long}")).into_iter().collect());
    }
    let texts = match value {
        DeValue::Array(items) if matches!(arg.get_action(), ArgAction::Append) => {
            items.iter().map(|item| scalar(item.get_ref())).collect::<Result<_, _>>()?
        }
        other => vec![scalar(other)?],
    };
    texts.iter().map(|text| check(arg, text).map(|()| format!("--{long}={text}"))).collect()
}

fn scalar(value: &DeValue<'_>) -> Result<String, String> {
    match value {
        DeValue::String(text) => Ok(text.to_string()),
        DeValue::Integer(number) => Ok(number.to_string()),
        DeValue::Float(number) => Ok(number.to_string()),
        DeValue::Boolean(on) => Ok(on.to_string()),
        other => Err(format!("expected one text or number, found {}", other.type_str())),
    }
}

/// Tries the flag's own parser, so that a bad value is blamed on its line and not on the command line.
fn check(arg: &Arg, text: &str) -> Result<(), String> {
    let alone = Arg::new("value")
        .long("value")
        .action(ArgAction::Append)
        .ignore_case(arg.is_ignore_case_set())
        .value_delimiter(arg.get_value_delimiter())
        .value_parser(arg.get_value_parser().clone());
    let parsed = Command::new("check").arg(alone).try_get_matches_from(["check", &format!("--value={text}")]);
    parsed.map(drop).map_err(|error| match error.source() {
        Some(cause) => cause.to_string(),
        None => format!("{text:?} is not a value that it takes; see --help"),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn expand(file: &str, given: &[&str]) -> Result<Vec<String>, String> {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("d.toml");
        std::fs::write(&path, file).unwrap();
        let serve = Command::new("serve")
            .arg(Arg::new("config").long("config"))
            .arg(Arg::new("dir").long("dir").required(true))
            .arg(Arg::new("search").long("search").env("PATH"))
            .arg(Arg::new("quiet").long("quiet").action(ArgAction::SetTrue))
            .arg(Arg::new("peer").long("peer").action(ArgAction::Append).value_delimiter(','))
            .arg(Arg::new("max_jobs").long("max-jobs").default_value("1").value_parser(clap::value_parser!(u8)));
        let args = ["d", "serve", "--config", path.to_str().unwrap()];
        let args = args.iter().chain(given).map(OsString::from).collect();
        let all = with_config(Command::new("d").subcommand(serve), args).map_err(|error| error.to_string())?;
        Ok(all.into_iter().skip(4).map(|arg| arg.into_string().unwrap()).collect())
    }

    #[test]
    fn a_file_saved_on_windows_supplies_lists_numbers_and_switches() {
        let file = "\u{feff}dir = '/d'\r\nmax_jobs = 3\r\npeer = ['a', 'b,c']\r\nquiet = true\r\n";
        assert_eq!(expand(file, &[]).unwrap(), ["--dir=/d", "--max-jobs=3", "--peer=a", "--peer=b,c", "--quiet"]);
    }

    #[test]
    fn flags_and_the_environment_win_over_the_file() {
        assert_eq!(expand("peer = 'a'\nsearch = 'b'\n", &["--peer=z"]).unwrap(), ["--peer=z"]);
    }

    #[test]
    fn a_mistake_names_its_file_line_and_remedy() {
        for (file, expected) in [
            ("\npeers = 'a'", "d.toml:2: unknown key \"peers\"; did you mean `peer`?"),
            ("\n\nmax-jobs = 900", "d.toml:3: `max-jobs`: 900 is not in 0..=255"),
            ("dir = ['a']", "d.toml:1: `dir`: expected one text or number, found array"),
            ("max-jobs = 1\nmax_jobs = 2", "d.toml:2: `max-jobs` is set twice"),
            ("quiet = true\ndir = /d", "d.toml:2: "),
        ] {
            let message = expand(file, &[]).unwrap_err();
            assert!(message.contains(expected), "{message}");
        }
    }
}
