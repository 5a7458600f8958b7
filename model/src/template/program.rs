//! Compiles a template, and routes its comparisons and the values that it builds through our own checks.
//!
//! minijinja has no hook for either, so this edits the compiled instructions.

use minijinja::machinery::{self, CodeGenerator, Instruction, Instructions};
use minijinja::{AutoEscape, Environment, Error, ErrorKind, Value};

use super::compare::CHAINED;
use super::weight::{BUILT, STORED};

/// Tells the engine to look a filter or test up by its name.
const UNCACHED: u8 = !0;

pub struct Program<'a> {
    environment: &'a Environment<'a>,
    code: Instructions<'a>,
}

pub struct Outcome {
    pub text: String,
    /// Of an expression.
    pub value: Option<Value>,
    pub fuel: u64,
}

impl<'a> Program<'a> {
    pub fn template(environment: &'a Environment<'a>, source: &'a str) -> Result<Program<'a>, Error> {
        let mut generator = CodeGenerator::new("template", source);
        generator.compile_stmt(&machinery::parse(source, "template", environment.syntax().clone())?);
        Ok(Program { environment, code: generator.finish().0 })
    }

    pub fn expression(environment: &'a Environment<'a>, source: &'a str) -> Result<Program<'a>, Error> {
        let mut generator = CodeGenerator::new("expression", source);
        generator.compile_expr(&machinery::parse_expr(source)?);
        Ok(Program { environment, code: generator.finish().0 })
    }

    /// The engine itself notices an unknown filter or test only when it gets there.
    pub fn check_names(&self) -> Result<(), Error> {
        let mut state = self.environment.empty_state();
        let mut known = std::collections::BTreeSet::new();
        for (_, instruction) in self.instructions() {
            let (what, name) = match instruction {
                Instruction::ApplyFilter(name, ..) => ("filter", *name),
                Instruction::PerformTest(name, ..) => ("test", *name),
                _ => continue,
            };
            if known.insert((what, name)) && !state.perform_test(what, &[name.into()])? {
                return Err(Error::new(ErrorKind::InvalidOperation, format!("there is no {what} `{name}`")));
            }
        }
        Ok(())
    }

    pub fn run(&self, root: Value) -> Result<Outcome, Error> {
        let (code, blocks, mut text) = (self.guarded(), Default::default(), String::new());
        let mut out = machinery::make_string_output(&mut text);
        let (value, state) = machinery::eval(self.environment, &code, root, &blocks, &mut out, AutoEscape::None)?;
        let fuel = state.fuel_levels().map_or(0, |(spent, _)| spent);
        Ok(Outcome { text, value, fuel })
    }

    fn instructions(&self) -> impl Iterator<Item = (u32, &Instruction<'a>)> {
        (0..).map_while(|index| Some((index, self.code.get(index)?)))
    }

    fn guarded(&self) -> Instructions<'a> {
        use Instruction::*;
        let mut code = Instructions::new(self.code.name(), self.code.source());
        // Where each old instruction now begins, and lastly where the code ends.
        let mut moved = vec![0];
        for (index, old) in self.instructions() {
            let mut last = 0;
            for new in guard(old.clone()) {
                last = match self.code.get_span(index) {
                    Some(span) => code.add_with_span(new, span),
                    None => code.add_with_line(new, self.code.get_line(index).unwrap_or(1) as u16),
                };
            }
            moved.push(last + 1);
        }
        for index in 0..moved[moved.len() - 1] {
            if let Some(
                Jump(to)
                | JumpIfFalse(to)
                | JumpIfFalseOrPop(to)
                | JumpIfTrueOrPop(to)
                | Iterate(to)
                | BuildMacro(_, to, _),
            ) = code.get_mut(index)
            {
                *to = moved.get(*to as usize).copied().unwrap_or(*to);
            }
        }
        code
    }
}

/// What takes the place of one instruction.
fn guard(old: Instruction<'_>) -> Vec<Instruction<'_>> {
    use Instruction::*;
    let test = |name| vec![PerformTest(name, Some(2), UNCACHED)];
    match old {
        Eq => test("eq"),
        Ne => test("ne"),
        Lt => test("lt"),
        Lte => test("le"),
        Gt => test("gt"),
        Gte => test("ge"),
        In => test("in"),
        // The type of the operator is private, and only its name can be had.
        CompareAndPreserve(operator) => {
            let name = format!("{operator:?}").to_ascii_lowercase();
            vec![LoadConst(name.into()), ApplyFilter(CHAINED, Some(3), UNCACHED), UnpackList(2)]
        }
        SetAttr(_) => vec![Swap, ApplyFilter(STORED, Some(1), UNCACHED), Swap, old],
        BuildList(_) | BuildTuple(_) | BuildMap(_) | Add | Mul | ApplyFilter(..) | CallFunction(..) => {
            vec![old, ApplyFilter(BUILT, Some(1), UNCACHED)]
        }
        _ => vec![old],
    }
}
