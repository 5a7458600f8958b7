//! Compiles a template through the three passes, and runs the result.

use std::collections::BTreeSet;

use minijinja::machinery::{self, CodeGenerator, Instructions};
use minijinja::{AutoEscape, Environment, Error, Value};

use super::instrument::{Callee, instrument};
use super::nesting::Nesting;
use super::rewrite::Rewriter;
use super::{Meter, TEXT, tally};

/// The meter's units for compiling any template, and for each token of it.
const COMPILE_COST: u64 = 60;
const TOKEN_COST: u64 = 12;
/// The engine reserves about this much for any program, and an instruction takes about this much with its place.
const BASE_BYTES: usize = 13 << 10;
const INSTRUCTION_BYTES: usize = 128;

self_cell::self_cell! {
    /// Instructions, with the source that they point into.
    struct Code {
        owner: String,
        #[covariant]
        dependent: Instructions,
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Form {
    Text,
    Expression,
}

pub struct Program {
    code: Code,
    length: usize,
    /// What it reads and has not set, such as `inputs.version`, in order.
    pub paths: BTreeSet<String>,
    /// The first filter or test that does not exist. The engine itself notices one only when it gets there.
    pub unknown: Option<String>,
    /// Whether it can make a list or map. If not, its value is a part of its context.
    pub builds: bool,
}

pub enum Fault {
    /// The template passes one of our limits, which this names.
    Limit(String),
    Engine(Error),
}

pub struct Outcome {
    pub text: String,
    /// Of an expression.
    pub value: Option<Value>,
}

impl Program {
    pub fn compile(source: &str, form: Form, meter: &Meter) -> Result<Program, Fault> {
        meter.charge(COMPILE_COST + source.len() as u64 / 16);
        let nesting = Nesting::of(source, form == Form::Expression, TEXT.syntax().clone()).map_err(Fault::Limit)?;
        meter.charge(TOKEN_COST * nesting.tokens as u64);
        let (mut paths, mut unknown, mut length, mut builds) = Default::default();
        // Both trees are dropped inside, while the stack is still large.
        let code = stacker::maybe_grow(nesting.stack(), nesting.stack(), || {
            Code::try_new(source.to_owned(), |source| {
                let original;
                (original, paths) = generate(source, form, meter)?;
                let instrumented = instrument(&original)?;
                unknown = unknown_name(&instrumented.callees);
                length = instrumented.length as usize;
                builds = instrumented.builds;
                Ok::<_, Fault>(instrumented.code)
            })
        })?;
        Ok(Program { code, length, paths, unknown, builds })
    }

    /// What it costs is in the tally afterwards.
    pub fn run(&self, environment: &Environment<'_>, root: Value) -> Result<Outcome, Error> {
        let (code, blocks, mut text) = (self.code.borrow_dependent(), Default::default(), String::new());
        let mut out = machinery::make_string_output(&mut text);
        let (value, state) = machinery::eval(environment, code, root, &blocks, &mut out, AutoEscape::None)?;
        tally::spend(&state, 0)?;
        Ok(Outcome { text, value })
    }

    /// The count of its instructions.
    pub fn length(&self) -> usize {
        self.length
    }

    /// About how much memory it takes.
    pub fn bytes(&self) -> usize {
        BASE_BYTES + INSTRUCTION_BYTES * self.length + 3 * self.code.borrow_owner().len()
    }
}

fn generate<'a>(source: &'a str, form: Form, meter: &Meter) -> Result<(Instructions<'a>, BTreeSet<String>), Fault> {
    let (mut rewriter, mut generator) = (Rewriter::default(), CodeGenerator::new("template", source));
    let check = |rewriter: &mut Rewriter<'_>| match rewriter.excess.take() {
        Some(limit) => Err(Fault::Limit(limit)),
        None => {
            meter.charge(rewriter.work);
            Ok(())
        }
    };
    match form {
        Form::Text => {
            let tree = rewriter.statement(&machinery::parse(source, "template", TEXT.syntax().clone())?);
            check(&mut rewriter)?;
            generator.compile_stmt(&tree);
        }
        Form::Expression => {
            let tree = rewriter.expression(&machinery::parse_expr(source)?);
            check(&mut rewriter)?;
            generator.compile_expr(&tree);
        }
    }
    Ok((generator.finish().0, rewriter.paths))
}

fn unknown_name(callees: &[Callee<'_>]) -> Option<String> {
    let (mut state, mut known) = (TEXT.empty_state(), BTreeSet::new());
    callees.iter().find_map(|callee| {
        let (what, name) = match *callee {
            Callee::Filter(name) => ("filter", name),
            Callee::Test(name) => ("test", name),
        };
        let is_unknown = known.insert(callee) && !state.perform_test(what, &[name.into()]).unwrap_or(false);
        is_unknown.then(|| format!("there is no {what} `{name}`"))
    })
}

impl From<Error> for Fault {
    fn from(error: Error) -> Fault {
        Fault::Engine(error)
    }
}
