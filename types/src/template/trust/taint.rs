//! Finds the expressions of a template that may hold text from an event, a host or a runbook's caller.
//!
//! The analysis follows values and not branches: `'a' if event.data.x else 'b'` and `inputs.table[event.data.key]` are
//! the author's own text. It tells variables apart by name alone, so where it errs, it errs towards distrust.

#![deny(clippy::wildcard_enum_match_arm, clippy::match_wildcard_for_single_variants)]

use std::collections::{BTreeMap, BTreeSet, HashMap};

use minijinja::machinery::ast::{BinOpKind, Call, CallArg, CallType, Expr, Filter, ForLoop, Macro, Stmt, UnaryOpKind};

use super::{CallerText, Sources, Taint};
use crate::template::callees::text_argument;
use crate::template::library::short_name;

/// The passes over a template after which every variable is distrusted, if their taints are still growing.
const MAX_PASSES: usize = 5;

/// Stands for the arguments of every macro and recursive loop.
const ARGUMENTS: &str = "<arguments>";
/// A namespace can have several names, so what is stored in any of them taints the function that makes them all.
const NAMESPACES: &str = "namespace";

/// Filters whose result holds none of their value's text.
const OPAQUE_FILTERS: &str = "bool checksum count extract hash length md5 sha1 ternary to_uuid wordcount";
/// Those of which that is true too, but whose result is still the number that the text said.
const NUMERIC_FILTERS: &str = "abs float int round";
/// Filters that leave a quoted word whole.
const WHOLE_FILTERS: &str =
    "d default first flatten format join last list mandatory reject select sort string trim unique";

/// The taints of one template's variables.
#[derive(Default)]
pub struct Taints<'a> {
    /// The inputs whose values are a caller's, and whether the loop item is too.
    callers_inputs: BTreeSet<String>,
    is_callers_item: bool,
    variables: BTreeMap<&'a str, Taint>,
    macros: BTreeSet<&'a str>,
    /// What every variable is taken to hold.
    floor: Taint,
    has_grown: bool,
    /// For each name, how many enclosing loops use it for their items. There it does not mean the job's own value.
    shadowed: BTreeMap<&'a str, usize>,
    /// The text of the block to which a chain of filters is being applied.
    captured: Taint,
    /// The taint of each statement and expression, by its address in the tree.
    nodes: HashMap<usize, Taint>,
}

