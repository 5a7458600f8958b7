//! The small languages that users type: names, targets, durations, sizes, windows, cadences and batches.
//!
//! Every parser trims stray spaces, states its limits as constants, and fails with a [`SyntaxError`].

pub mod batch;
pub mod cadence;
pub mod duration;
mod error;
pub mod glob;
pub mod names;
mod number;
pub mod size;
pub mod target;
pub mod window;
mod zone;

pub use batch::{Amount, Batches};
pub use cadence::Cadence;
pub use duration::{format_age, format_duration, parse_duration};
pub use error::SyntaxError;
pub use glob::TagPattern;
pub use names::{
    HostName, MAX_NAME, check_label, check_lock_name, check_name, check_user_name, is_login_name, parse_label,
};
pub use size::{format_size, parse_size};
pub use target::{Candidate, Target, expand_lists, names_from_list};
pub use window::{Window, next_allowed};

/// Properties run from a fixed seed, so that a failure repeats on every machine.
#[cfg(test)]
fn seeded(cases: u32) -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { cases, rng_seed: RngSeed::Fixed(7410), failure_persistence: None, ..Config::default() }
}

#[cfg(test)]
fn unix_ms(time: &str) -> i64 {
    time.parse::<jiff::Timestamp>().unwrap().as_millisecond()
}

#[cfg(test)]
#[track_caller]
fn assert_refused<T: std::fmt::Debug>(result: Result<T, SyntaxError>, expected: &str) {
    let message = result.unwrap_err().to_string();
    assert!(message.contains(expected), "expected {expected:?} in {message:?}");
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn hostile_text() -> impl Strategy<Value = String> {
        prop_oneof![
            ".{0,40}",
            "[ab1=!&|,()@*?. é\x1b\n]{0,24}",
            "[0-9.%, smhdKiB-]{0,30}",
            "(Mon|é|-|,| ){0,4}[0-9]{0,3}:[0-9]{0,3}[-– ]{0,2}[0-9:]{0,5}( .{0,8})?",
            "([0-9*/,LW#?é-]{1,4} ){5,6}",
            "[a-z\x1b=]{300,600}",
        ]
    }

    proptest! {
        #![proptest_config(seeded(1500))]

        #[test]
        fn no_text_causes_a_panic_or_an_unprintable_message(text in hostile_text()) {
            let errors = [
                text.parse::<HostName>().err(),
                text.parse::<Target>().err(),
                text.parse::<TagPattern>().err(),
                text.parse::<Window>().err(),
                text.parse::<Amount>().err(),
                text.parse::<Batches>().err(),
                check_name("rule", &text).err(),
                check_lock_name(&text).err(),
                parse_label(&text).err(),
                parse_duration(&text).err(),
                parse_size(&text).err(),
                Cadence::cron(&text, None).err(),
                names_from_list(text.as_bytes()).err(),
                expand_lists(&text, |path| Err(path.to_owned())).err(),
            ];
            for message in errors.iter().flatten().map(ToString::to_string) {
                prop_assert!(message.len() < 1500 && !message.contains(char::is_control), "{message:?}");
            }
        }
    }
}
