//! Adds our checks to the instructions that minijinja compiled.
//!
//! The engine has no hook for comparisons, for calls or for the values that a template builds, so this pass copies the
//! instructions and puts calls to our own filters and tests among them. The same calls cannot be added to the syntax
//! tree, where an expression can neither copy nor drop the top of the stack, without changing what templates cost.
//!
//! Both matches over `Instruction` name every variant and every field. An upgrade that adds one does not compile until
//! someone has decided whether it needs a check and whether it holds a jump target.

#![deny(clippy::wildcard_enum_match_arm, clippy::match_wildcard_for_single_variants)]

use minijinja::machinery::{Instruction, Instructions};
use minijinja::{Error, ErrorKind, Value};

use super::compare::{CHAINED, Operator};
use super::marker::Marker;
use super::namespace::ASSIGN;
use super::price;
use super::probe::{self, Probe};
use super::truth::CONDITION;
use super::weight::{BUILT, BYTES_PER_VALUE, STORED};

/// Tells the engine to look a filter or test up by its name, and not in the cache of those that it has already used.
const UNCACHED: u8 = !0;

/// A template's instructions with the checks added, and what the pass learned about them.
pub struct Instrumented<'a> {
    pub code: Instructions<'a>,
    /// The number of instructions in `code`.
    pub length: u32,
    /// Whether any instruction can make a list or a map.
    pub builds_containers: bool,
}

struct Instrumenter<'o, 'a> {
    original: &'o Instructions<'a>,
    /// The index of the original instruction that is being replaced. Its replacements take its place in the source.
    index: u32,
    /// The operator of the chained comparison that must come next, from the marker on its right operand.
    chain_operator: Option<Operator>,
    /// The indexes of the copied jumps, whose targets still refer to the original instructions.
    jumps: Vec<u32>,
    output: Instrumented<'a>,
}

/// Fails only if the engine compiled the tree in a way that this pass does not know.
pub fn instrument<'a>(original: &Instructions<'a>) -> Result<Instrumented<'a>, Error> {
    let code = Instructions::new(original.name(), original.source());
    let output = Instrumented { code, length: 0, builds_containers: false };
    let mut pass = Instrumenter { original, index: 0, chain_operator: None, jumps: Vec::new(), output };

    // Where the replacement of each original instruction begins. A last entry serves jumps to the end of the code.
    let mut new_indexes = vec![0];
    while let Some(instruction) = original.get(pass.index) {
        pass.replace(instruction)?;
        new_indexes.push(pass.output.length);
        pass.index += 1;
    }

    for index in pass.jumps {
        if let Some(target) = pass.output.code.get_mut(index).and_then(jump_target) {
            *target = *new_indexes.get(*target as usize).ok_or_else(|| unexpected("a jump out of the template"))?;
        }
    }
    Ok(pass.output)
}

