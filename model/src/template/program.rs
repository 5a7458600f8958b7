//! Compiles a template through the three passes, and runs the result.

use std::collections::BTreeSet;

use minijinja::machinery::{self, CodeGenerator, Instructions};
use minijinja::{AutoEscape, Environment, Error, Value};

use super::instrument::{Callee, instrument};
use super::nesting::Nesting;
use super::rewrite::Rewriter;
use super::{Meter, TEXT_ENV, usage};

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
pub enum SourceKind {
    Text,
    Expression,
}

/// A compiled template or expression, with all our checks in its instructions.
///
/// [`compile`](Self::compile) makes one, and it never changes afterwards, so any number of contexts can share it.
/// [`run`](Self::run) needs an environment from `environment`, since the instructions call the filters and tests
/// installed there. Both can panic inside the engine, so call them within `contain::catch`. After each run, even a
/// failed one, call `usage::take`, or its cost is charged to the next template on the thread.
pub struct Program {
    code: Code,
    length: usize,
    /// The variables that it reads without having set them, such as `inputs.version`, sorted.
    pub paths: BTreeSet<String>,
    /// A message about the first filter or test that does not exist. The engine notices one only when it runs that
    /// instruction, which is too late for the check of a file.
    pub unknown_callee: Option<String>,
    /// Whether it can make a list or map. If not, its value is a part of its context.
    pub builds_containers: bool,
}

pub enum CompileError {
    /// The template exceeds one of our limits, which this message names.
    Limit(String),
    Engine(Error),
}

pub struct Evaluation {
    pub text: String,
    /// The value, if the source was an expression.
    pub value: Option<Value>,
}

impl Program {
    pub fn compile(source: &str, kind: SourceKind, meter: &Meter) -> Result<Program, CompileError> {
        meter.charge(COMPILE_COST + source.len() as u64 / 16);
        let nesting = Nesting::of(source, kind == SourceKind::Expression, TEXT_ENV.syntax().clone())
            .map_err(CompileError::Limit)?;
        meter.charge(TOKEN_COST * nesting.tokens as u64);
        let (mut paths, mut unknown_callee, mut length, mut builds_containers) = Default::default();
        // Dropping a syntax tree recurses as deeply as parsing it, so both the parsed and the rewritten tree are
        // dropped inside this call, on the larger stack.
        let code = stacker::maybe_grow(nesting.stack(), nesting.stack(), || {
            Code::try_new(source.to_owned(), |source| {
                let original;
                (original, paths) = generate(source, kind, meter)?;
                let instrumented = instrument(&original)?;
                unknown_callee = find_unknown_callee(&instrumented.callees);
                length = instrumented.length as usize;
                builds_containers = instrumented.builds_containers;
                Ok::<_, CompileError>(instrumented.code)
            })
        })?;
        Ok(Program { code, length, paths, unknown_callee, builds_containers })
    }

    /// Runs the program with the variables in `root`, and leaves its cost in `usage`.
    pub fn run(&self, environment: &Environment<'_>, root: Value) -> Result<Evaluation, Error> {
        let code = self.code.borrow_dependent();
        let blocks = Default::default();
        let mut text = String::new();
        let mut out = machinery::make_string_output(&mut text);
        let (value, state) = machinery::eval(environment, code, root, &blocks, &mut out, AutoEscape::None)?;
        usage::charge_work(&state, 0)?;
        Ok(Evaluation { text, value })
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

fn generate<'a>(
    source: &'a str,
    kind: SourceKind,
    meter: &Meter,
) -> Result<(Instructions<'a>, BTreeSet<String>), CompileError> {
    let mut rewriter = Rewriter::default();
    let mut generator = CodeGenerator::new("template", source);
    let check = |rewriter: &mut Rewriter<'_>| match rewriter.exceeded_limit.take() {
        Some(limit) => Err(CompileError::Limit(limit)),
        None => {
            meter.charge(rewriter.work);
            Ok(())
        }
    };
    match kind {
        SourceKind::Text => {
            let tree = rewriter.statement(&machinery::parse(source, "template", TEXT_ENV.syntax().clone())?);
            check(&mut rewriter)?;
            generator.compile_stmt(&tree);
        }
        SourceKind::Expression => {
            let tree = rewriter.expression(&machinery::parse_expr(source)?);
            check(&mut rewriter)?;
            generator.compile_expr(&tree);
        }
    }
    Ok((generator.finish().0, rewriter.paths))
}

fn find_unknown_callee(callees: &[Callee<'_>]) -> Option<String> {
    let mut state = TEXT_ENV.empty_state();
    let mut known = BTreeSet::new();
    callees.iter().find_map(|callee| {
        let (what, name) = match *callee {
            Callee::Filter(name) => ("filter", name),
            Callee::Test(name) => ("test", name),
        };
        let is_unknown = known.insert(callee) && !state.perform_test(what, &[name.into()]).unwrap_or(false);
        is_unknown.then(|| format!("there is no {what} `{name}`"))
    })
}

impl From<Error> for CompileError {
    fn from(error: Error) -> CompileError {
        CompileError::Engine(error)
    }
}
