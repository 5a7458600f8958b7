//! Compiles a template, and routes its comparisons, its calls and the values that it builds through our own checks.
//!
//! minijinja has no hook for these, so this edits the compiled instructions.

use std::collections::BTreeSet;

use minijinja::machinery::{self, CodeGenerator, Instruction, Instructions};
use minijinja::{AutoEscape, Environment, Error, Value};

use super::compare::CHAINED;
use super::namespace::ASSIGN;
use super::nesting::Nesting;
use super::rewrite::{OPAQUE, Rewriter};
use super::weight::{BUILT, BYTES_PER_VALUE, STORED};
use super::{Meter, TEXT, price, probe, tally};

/// Tells the engine to look a filter or test up by its name.
const UNCACHED: u8 = !0;
/// Stands for the target of a jump over one instruction, until the instructions have their places.
const OVER_NEXT: u32 = !0;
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
        let (mut paths, mut unknown) = Default::default();
        // Both trees are dropped inside, while the stack is still large.
        let code = stacker::maybe_grow(nesting.stack(), nesting.stack(), || {
            Code::try_new(source.to_owned(), |source| {
                let code;
                (code, paths) = generate(source, form, meter)?;
                unknown = unknown_name(&code);
                Ok::<_, Fault>(guarded(&code))
            })
        })?;
        let builds = instructions(code.borrow_dependent()).any(|(_, instruction)| {
            use Instruction::{ApplyFilter, CallMethod, CallObject};
            matches!(instruction, ApplyFilter(BUILT | probe::VIEW, ..) | CallMethod(..) | CallObject(_))
        });
        Ok(Program { length: instructions(code.borrow_dependent()).count(), code, paths, unknown, builds })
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

fn unknown_name(code: &Instructions<'_>) -> Option<String> {
    let (mut state, mut known) = (TEXT.empty_state(), BTreeSet::new());
    instructions(code).find_map(|(_, instruction)| {
        let (what, name) = match instruction {
            Instruction::ApplyFilter(name, ..) if !name.starts_with('<') => ("filter", *name),
            Instruction::PerformTest(name, ..) => ("test", *name),
            _ => return None,
        };
        let is_unknown = known.insert((what, name)) && !state.perform_test(what, &[name.into()]).unwrap_or(false);
        is_unknown.then(|| format!("there is no {what} `{name}`"))
    })
}

fn instructions<'c, 'a>(code: &'c Instructions<'a>) -> impl Iterator<Item = (u32, &'c Instruction<'a>)> {
    (0..).map_while(|index| Some((index, code.get(index)?)))
}

fn guarded<'a>(old: &Instructions<'a>) -> Instructions<'a> {
    use Instruction::*;
    let mut code = Instructions::new(old.name(), old.source());
    // Where each old instruction now begins, and lastly where the code ends.
    let (mut moved, mut length) = (vec![0], 0);
    for (index, instruction) in instructions(old) {
        for new in guard(instruction.clone()) {
            length = 1 + match old.get_span(index) {
                Some(span) => code.add_with_span(new, span),
                None => code.add_with_line(new, old.get_line(index).unwrap_or(1) as u16),
            };
        }
        moved.push(length);
    }
    for index in 0..length {
        if let Some(
            Jump(to)
            | JumpIfFalse(to)
            | JumpIfFalseOrPop(to)
            | JumpIfTrueOrPop(to)
            | Iterate(to)
            | BuildMacro(_, to, _),
        ) = code.get_mut(index)
        {
            *to = if *to == OVER_NEXT { index + 2 } else { moved.get(*to as usize).copied().unwrap_or(*to) };
        }
    }
    code
}

/// What takes the place of one instruction.
fn guard(old: Instruction<'_>) -> Vec<Instruction<'_>> {
    use Instruction::*;
    let test = |name, arguments| PerformTest(name, Some(arguments), UNCACHED);
    let filter = |name| ApplyFilter(name, Some(1), UNCACHED);
    let mut new = match old {
        Lookup(name)
        | StoreLocal(name)
        | GetAttr(name)
        | Enclose(name)
        | CallFunction(name, _)
        | CallMethod(name, _)
            if name.len() >= BYTES_PER_VALUE =>
        {
            vec![LoadConst(name.into()), test(probe::NAME, 1), DiscardTop]
        }
        _ => Vec::new(),
    };
    new.extend(match old {
        Eq => vec![test("eq", 2)],
        Ne => vec![test("ne", 2)],
        Lt => vec![test("lt", 2)],
        Lte => vec![test("le", 2)],
        Gt => vec![test("gt", 2)],
        Gte => vec![test("ge", 2)],
        In => vec![test("in", 2)],
        // The type of the operator is private, and only its name can be had.
        CompareAndPreserve(operator) => {
            let name = format!("{operator:?}").to_ascii_lowercase();
            vec![LoadConst(name.into()), ApplyFilter(CHAINED, Some(3), UNCACHED), UnpackList(2)]
        }
        SetAttr(name) => vec![Swap, filter(STORED), Swap, LoadConst(name.into()), test(ASSIGN, 3), DiscardTop],
        ApplyFilter(OPAQUE, ..) => Vec::new(),
        ApplyFilter(name, ..) if probe::OF_OPERANDS.contains(&name) => vec![DupTop, test(name, 1), DiscardTop],
        ApplyFilter(name, count, id) => vec![ApplyFilter(price::filter(name), count, id), filter(BUILT)],
        PerformTest(name, count, id) => vec![PerformTest(price::test(name), count, id)],
        BuildList(_) | BuildTuple(_) | BuildMap(_) | Add | Mul | CallFunction(..) => vec![old, filter(BUILT)],
        CallMethod(..) | CallObject(_) => vec![old, DupTop, test(probe::RETURNED, 1), DiscardTop],
        Slice => vec![old, DupTop, test(probe::VIEW, 1), JumpIfFalse(OVER_NEXT), filter(probe::VIEW)],
        // It copies the names of the macro's arguments, which are on top of the stack.
        BuildMacro(..) => vec![DupTop, test(probe::READ, 1), DiscardTop, old],
        PushWith | Iterate(_) => vec![test(probe::TICK, 0), DiscardTop, old],
        _ => vec![old],
    });
    new
}

impl From<Error> for Fault {
    fn from(error: Error) -> Fault {
        Fault::Engine(error)
    }
}