impl<'a> Instrumenter<'_, 'a> {
    /// Emits what takes the place of one instruction.
    fn replace(&mut self, instruction: &Instruction<'a>) -> Result<(), Error> {
        // With a glob import, the name of a variant that an upgrade removes would become a pattern that binds anything.
        use Instruction as I;

        let chain_operator = self.chain_operator.take();
        match *instruction {
            I::Eq => self.test("eq", 2),
            I::Ne => self.test("ne", 2),
            I::Lt => self.test("lt", 2),
            I::Lte => self.test("le", 2),
            I::Gt => self.test("gt", 2),
            I::Gte => self.test("ge", 2),
            I::In => self.test("in", 2),
            // The type of this instruction's operator is private, so `rewrite` passes it on from the syntax tree.
            I::CompareAndPreserve(_) => {
                let operator = chain_operator.ok_or_else(|| unexpected("a chained comparison with no operator"))?;
                self.emit(I::LoadConst(Value::from_object(operator)));
                self.emit(I::ApplyFilter(CHAINED, Some(3), UNCACHED));
                self.emit(I::UnpackList(2));
            }

            I::ApplyFilter(name, arguments, cache_slot) => match Marker::from_name(name) {
                Some(Marker::NoFold) => {}
                Some(Marker::Condition) => self.test(CONDITION, 1),
                Some(Marker::ChainOperand(operator)) => self.chain_operator = Some(operator),
                Some(Marker::Probe(probe)) => self.probe(probe),
                // These are ours, and build no list or map that the template did not have.
                None if name.starts_with('<') => {
                    self.emit(I::ApplyFilter(name, arguments, cache_slot));
                }
                None => {
                    self.emit(I::ApplyFilter(price::filter_alias(name), arguments, cache_slot));
                    self.check_built();
                }
            },
            I::PerformTest(name, arguments, cache_slot) => {
                self.emit(I::PerformTest(price::test_alias(name), arguments, cache_slot));
            }

            I::Lookup(name) | I::StoreLocal(name) | I::GetAttr(name) | I::Enclose(name) => {
                self.charge_name(name);
                self.copy(instruction);
            }
            // The namespace is on top of the stack, and the value to store is below it.
            I::SetAttr(name) => {
                self.emit(I::Swap);
                self.filter(STORED);
                self.emit(I::Swap);
                self.emit(I::LoadConst(name.into()));
                self.test(ASSIGN, 3);
                self.emit(I::DiscardTop);
            }

            I::BuildList(_) | I::BuildTuple(_) | I::BuildMap(_) | I::Add | I::Mul => {
                self.copy(instruction);
                self.check_built();
            }
            I::CallFunction(name, _) => {
                self.charge_name(name);
                self.copy(instruction);
                self.check_built();
            }
            I::CallMethod(name, _) => {
                self.charge_name(name);
                self.copy(instruction);
                self.check_returned();
            }
            I::CallObject(_) => {
                self.copy(instruction);
                self.check_returned();
            }
            I::Slice => {
                self.copy(instruction);
                self.copy_if_view();
            }
            // It copies the names of the macro's arguments, which are on top of the stack.
            I::BuildMacro(_, _, _) => {
                self.probe(Probe::Traverse);
                self.copy(instruction);
            }
            I::PushWith | I::Iterate(_) => {
                self.test(probe::TICK, 0);
                self.emit(I::DiscardTop);
                self.copy(instruction);
            }

            // `rewrite` has put a probe on each operand of these that the engine would go through free of charge.
            I::GetItem | I::StringConcat | I::PushLoop(_) | I::FastRecurse | I::MergeKwargs(_) => {
                self.copy(instruction)
            }
            // The environment's formatter checks what is written.
            I::Emit => self.copy(instruction),
            // The engine's own fuel bounds these.
            I::EmitRaw(_)
            | I::LoadConst(_)
            | I::BuildKwargs(_)
            | I::UnpackList(_)
            | I::UnpackLists(_)
            | I::Sub
            | I::Div
            | I::IntDiv
            | I::Rem
            | I::Pow
            | I::Neg
            | I::Not
            | I::IsUndefined
            | I::Jump(_)
            | I::JumpIfFalse(_)
            | I::JumpIfFalseOrPop(_)
            | I::JumpIfTrueOrPop(_)
            | I::Return
            | I::PushDidNotIterate
            | I::PopFrame
            | I::PopLoopFrame
            | I::PushAutoEscape
            | I::PopAutoEscape
            | I::BeginCapture(_)
            | I::EndCapture
            | I::DupTop
            | I::DiscardTop
            | I::Swap
            | I::GetClosure => self.copy(instruction),
        }
        Ok(())
    }

    /// Charges for a long name before the engine looks it up.
    fn charge_name(&mut self, name: &str) {
        if name.len() >= BYTES_PER_VALUE {
            self.emit(Instruction::LoadConst(name.into()));
            self.test(probe::LONG_NAME, 1);
            self.emit(Instruction::DiscardTop);
        }
    }

    /// Bounds the new value on top of the stack.
    fn check_built(&mut self) {
        self.output.builds_containers = true;
        self.filter(BUILT);
    }

    /// Bounds the result of a call, which the callee may have built.
    fn check_returned(&mut self) {
        self.output.builds_containers = true;
        self.probe(Probe::Returned);
    }

    /// Replaces the slice on top of the stack with a copy, if it is a lazy view of another value.
    fn copy_if_view(&mut self) {
        self.output.builds_containers = true;
        self.emit(Instruction::DupTop);
        self.test(probe::VIEW, 1);
        let after_filter = self.output.length + 2;
        self.emit(Instruction::JumpIfFalse(after_filter));
        self.filter(probe::VIEW);
    }

    /// Charges for the value on top of the stack, and leaves it there.
    fn probe(&mut self, probe: Probe) {
        self.emit(Instruction::DupTop);
        self.test(probe.name(), 1);
        self.emit(Instruction::DiscardTop);
    }

    fn test(&mut self, name: &'a str, arguments: u16) {
        self.emit(Instruction::PerformTest(name, Some(arguments), UNCACHED));
    }

    fn filter(&mut self, name: &'a str) {
        self.emit(Instruction::ApplyFilter(name, Some(1), UNCACHED));
    }

    /// Emits an original instruction. If it is a jump, its target is corrected once every instruction has its index.
    fn copy(&mut self, instruction: &Instruction<'a>) {
        let mut instruction = instruction.clone();
        if jump_target(&mut instruction).is_some() {
            self.jumps.push(self.output.length);
        }
        self.emit(instruction);
    }

    fn emit(&mut self, instruction: Instruction<'a>) {
        let code = &mut self.output.code;
        let index = match self.original.get_span(self.index) {
            Some(span) => code.add_with_span(instruction, span),
            None => code.add_with_line(instruction, self.original.get_line(self.index).unwrap_or(1) as u16),
        };
        self.output.length = index + 1;
    }
}

