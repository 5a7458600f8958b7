//! Compiles a template through the three passes, and runs the result.

use std::collections::BTreeSet;

use minijinja::machinery::{self, CodeGenerator, Instructions};
use minijinja::{AutoEscape, Environment, Error, Value};

use super::callees::Findings;
use super::instrument::instrument;
use super::nesting::Nesting;
use super::position::Position;
use super::rewrite::{Options, Rewriter};
use super::trust::{CallerText, Site, Taints};
use super::{Meter, TEXT_ENV, usage};

/// The meter's units for compiling any template, and for each token of it.
const COMPILE_COST: u64 = 60;
const TOKEN_COST: u64 = 12;
/// The engine reserves about this much for any program, and an instruction takes about this much with its place.
const BASE_BYTES: usize = 13 << 10;
const INSTRUCTION_BYTES: usize = 128;
/// How many times as deep the tree of a guarded template can be, with the filters that trace each operand.
const GUARDED_DEPTH: usize = 3;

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
    /// Text whose untrusted values are set aside, for [`trust`](super::trust) to judge.
    Guarded,
    /// The same, where some of the inputs come from a runbook's caller.
    GuardedForCaller,
    /// Text that is a target in a rule.
    Target,
    Expression,
    /// An expression of which only the truth matters.
    Condition,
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
    pub survey: Survey,
    /// Whether it can make a list or map. If not, its value is a part of its context.
    pub builds_containers: bool,
}

/// What `rewrite` has learned of a template.
#[derive(Default)]
pub struct Survey {
    /// The variables that it reads without having set them, such as `inputs.version`, sorted.
    pub paths: BTreeSet<String>,
    pub callees: Findings,
    /// Where it inserts values that may be untrusted, if it is guarded.
    pub sites: Vec<Site>,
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

impl SourceKind {
    pub const COUNT: usize = SourceKind::Condition as usize + 1;

    pub fn is_guarded(self) -> bool {
        matches!(self, SourceKind::Guarded | SourceKind::GuardedForCaller)
    }

    fn is_expression(self) -> bool {
        matches!(self, SourceKind::Expression | SourceKind::Condition)
    }
}

impl Program {
    pub fn compile(
        source: &str,
        kind: SourceKind,
        caller: &CallerText,
        meter: &Meter,
    ) -> Result<Program, CompileError> {
        meter.charge(COMPILE_COST + source.len() as u64 / 16);
        let nesting =
            Nesting::of(source, kind.is_expression(), TEXT_ENV.syntax().clone()).map_err(CompileError::Limit)?;
        meter.charge(TOKEN_COST * nesting.tokens as u64);
        let (mut survey, mut length, mut builds_containers) = Default::default();
        // Dropping a syntax tree recurses as deeply as parsing it, so both the parsed and the rewritten tree are
        // dropped inside this call, on the larger stack.
        let stack = nesting.stack() * if kind.is_guarded() { GUARDED_DEPTH } else { 1 };
        let code = stacker::maybe_grow(stack, stack, || {
            Code::try_new(source.to_owned(), |source| {
                let original;
                (original, survey) = generate(source, kind, caller, nesting.tokens, meter)?;
                let instrumented = instrument(&original)?;
                length = instrumented.length as usize;
                builds_containers = instrumented.builds_containers;
                Ok::<_, CompileError>(instrumented.code)
            })
        })?;
        Ok(Program { code, length, survey, builds_containers })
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
        BASE_BYTES + INSTRUCTION_BYTES * self.length + 2 * self.code.borrow_owner().len()
    }
}

fn generate<'a>(
    source: &'a str,
    kind: SourceKind,
    caller: &CallerText,
    tokens: usize,
    meter: &Meter,
) -> Result<(Instructions<'a>, Survey), CompileError> {
    let mut generator = CodeGenerator::new("template", source);
    let is_target = kind == SourceKind::Target;
    let check = |rewriter: &mut Rewriter<'_>| match rewriter.exceeded_limit.take() {
        Some(limit) => Err(CompileError::Limit(limit)),
        None => {
            meter.charge(rewriter.work);
            Ok(())
        }
    };
    let mut rewriter = Rewriter::new(Options { is_target, source, ..Default::default() });
    if kind.is_expression() {
        let position = if kind == SourceKind::Condition { Position::Condition } else { Position::Value };
        let tree = rewriter.operand(&machinery::parse_expr(source)?, position);
        check(&mut rewriter)?;
        generator.compile_expr(&tree);
    } else {
        let parsed = machinery::parse(source, "template", TEXT_ENV.syntax().clone())?;
        let mut tree = rewriter.statement(&parsed);
        check(&mut rewriter)?;
        // Few templates need a second pass, with what the first has found.
        let flags = std::mem::take(&mut rewriter.flags).finish();
        let taints = kind.is_guarded().then(|| Taints::of(&parsed, caller));
        if !flags.conditions.is_empty() || !flags.paired.is_empty() || taints.is_some() {
            let passes = 1 + u64::from(!flags.paired.is_empty()) + 2 * u64::from(taints.is_some());
            meter.charge(passes * TOKEN_COST / 2 * tokens as u64);
            rewriter = Rewriter::new(Options { flags, taints, is_target, source });
            tree = rewriter.statement(&parsed);
            check(&mut rewriter)?;
        }
        generator.compile_stmt(&tree);
    }
    let survey = Survey { paths: rewriter.paths, callees: rewriter.callees.finish(), sites: rewriter.sites };
    Ok((generator.finish().0, survey))
}

impl From<Error> for CompileError {
    fn from(error: Error) -> CompileError {
        CompileError::Engine(error)
    }
}