impl<'a> Taints<'a> {
    /// Analyses a template whose depth `rewrite` has checked.
    pub(crate) fn of(template: &Stmt<'a>, caller: &CallerText) -> Taints<'a> {
        let mut taints =
            Taints { callers_inputs: caller.inputs(), is_callers_item: caller.has_item, ..Taints::default() };
        for _ in 0..MAX_PASSES {
            taints.has_grown = false;
            taints.statement(template);
            if !taints.has_grown {
                return taints;
            }
        }
        taints.floor = taints.any();
        taints.statement(template);
        taints
    }

    /// The taint of an expression of the analysed tree, or of what one of its statements writes.
    pub fn of_node<T>(&self, node: &T) -> Taint {
        self.nodes.get(&key(node)).copied().unwrap_or_else(|| self.any())
    }

    /// Text from every source that this template can have.
    fn any(&self) -> Taint {
        let caller = if self.callers_inputs.is_empty() { 0 } else { Sources::CALLER.0 };
        Taint::raw(Sources(Sources::EVENT.0 | Sources::HOST.0 | Sources::ITEM.0 | caller))
    }

    fn statement(&mut self, statement: &Stmt<'a>) -> Taint {
        let taint = self.written(statement);
        self.nodes.insert(key(statement), taint);
        taint
    }

    fn expression(&mut self, expr: &Expr<'a>) -> Taint {
        let taint = self.value(expr);
        self.nodes.insert(key(expr), taint);
        taint
    }

    fn written(&mut self, statement: &Stmt<'a>) -> Taint {
        match statement {
            Stmt::Template(template) => return self.block(&template.children),
            Stmt::EmitExpr(emit) => return self.expression(&emit.expr),
            Stmt::IfCond(branch) => {
                self.expression(&branch.expr);
                return self.block(&branch.true_body) | self.block(&branch.false_body);
            }
            Stmt::ForLoop(for_loop) => return self.for_loop(for_loop),
            Stmt::WithBlock(with) => {
                for (target, value) in &with.assignments {
                    let taint = self.expression(value);
                    self.assign(target, taint);
                }
                return self.block(&with.body);
            }
            Stmt::AutoEscape(escape) => {
                self.expression(&escape.enabled);
                return self.block(&escape.body);
            }
            Stmt::FilterBlock(filtered) => return self.filtered(&filtered.body, Some(&filtered.filter)),
            Stmt::CallBlock(block) => {
                self.define("caller", &block.macro_decl);
                return self.call(&block.call);
            }
            Stmt::Set(set) => {
                let taint = self.expression(&set.expr);
                self.assign(&set.target, taint);
            }
            Stmt::SetBlock(set) => {
                let taint = self.filtered(&set.body, set.filter.as_ref());
                self.assign(&set.target, taint);
            }
            Stmt::Macro(definition) => self.define(definition.name, definition),
            Stmt::Do(call) => _ = self.call(&call.call),
            Stmt::EmitRaw(_) | Stmt::Continue(_) | Stmt::Break(_) => {}
        }
        Taint::NONE
    }

    /// Every operand is visited, even one whose taint does not matter, because it may pass an argument to a macro.
    fn value(&mut self, expr: &Expr<'a>) -> Taint {
        match expr {
            Expr::Const(_) => Taint::NONE,
            Expr::Var(_) | Expr::GetAttr(_) | Expr::GetItem(_) => self.path(expr),
            Expr::Slice(slice) => {
                self.all([&slice.start, &slice.stop, &slice.step].into_iter().flatten());
                self.expression(&slice.expr).unquoted()
            }
            Expr::UnaryOp(unary) if matches!(unary.op, UnaryOpKind::Neg) => self.expression(&unary.expr).numeric(),
            Expr::UnaryOp(unary) => self.without_text([&unary.expr]),
            Expr::BinOp(binary) => {
                use BinOpKind as Op;
                let (left, right) = (self.expression(&binary.left), self.expression(&binary.right));
                match binary.op {
                    Op::Concat | Op::Add | Op::Mul | Op::Rem | Op::ScOr => left | right,
                    Op::ScAnd => right,
                    Op::Eq | Op::Ne | Op::Lt | Op::Lte | Op::Gt | Op::Gte | Op::In => Taint::NONE,
                    Op::Sub | Op::Div | Op::FloorDiv | Op::Pow => (left | right).numeric(),
                }
            }
            Expr::Compare(chain) => self.without_text(chain.ops.iter().map(|link| &link.expr).chain([&chain.expr])),
            Expr::IfExpr(choice) => {
                self.expression(&choice.test_expr);
                self.expression(&choice.true_expr) | self.all(&choice.false_expr)
            }
            Expr::Filter(filter) => self.filter(filter),
            Expr::Test(test) => self.without_text(test.args.iter().map(argument).chain([&test.expr])),
            Expr::Call(call) => self.call(call),
            Expr::List(list) => self.all(&list.items),
            Expr::Tuple(tuple) => self.all(&tuple.items),
            Expr::Map(map) => self.all(&map.keys) | self.all(&map.values),
        }
    }

    /// Must surround the visit of a loop's body. `target` is what the loop calls its items.
    fn enter_loop(&mut self, target: &Expr<'a>) {
        if let Expr::Var(name) = target {
            *self.shadowed.entry(name.id).or_default() += 1;
        }
    }

    fn leave_loop(&mut self, target: &Expr<'a>) {
        if let Expr::Var(name) = target {
            *self.shadowed.entry(name.id).or_default() -= 1;
        }
    }

    fn for_loop(&mut self, for_loop: &ForLoop<'a>) -> Taint {
        let passed = if for_loop.recursive { self.variable(ARGUMENTS) } else { Taint::NONE };
        let items = self.expression(&for_loop.iter) | passed;
        self.assign(&for_loop.target, items);
        self.enter_loop(&for_loop.target);
        self.all(&for_loop.filter_expr);
        let written = self.block(&for_loop.body);
        self.leave_loop(&for_loop.target);
        written | self.block(&for_loop.else_body)
    }

    fn block(&mut self, body: &[Stmt<'a>]) -> Taint {
        let mut written = Taint::NONE;
        for statement in body {
            written |= self.statement(statement);
        }
        written
    }

    fn filtered(&mut self, body: &[Stmt<'a>], filter: Option<&Expr<'a>>) -> Taint {
        self.captured = self.block(body);
        filter.map_or(self.captured, |filter| self.expression(filter))
    }

    fn define(&mut self, name: &'a str, definition: &Macro<'a>) {
        let passed = self.variable(ARGUMENTS) | self.all(&definition.defaults);
        definition.args.iter().for_each(|parameter| self.assign(parameter, passed));
        let written = self.block(&definition.body);
        self.add(name, written);
        self.macros.insert(name);
    }

    /// A value with the attributes and subscripts that follow it.
    fn path(&mut self, mut expr: &Expr<'a>) -> Taint {
        // The keys, last first. One that is computed is empty.
        let mut keys = Vec::new();
        loop {
            if let Expr::GetAttr(link) = expr {
                keys.push(link.name);
                expr = &link.expr;
            } else if let Expr::GetItem(link) = expr {
                self.expression(&link.subscript_expr);
                let key = if let Expr::Const(key) = &link.subscript_expr { key.value.as_str() } else { None };
                keys.push(key.unwrap_or_default());
                expr = &link.expr;
            } else {
                break;
            }
        }
        let Expr::Var(root) = expr else { return self.expression(expr) };
        let own = match (root.id, &keys[..]) {
            _ if self.shadowed.get(root.id).is_some_and(|loops| *loops > 0) => Sources::default(),
            ("event", [.., "seq" | "time" | "source"])
            | ("host", [.., "name" | "labels"])
            | ("steps", [.., "state" | "exit_code" | "changed", _]) => Sources::default(),
            ("event", _) => Sources::EVENT,
            ("host" | "steps", _) => Sources::HOST,
            ("item", _) if self.is_callers_item => Sources::CALLER,
            ("item", _) => Sources::ITEM,
            // All the inputs, or one whose name is computed, may be any of the caller's.
            ("inputs", [] | [.., ""]) if !self.callers_inputs.is_empty() => Sources::CALLER,
            ("inputs", [.., name]) if self.callers_inputs.contains(*name) => Sources::CALLER,
            _ => Sources::default(),
        };
        Taint::raw(own) | self.variable(root.id)
    }

    fn filter(&mut self, filter: &Filter<'a>) -> Taint {
        let value = match &filter.expr {
            Some(value) => self.expression(value),
            None => self.captured,
        };
        let arguments = self.all(filter.args.iter().map(argument));
        let mapped = text_argument(&filter.args, 0).filter(|_| filter.name == "map");
        let name = short_name(mapped.unwrap_or(filter.name));
        let is_among = |names: &str| names.split(' ').any(|known| known == name);
        match name {
            "safe" => Taint::NONE,
            "quote" => Taint { raw: Sources::default(), quoted: value.all() },
            _ if is_among(OPAQUE_FILTERS) => arguments,
            _ if is_among(NUMERIC_FILTERS) => value.numeric() | arguments,
            _ if is_among(WHOLE_FILTERS) => value | arguments,
            _ => (value | arguments).unquoted(),
        }
    }

    fn call(&mut self, call: &Call<'a>) -> Taint {
        let first = self.all(call.args.iter().take(1).map(argument));
        let others = self.all(call.args.iter().skip(1).map(argument));
        let passed = first | others;
        let (value, name) = match call.identify_call() {
            CallType::Method(value, name) => (value, name),
            CallType::Function("range") => return passed.numeric(),
            // A macro's own taint covers whatever it writes of its arguments.
            CallType::Function(name) if self.macros.contains(name) => {
                self.add(ARGUMENTS, passed);
                return self.variable(name);
            }
            CallType::Function(_) | CallType::Object(_) => {
                self.add(ARGUMENTS, passed);
                return self.expression(&call.expr) | passed;
            }
        };
        let value = self.expression(value);
        match name {
            "get" if matches!(call.args.first(), Some(CallArg::Pos(_))) => value | others,
            "format" | "join" | "items" | "values" => value | passed,
            // It may be a macro that is kept in a map.
            _ => {
                self.add(ARGUMENTS, passed);
                (value | passed).unquoted()
            }
        }
    }

    fn all<'e>(&mut self, expressions: impl IntoIterator<Item = &'e Expr<'a>>) -> Taint
    where
        'a: 'e,
    {
        let mut taint = Taint::NONE;
        for expr in expressions {
            taint |= self.expression(expr);
        }
        taint
    }

    /// Visits the operands of something that gives a number or a boolean.
    fn without_text<'e>(&mut self, operands: impl IntoIterator<Item = &'e Expr<'a>>) -> Taint
    where
        'a: 'e,
    {
        self.all(operands);
        Taint::NONE
    }

    fn assign(&mut self, target: &Expr<'a>, taint: Taint) {
        if let Expr::Var(name) = target {
            self.add(name.id, taint);
        } else if let Expr::List(targets) = target {
            targets.items.iter().for_each(|target| self.assign(target, taint));
        } else {
            self.add(NAMESPACES, taint);
        }
    }

    fn variable(&self, name: &str) -> Taint {
        self.variables.get(name).map_or(Taint::NONE, |taint| *taint | self.floor)
    }

    fn add(&mut self, name: &'a str, taint: Taint) {
        let known = self.variables.entry(name).or_default();
        self.has_grown |= *known | taint != *known;
        *known |= taint;
    }
}

/// A statement and an expression are never at one address, since each keeps its parts in a box.
fn key<T>(node: &T) -> usize {
    std::ptr::from_ref(node).addr()
}

fn argument<'e, 'a>(argument: &'e CallArg<'a>) -> &'e Expr<'a> {
    let (CallArg::Pos(expr) | CallArg::Kwarg(_, expr) | CallArg::PosSplat(expr) | CallArg::KwargSplat(expr)) = argument;
    expr
}
