//! Checks and expands a template. The input is its text or, after a byte 0xff, the choices that generate one.

#![no_main]

#[path = "../../types/tests/templates/generate.rs"]
mod generate;
mod hook;

use std::sync::LazyLock;

use leasehand_model::limits::{MAX_RUN_BYTES, MAX_TEMPLATE_WORK};
use leasehand_model::template::{self, Context, NAMES};

static INPUTS: LazyLock<Context> = LazyLock::new(|| Context::default().with("inputs", &generate::inputs()));

libfuzzer_sys::fuzz_target!(init: hook::allow_caught_panics(), |data: &[u8]| {
    let source = match data {
        [0xff, choices @ ..] => {
            let mut choices = choices.iter();
            generate::template(&mut |bound| choices.next().map_or(0, |choice| usize::from(*choice) % bound))
        }
        text => String::from_utf8_lossy(text).into_owned(),
    };
    if std::env::var_os("SHOW_TEMPLATE").is_some() {
        eprintln!("{source}");
    }
    let meter = template::Meter::default();
    let context = INPUTS.renewed(&meter);
    if template::is_template(&source) {
        let _ = meter.check(&source, &NAMES);
        assert!(context.render(&source).unwrap_or_default().len() <= MAX_RUN_BYTES);
    } else {
        let _ = meter.check_condition(&source, &NAMES);
        let _ = context.evaluate(&source);
    }
    assert!(meter.take() <= 3 * MAX_TEMPLATE_WORK);
});