/// The field of an instruction that holds the index of another, if it has one.
fn jump_target<'i>(instruction: &'i mut Instruction<'_>) -> Option<&'i mut u32> {
    use Instruction as I;

    match instruction {
        I::Jump(target)
        | I::JumpIfFalse(target)
        | I::JumpIfFalseOrPop(target)
        | I::JumpIfTrueOrPop(target)
        | I::Iterate(target)
        | I::BuildMacro(_, target, _) => Some(target),
        I::EmitRaw(_)
        | I::Emit
        | I::LoadConst(_)
        | I::Lookup(_)
        | I::StoreLocal(_)
        | I::GetAttr(_)
        | I::SetAttr(_)
        | I::GetItem
        | I::Slice
        | I::BuildMap(_)
        | I::BuildKwargs(_)
        | I::MergeKwargs(_)
        | I::BuildList(_)
        | I::BuildTuple(_)
        | I::UnpackList(_)
        | I::UnpackLists(_)
        | I::Add
        | I::Sub
        | I::Mul
        | I::Div
        | I::IntDiv
        | I::Rem
        | I::Pow
        | I::Neg
        | I::Not
        | I::StringConcat
        | I::Eq
        | I::Ne
        | I::Gt
        | I::Gte
        | I::Lt
        | I::Lte
        | I::In
        | I::CompareAndPreserve(_)
        | I::IsUndefined
        | I::ApplyFilter(_, _, _)
        | I::PerformTest(_, _, _)
        | I::CallFunction(_, _)
        | I::CallMethod(_, _)
        | I::CallObject(_)
        | I::FastRecurse
        | I::Return
        | I::PushLoop(_)
        | I::PushWith
        | I::PushDidNotIterate
        | I::PopFrame
        | I::PopLoopFrame
        | I::PushAutoEscape
        | I::PopAutoEscape
        | I::BeginCapture(_)
        | I::EndCapture
        | I::DupTop
        | I::DiscardTop
        | I::Swap
        | I::Enclose(_)
        | I::GetClosure => None,
    }
}

fn unexpected(what: &str) -> Error {
    Error::new(ErrorKind::InvalidOperation, format!("the template engine compiled {what}"))
}
