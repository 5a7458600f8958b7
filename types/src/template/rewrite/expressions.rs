//! Copies expressions, and folds those that are small constants.

use minijinja::machinery::ast::*;

use super::output::{Parent, percent_arguments};
use super::{Rewriter, constant, marked, probed, split_attributes, with_span_of};
use crate::template::marker::Marker;
use crate::template::position::Position;
use crate::template::probe::Probe;
use crate::template::weight::is_small;
use crate::template::{library, truth};

/// Filters whose result holds as a condition exactly if their value does.
const TRUTH_KEEPERS: [&str; 6] = ["capitalize", "lower", "string", "title", "trim", "upper"];

impl<'a> Rewriter<'a> {
    pub fn operand(&mut self, old: &Expr<'a>, position: Position<'a>) -> Expr<'a> {
        if !self.descend() {
            return Expr::Const(Spanned::new(Const { value: ().into() }, old.span()));
        }
        let parent = self.enter(old);
        let new = match old {
            Expr::Var(var) => {
                self.record_read(old);
                self.variable_read(var, position)
            }
            Expr::Const(old) => Expr::Const(with_span_of(old, Const { value: old.value.clone() })),
            Expr::GetAttr(_) => self.attributes(old, position),
            Expr::UnaryOp(old) => self.unary(old),
            Expr::BinOp(old) => self.binary(old, position),
            Expr::Compare(old) => self.comparison(old),
            Expr::IfExpr(old) => self.conditional(old, position),
            Expr::Filter(old) => self.filter(old, position),
            Expr::Test(old) => self.test(old),
            Expr::GetItem(old) => self.subscript(old),
            Expr::Slice(old) => self.slice(old),
            Expr::Call(old) => Expr::Call(self.call(old, position)),
            Expr::List(old) => Expr::List(with_span_of(old, List { items: self.elements(&old.items, position) })),
            Expr::Tuple(old) => Expr::Tuple(with_span_of(old, Tuple { items: self.elements(&old.items, position) })),
            Expr::Map(old) => self.map(old, position),
        };
        self.depth -= 1;
        self.trace(old, new, position, parent)
    }

    pub(super) fn expression(&mut self, old: &Expr<'a>) -> Expr<'a> {
        self.operand(old, Position::Value)
    }

    /// Copies an expression on which the template branches.
    pub(super) fn condition(&mut self, old: &Expr<'a>) -> Expr<'a> {
        let (new, marker) = as_condition(old, self.operand(old, Position::Condition));
        marked(marker, new)
    }

    /// Copies a whole chain such as `a.b.c` at once, since it is recorded as one path.
    #[inline(never)]
    fn attributes(&mut self, old: &Expr<'a>, position: Position<'a>) -> Expr<'a> {
        self.record_read(old);
        let (base, links) = split_attributes(old);
        self.flags.note_read(links[0].name, position);
        links[1..].iter().for_each(|link| self.flags.note_read(link.name, Position::Value));
        self.depth += links.len() - 1;
        let base = if let Expr::Var(_) = base {
            self.unchecked(|this| this.operand(base, Position::Holder))
        } else {
            self.expression(base)
        };
        self.depth -= links.len() - 1;
        links.iter().rev().fold(base, |expr, link| Expr::GetAttr(with_span_of(link, GetAttr { expr, name: link.name })))
    }

    #[inline(never)]
    fn unary(&mut self, old: &Spanned<UnaryOp<'a>>) -> Expr<'a> {
        let operands = vec![match old.op {
            UnaryOpKind::Not => as_condition(&old.expr, self.operand(&old.expr, Position::Condition)),
            UnaryOpKind::Neg => (self.expression(&old.expr), Marker::NoFold),
        }];
        fold_or_mark(operands, false, |mut operands| {
            #[expect(clippy::needless_match, reason = "`UnaryOpKind` is neither `Copy` nor `Clone`")]
            let op = match old.op {
                UnaryOpKind::Not => UnaryOpKind::Not,
                UnaryOpKind::Neg => UnaryOpKind::Neg,
            };
            Expr::UnaryOp(with_span_of(old, UnaryOp { op, expr: operands.remove(0) }))
        })
    }

    #[inline(never)]
    fn binary(&mut self, old: &Spanned<BinOp<'a>>, position: Position<'a>) -> Expr<'a> {
        use BinOpKind as Op;

        let (mut left, mut right, mut marker) = (Position::Value, Position::Value, Marker::NoFold);
        match old.op {
            Op::Eq | Op::Ne if is_boolean_literal(&old.left) || is_boolean_literal(&old.right) => {
                (left, right) = (Position::Condition, Position::Condition);
            }
            Op::Eq | Op::Ne | Op::Lt | Op::Lte | Op::Gt | Op::Gte | Op::In => {}
            // `~` prints a list or map before it charges for the text.
            Op::Concat => marker = Marker::Probe(Probe::Print),
            Op::ScAnd | Op::ScOr => {
                self.flags.note_logic(position);
                (left, right) = (position, position);
            }
            Op::Rem if percent_arguments(old).is_some() => return self.percent_format(old),
            Op::Add | Op::Sub | Op::Mul | Op::Div | Op::FloorDiv | Op::Rem | Op::Pow => {}
        }
        let first = self.operand(&old.left, left);
        let branches = left == Position::Condition && matches!(old.op, Op::ScAnd | Op::ScOr);
        let first = if branches { as_condition(&old.left, first) } else { (first, marker) };
        let operands = vec![first, (self.operand(&old.right, right), marker)];
        fold_or_mark(operands, is_comparison(old.op), |mut operands| {
            Expr::BinOp(with_span_of(old, BinOp { op: old.op, left: operands.remove(0), right: operands.remove(0) }))
        })
    }

    /// Turns Python's `'%s-%s' % (a, b)`, which the engine lacks, into a call of the filter `format`.
    #[inline(never)]
    fn percent_format(&mut self, old: &Spanned<BinOp<'a>>) -> Expr<'a> {
        self.callees.note_newer_syntax();
        let values = percent_arguments(old).unwrap_or_default();
        let args = values.iter().map(|value| CallArg::Pos(self.expression(value))).collect();
        Expr::Filter(Spanned::new(Filter { name: "format", expr: Some(self.expression(&old.left)), args }, old.span()))
    }

    /// A chain such as `a < b < c`. Each link but the last compiles to an instruction whose operator cannot be read,
    /// so the marker on that link's right operand carries the operator.
    #[inline(never)]
    fn comparison(&mut self, old: &Spanned<Compare<'a>>) -> Expr<'a> {
        let mut operands = vec![(self.expression(&old.expr), Marker::NoFold)];
        for (index, link) in old.ops.iter().enumerate() {
            let is_last = index + 1 == old.ops.len();
            let marker = if is_last { Marker::NoFold } else { Marker::ChainOperand(link.op.into()) };
            operands.push((self.expression(&link.expr), marker));
        }
        fold_or_mark(operands, true, |mut operands| {
            let expr = operands.remove(0);
            let ops = old.ops.iter().zip(operands).map(|(link, expr)| CompareOp { op: link.op, expr }).collect();
            Expr::Compare(with_span_of(old, Compare { expr, ops }))
        })
    }

    #[inline(never)]
    fn conditional(&mut self, old: &Spanned<IfExpr<'a>>, position: Position<'a>) -> Expr<'a> {
        let test_expr = self.condition(&old.test_expr);
        let true_expr = self.operand(&old.true_expr, position);
        let false_expr = old.false_expr.as_ref().map(|old| self.operand(old, position));
        Expr::IfExpr(with_span_of(old, IfExpr { test_expr, true_expr, false_expr }))
    }

    #[inline(never)]
    fn filter(&mut self, old: &Spanned<Filter<'a>>, position: Position<'a>) -> Expr<'a> {
        let name = self.callee_name(old.name);
        self.callees.note_filter(name, &old.args);
        let is_default = matches!(name, "d" | "default") && matches!(old.args.first(), None | Some(CallArg::Pos(_)));
        let value_position = match name {
            "bool" | "ternary" => Position::Condition,
            _ if is_default || (TRUTH_KEEPERS.contains(&name) && old.args.is_empty()) => position,
            _ => Position::Value,
        };
        let expr = match &old.expr {
            Some(value) => Some(self.operand(value, value_position)),
            None => self.assembled(old.span()),
        };
        if is_default {
            let mut args = Vec::new();
            if let Some(CallArg::Pos(fallback)) = old.args.first() {
                args.push(CallArg::Pos(self.operand(fallback, position)));
            }
            args.extend(self.arguments(old.args.get(1..).unwrap_or_default()));
            return Expr::Filter(with_span_of(old, Filter { name, expr, args }));
        }
        let args = self.arguments(&old.args);
        Expr::Filter(with_span_of(old, Filter { name, expr, args }))
    }

    #[inline(never)]
    fn test(&mut self, old: &Spanned<Test<'a>>) -> Expr<'a> {
        let name = self.callee_name(old.name);
        self.callees.note_test(name);
        let position = match name {
            "truthy" | "falsy" | "true" | "false" => Position::Condition,
            "any" | "all" if matches!(old.expr, Expr::List(_) | Expr::Tuple(_)) => Position::Condition,
            _ => Position::Value,
        };
        let expr = self.operand(&old.expr, position);
        let args = self.arguments(&old.args);
        Expr::Test(with_span_of(old, Test { name, expr, args }))
    }

    fn callee_name(&mut self, written: &'a str) -> &'a str {
        let name = library::short_name(written);
        if name != written {
            self.callees.note_newer_syntax();
        }
        name
    }

    #[inline(never)]
    fn subscript(&mut self, old: &Spanned<GetItem<'a>>) -> Expr<'a> {
        let expr = probed(Probe::Access, self.expression(&old.expr));
        let subscript_expr = probed(Probe::Traverse, self.expression(&old.subscript_expr));
        Expr::GetItem(with_span_of(old, GetItem { expr, subscript_expr }))
    }

    #[inline(never)]
    fn slice(&mut self, old: &Spanned<Slice<'a>>) -> Expr<'a> {
        let skips = old.start.is_some() || old.step.is_some();
        let expr = probed(if skips { Probe::Slice } else { Probe::Access }, self.without_check(&old.expr));
        let start = self.optional(&old.start);
        let stop = self.optional(&old.stop);
        let step = self.optional(&old.step);
        Expr::Slice(with_span_of(old, Slice { expr, start, stop, step }))
    }

    #[inline(never)]
    pub(super) fn call(&mut self, old: &Spanned<Call<'a>>, position: Position<'a>) -> Spanned<Call<'a>> {
        let probe = match old.identify_call() {
            CallType::Method(_, "changed") => Some(Probe::Retain),
            // A function of one argument may be a recursive loop, which starts to iterate over that argument.
            CallType::Function(_) if old.args.len() == 1 => Some(Probe::Access),
            CallType::Function(_) | CallType::Method(_, _) | CallType::Object(_) => None,
        };
        // A method's name is no part of the path that is read, or `inputs.items()` would ask for an input `items`.
        let expr = if let Expr::GetAttr(method) = &old.expr {
            self.callees.note_method(method.name);
            self.flags.note_read(method.name, Position::Value);
            Expr::GetAttr(with_span_of(method, GetAttr { expr: self.expression(&method.expr), name: method.name }))
        } else {
            if matches!(old.identify_call(), CallType::Function(library::JOINER)) {
                self.callees.note_newer_syntax();
            }
            self.with_parent(Parent::default(), |this| this.expression(&old.expr))
        };
        let callee = if let Expr::Var(callee) = &old.expr { callee.id } else { "" };
        let is_splat = |argument: &CallArg<'a>| matches!(argument, CallArg::PosSplat(_));
        let is_in_order = !old.args.iter().any(is_splat);
        let args = self.arguments_with(&old.args, probe, |this, index, argument, value| {
            if let Some(parameter) = this.parameter(callee, index, argument).filter(|_| is_in_order) {
                this.variable_value(parameter, value)
            } else if let (CallArg::Kwarg(field, _), "dict" | "namespace") = (argument, callee) {
                let position = this.field_position(position, field);
                this.operand(value, position)
            } else {
                this.expression(value)
            }
        });
        with_span_of(old, Call { expr, args })
    }

    #[inline(never)]
    fn map(&mut self, old: &Spanned<Map<'a>>, position: Position<'a>) -> Expr<'a> {
        let mut values = Vec::new();
        for (key, value) in old.keys.iter().zip(&old.values) {
            let mut value_position = Position::Value;
            if let Expr::Const(key) = key {
                let name = key.value.as_str().unwrap_or_default();
                self.callees.note_field(name);
                // A name must outlive the tree, so it is taken from between the quotes in the source.
                let written = self.options.source.get(key.span().start_offset as usize + 1..);
                if let Some(written) = written.and_then(|rest| rest.get(..name.len())).filter(|text| *text == name) {
                    value_position = self.field_position(position, written);
                }
            }
            values.push(self.element(value, value_position));
        }
        let computed = |key| if let Expr::Const(_) = key { key } else { marked(Marker::Probe(Probe::Traverse), key) };
        let keys = self.elements(&old.keys, Position::Value).into_iter().map(computed).collect();
        Expr::Map(with_span_of(old, Map { keys, values }))
    }

    fn arguments(&mut self, old: &[CallArg<'a>]) -> Vec<CallArg<'a>> {
        self.arguments_with(old, None, |this, _, _, value| this.expression(value))
    }

    /// `copy` is given the index of an argument, the argument, and its value.
    fn arguments_with(
        &mut self,
        old: &[CallArg<'a>],
        probe: Option<Probe>,
        copy: impl Fn(&mut Self, usize, &CallArg<'a>, &Expr<'a>) -> Expr<'a>,
    ) -> Vec<CallArg<'a>> {
        let mut new = Vec::new();
        for (index, argument) in old.iter().enumerate() {
            if let CallArg::Kwarg(name, _) = argument {
                self.callees.note_field(name);
            }
            let mut value = |old: &Expr<'a>, probe: Option<Probe>| match (copy(self, index, argument, old), probe) {
                (new, Some(probe)) => probed(probe, new),
                (new, None) => new,
            };
            new.push(match argument {
                CallArg::Pos(old) => CallArg::Pos(value(old, probe)),
                CallArg::Kwarg(name, old) => CallArg::Kwarg(name, value(old, probe)),
                CallArg::PosSplat(old) => CallArg::PosSplat(value(old, probe)),
                CallArg::KwargSplat(old) => {
                    // Merging the map goes through its keys. `Retain` charges for that too, and checks more.
                    let probe = if probe == Some(Probe::Retain) { Probe::Retain } else { Probe::Traverse };
                    CallArg::KwargSplat(value(old, Some(probe)))
                }
            });
        }
        new
    }

    /// Copies the items of a list that stands at `position`. In a condition, no more than their truth can matter.
    fn elements(&mut self, old: &[Expr<'a>], position: Position<'a>) -> Vec<Expr<'a>> {
        let position = if position == Position::Condition { position } else { Position::Value };
        old.iter().map(|old| self.element(old, position)).collect()
    }

    /// Copies an item of a list, tuple or map. The engine folds such a literal only if every item is a constant. An
    /// item that this pass folded could make it fold one of any size, so that item is hidden again.
    fn element(&mut self, old: &Expr<'a>, position: Position<'a>) -> Expr<'a> {
        let new = self.operand(old, position);
        let was_folded = matches!(new, Expr::Const(_)) && !matches!(old, Expr::Const(_));
        if was_folded { marked(Marker::NoFold, new) } else { new }
    }

    pub(super) fn optional(&mut self, old: &Option<Expr<'a>>) -> Option<Expr<'a>> {
        old.as_ref().map(|old| self.expression(old))
    }
}

/// Folds an operation whose operands and result are small constants. In any other operation, each operand is wrapped in
/// its marker, so that the engine cannot fold it either.
///
/// A comparison of literals is folded whatever their size. At run time it would convert text, so `3 in ['3']` would
/// otherwise change its result as the list grew.
#[inline(never)]
fn fold_or_mark<'a>(
    operands: Vec<(Expr<'a>, Marker)>,
    compares: bool,
    build: impl Fn(Vec<Expr<'a>>) -> Expr<'a>,
) -> Expr<'a> {
    let small = |(operand, _): &(Expr<'a>, Marker)| {
        let value = operand.as_const()?;
        let may_fold = compares || is_small(&value);
        may_fold.then(|| constant(value, operand.span()))
    };
    if let Some(constants) = operands.iter().map(small).collect() {
        let folded = build(constants);
        if let Some(value) = folded.as_const().filter(is_small) {
            return constant(value, folded.span());
        }
    }
    build(operands.into_iter().map(|(operand, marker)| marked(marker, operand)).collect())
}

/// Returns the copy of a condition, with the marker that makes a boolean of it by our rule of truth.
fn as_condition<'a>(old: &Expr<'a>, new: Expr<'a>) -> (Expr<'a>, Marker) {
    if let Some(known) = new.as_const() {
        return (constant(truth::is_true(&known).into(), new.span()), Marker::NoFold);
    }
    let is_boolean = matches!(old, Expr::Compare(_) | Expr::Test(_))
        || matches!(old, Expr::BinOp(binary) if is_comparison(binary.op))
        || matches!(old, Expr::UnaryOp(unary) if matches!(unary.op, UnaryOpKind::Not));
    (new, if is_boolean { Marker::NoFold } else { Marker::Condition })
}

fn is_comparison(operator: BinOpKind) -> bool {
    use BinOpKind as Op;

    matches!(operator, Op::Eq | Op::Ne | Op::Lt | Op::Lte | Op::Gt | Op::Gte | Op::In)
}

fn is_boolean_literal(expr: &Expr<'_>) -> bool {
    matches!(expr, Expr::Const(constant) if constant.value.kind() == minijinja::value::ValueKind::Bool)
}
