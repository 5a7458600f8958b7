//! Copies a parsed template into one that is safe to compile, and notes the variables that it reads.
//!
//! The engine computes constant expressions while it compiles, with no limit on their cost: `[1] * 99999999 ~ ''`
//! fills the memory, and a long chain takes quadratic time. So only small constants are computed, here, and the engine
//! is kept from seeing the others. Operands that the engine would go through free of charge get a probe.

#![deny(clippy::wildcard_enum_match_arm, clippy::match_wildcard_for_single_variants)]

use std::collections::{BTreeSet, HashMap};

use minijinja::machinery::Span;
use minijinja::machinery::ast::*;

use super::marker::Marker;
use super::probe::Probe;
use super::weight::is_small;
use crate::limits::{MAX_COMPILE_WORK, MAX_TEMPLATE_DEPTH};

/// Copies one syntax tree, folding small constants and wrapping operands in [`Marker`]s.
///
/// Start from the default, and call [`statement`](Self::statement) or [`expression`](Self::expression) once, on the
/// root. Both recurse, so the stack must be as large as `Nesting::stack` says. Then check `exceeded_limit`: if it is
/// set, parts of the copy are placeholders, and it must not be compiled. The instructions compiled from the copy must
/// go through `instrument` before they run, since the markers are not real filters.
#[derive(Default)]
pub struct Rewriter<'a> {
    /// What the template reads and has not set, such as `inputs.version`.
    pub paths: BTreeSet<String>,
    /// What the engine's own passes over the tree will cost beyond its size, in units of the meter.
    pub work: u64,
    /// A message about the limit that the template exceeds. If there is one, the copy is incomplete.
    pub exceeded_limit: Option<String>,
    /// The variables that are set, in order, and how often each is in that list.
    declared: Vec<&'a str>,
    counts: HashMap<&'a str, usize>,
    depth: usize,
    /// How many blocks, and how many macros, enclose the current node.
    blocks: u64,
    macros: u64,
    /// Whether reads are left out of `paths` here. The engine's own search for variables misses these places, so stored
    /// templates may use any name in them, and must stay accepted.
    unchecked: bool,
}

impl<'a> Rewriter<'a> {
    pub fn statement(&mut self, old: &Stmt<'a>) -> Stmt<'a> {
        if !self.descend() {
            return Stmt::EmitRaw(Spanned::new(EmitRaw { raw: "" }, Span::default()));
        }
        let new = match old {
            Stmt::IfCond(old) => {
                let expr = self.expression(&old.expr);
                let true_body = self.block(&old.true_body);
                let false_body = self.block(&old.false_body);
                Stmt::IfCond(with_span_of(old, IfCond { expr, true_body, false_body }))
            }
            Stmt::Template(_)
            | Stmt::EmitExpr(_)
            | Stmt::EmitRaw(_)
            | Stmt::ForLoop(_)
            | Stmt::WithBlock(_)
            | Stmt::Set(_)
            | Stmt::SetBlock(_)
            | Stmt::AutoEscape(_)
            | Stmt::FilterBlock(_)
            | Stmt::Macro(_)
            | Stmt::CallBlock(_)
            | Stmt::Continue(_)
            | Stmt::Break(_)
            | Stmt::Do(_) => self.other_statement(old),
        };
        self.depth -= 1;
        new
    }

    pub fn expression(&mut self, old: &Expr<'a>) -> Expr<'a> {
        if !self.descend() {
            return Expr::Const(Spanned::new(Const { value: ().into() }, old.span()));
        }
        let new = match old {
            Expr::Var(var) => {
                self.record_read(old);
                Expr::Var(with_span_of(var, Var { id: var.id }))
            }
            Expr::Const(old) => Expr::Const(with_span_of(old, Const { value: old.value.clone() })),
            Expr::GetAttr(_) => self.attributes(old),
            Expr::UnaryOp(old) => self.unary(old),
            Expr::BinOp(old) => self.binary(old),
            Expr::Compare(old) => self.comparison(old),
            Expr::IfExpr(old) => self.conditional(old),
            Expr::Filter(old) => self.filter(old),
            Expr::Test(old) => self.test(old),
            Expr::GetItem(old) => self.subscript(old),
            Expr::Slice(old) => self.slice(old),
            Expr::Call(old) => Expr::Call(self.call(old)),
            Expr::List(old) => Expr::List(with_span_of(old, List { items: self.elements(&old.items) })),
            Expr::Tuple(old) => Expr::Tuple(with_span_of(old, Tuple { items: self.elements(&old.items) })),
            Expr::Map(old) => self.map(old),
        };
        self.depth -= 1;
        new
    }

    /// Copies any statement but `if`. Each `elif` adds a level of recursion, so these large arms are kept out of
    /// `statement`, whose frame must stay small.
    #[inline(never)]
    fn other_statement(&mut self, old: &Stmt<'a>) -> Stmt<'a> {
        let scope = self.declared.len();
        match old {
            Stmt::Template(old) => {
                self.declare("self");
                Stmt::Template(with_span_of(old, Template { children: self.block(&old.children) }))
            }
            Stmt::IfCond(_) => self.statement(old),
            Stmt::EmitRaw(old) => Stmt::EmitRaw(with_span_of(old, EmitRaw { raw: old.raw })),
            Stmt::EmitExpr(old) => Stmt::EmitExpr(with_span_of(old, EmitExpr { expr: self.expression(&old.expr) })),
            Stmt::ForLoop(old) => {
                self.declare("loop");
                let iter = probed(Probe::Access, self.expression(&old.iter));
                let target = self.target(&old.target);
                let filter_expr = self.optional(&old.filter_expr);
                let body = self.block(&old.body);
                self.end_scope(scope);
                let recursive = old.recursive;
                let else_body = self.block(&old.else_body);
                Stmt::ForLoop(with_span_of(old, ForLoop { target, iter, filter_expr, recursive, body, else_body }))
            }
            Stmt::WithBlock(old) => {
                let pairs = old.assignments.iter().map(|(target, expr)| (self.target(target), self.expression(expr)));
                let assignments = pairs.collect();
                let body = self.block(&old.body);
                self.end_scope(scope);
                Stmt::WithBlock(with_span_of(old, WithBlock { assignments, body }))
            }
            Stmt::Set(old) => {
                Stmt::Set(with_span_of(old, Set { target: self.target(&old.target), expr: self.expression(&old.expr) }))
            }
            Stmt::SetBlock(old) => {
                let target = self.target(&old.target);
                let filter = old.filter.as_ref().map(|filter| self.without_check(filter));
                Stmt::SetBlock(with_span_of(old, SetBlock { target, filter, body: self.block(&old.body) }))
            }
            Stmt::AutoEscape(old) => {
                let enabled = self.without_check(&old.enabled);
                Stmt::AutoEscape(with_span_of(old, AutoEscape { enabled, body: self.block(&old.body) }))
            }
            Stmt::FilterBlock(old) => {
                let filter = self.without_check(&old.filter);
                let body = self.block(&old.body);
                Stmt::FilterBlock(with_span_of(old, FilterBlock { filter, filter_span: old.filter_span, body }))
            }
            Stmt::Macro(old) => {
                self.declare(old.name);
                Stmt::Macro(self.macro_definition(old))
            }
            Stmt::CallBlock(old) => {
                let call = self.call(&old.call);
                let macro_decl = self.macro_definition(&old.macro_decl);
                Stmt::CallBlock(with_span_of(old, CallBlock { call, call_expr_span: old.call_expr_span, macro_decl }))
            }
            // The engine searches the enclosing blocks for the loop, which takes time in proportion to their number.
            Stmt::Continue(old) => {
                self.work += self.blocks / 32;
                Stmt::Continue(with_span_of(old, Continue))
            }
            Stmt::Break(old) => {
                self.work += self.blocks / 32;
                Stmt::Break(with_span_of(old, Break))
            }
            Stmt::Do(old) => Stmt::Do(with_span_of(old, Do { call: self.call(&old.call) })),
        }
    }

    fn block(&mut self, body: &[Stmt<'a>]) -> Vec<Stmt<'a>> {
        let scope = self.declared.len();
        let mut new = Vec::with_capacity(body.len());
        self.blocks += 1;
        for statement in body {
            new.push(self.statement(statement));
        }
        self.blocks -= 1;
        self.end_scope(scope);
        new
    }

    fn macro_definition(&mut self, old: &Spanned<Macro<'a>>) -> Spanned<Macro<'a>> {
        let scope = self.declared.len();
        self.declare("caller");
        self.macros += 1;
        let args = old.args.iter().map(|argument| self.target(argument)).collect();
        let defaults = old.defaults.iter().map(|default| self.expression(default)).collect();
        let body = self.block(&old.body);
        self.macros -= 1;
        self.end_scope(scope);
        with_span_of(old, Macro { name: old.name, args, defaults, body })
    }

    /// Copies the left side of an assignment, and declares its variables.
    fn target(&mut self, old: &Expr<'a>) -> Expr<'a> {
        match old {
            Expr::Var(var) => {
                self.declare(var.id);
                Expr::Var(with_span_of(var, Var { id: var.id }))
            }
            Expr::List(list) if self.descend() => {
                let items = list.items.iter().map(|item| self.target(item)).collect();
                self.depth -= 1;
                Expr::List(with_span_of(list, List { items }))
            }
            // Of these, the parser gives only an attribute, or a list that is nested past the limit.
            Expr::GetAttr(_)
            | Expr::List(_)
            | Expr::Const(_)
            | Expr::Slice(_)
            | Expr::UnaryOp(_)
            | Expr::BinOp(_)
            | Expr::Compare(_)
            | Expr::IfExpr(_)
            | Expr::Filter(_)
            | Expr::Test(_)
            | Expr::GetItem(_)
            | Expr::Call(_)
            | Expr::Tuple(_)
            | Expr::Map(_) => self.without_check(old),
        }
    }

    /// Copies a whole chain such as `a.b.c` at once, since it is recorded as one path.
    #[inline(never)]
    fn attributes(&mut self, old: &Expr<'a>) -> Expr<'a> {
        self.record_read(old);
        let (base, links) = split_attributes(old);
        self.depth += links.len() - 1;
        let base = if let Expr::Var(_) = base { self.without_check(base) } else { self.expression(base) };
        self.depth -= links.len() - 1;
        links.iter().rev().fold(base, |expr, link| Expr::GetAttr(with_span_of(link, GetAttr { expr, name: link.name })))
    }

    #[inline(never)]
    fn unary(&mut self, old: &Spanned<UnaryOp<'a>>) -> Expr<'a> {
        let operands = vec![(self.expression(&old.expr), Marker::NoFold)];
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
    fn binary(&mut self, old: &Spanned<BinOp<'a>>) -> Expr<'a> {
        use BinOpKind as Op;

        let (marker, compares) = match old.op {
            Op::Eq | Op::Ne | Op::Lt | Op::Lte | Op::Gt | Op::Gte | Op::In => (Marker::NoFold, true),
            // `~` prints a list or map before it charges for the text.
            Op::Concat => (Marker::Probe(Probe::Print), false),
            Op::ScAnd | Op::ScOr | Op::Add | Op::Sub | Op::Mul | Op::Div | Op::FloorDiv | Op::Rem | Op::Pow => {
                (Marker::NoFold, false)
            }
        };
        let operands = vec![(self.expression(&old.left), marker), (self.expression(&old.right), marker)];
        fold_or_mark(operands, compares, |mut operands| {
            Expr::BinOp(with_span_of(old, BinOp { op: old.op, left: operands.remove(0), right: operands.remove(0) }))
        })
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
    fn conditional(&mut self, old: &Spanned<IfExpr<'a>>) -> Expr<'a> {
        let test_expr = self.expression(&old.test_expr);
        let true_expr = self.expression(&old.true_expr);
        Expr::IfExpr(with_span_of(old, IfExpr { test_expr, true_expr, false_expr: self.optional(&old.false_expr) }))
    }

    #[inline(never)]
    fn filter(&mut self, old: &Spanned<Filter<'a>>) -> Expr<'a> {
        let expr = self.optional(&old.expr);
        let args = self.arguments(&old.args, None);
        Expr::Filter(with_span_of(old, Filter { name: old.name, expr, args }))
    }

    #[inline(never)]
    fn test(&mut self, old: &Spanned<Test<'a>>) -> Expr<'a> {
        let expr = self.expression(&old.expr);
        let args = self.arguments(&old.args, None);
        Expr::Test(with_span_of(old, Test { name: old.name, expr, args }))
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
    fn call(&mut self, old: &Spanned<Call<'a>>) -> Spanned<Call<'a>> {
        let probe = match old.identify_call() {
            CallType::Method(_, "changed") => Some(Probe::Retain),
            // A function of one argument may be a recursive loop, which starts to iterate over that argument.
            CallType::Function(_) if old.args.len() == 1 => Some(Probe::Access),
            CallType::Function(_) | CallType::Method(_, _) | CallType::Object(_) => None,
        };
        with_span_of(old, Call { expr: self.expression(&old.expr), args: self.arguments(&old.args, probe) })
    }

    #[inline(never)]
    fn map(&mut self, old: &Spanned<Map<'a>>) -> Expr<'a> {
        let computed = |key| if let Expr::Const(_) = key { key } else { marked(Marker::Probe(Probe::Traverse), key) };
        let keys = self.elements(&old.keys).into_iter().map(computed).collect();
        Expr::Map(with_span_of(old, Map { keys, values: self.elements(&old.values) }))
    }

    fn arguments(&mut self, old: &[CallArg<'a>], probe: Option<Probe>) -> Vec<CallArg<'a>> {
        let mut argument = |old: &Expr<'a>, probe: Option<Probe>| match probe {
            Some(probe) => probed(probe, self.expression(old)),
            None => self.expression(old),
        };
        let copy = |old: &CallArg<'a>| match old {
            CallArg::Pos(old) => CallArg::Pos(argument(old, probe)),
            CallArg::Kwarg(name, old) => CallArg::Kwarg(name, argument(old, probe)),
            CallArg::PosSplat(old) => CallArg::PosSplat(argument(old, probe)),
            CallArg::KwargSplat(old) => {
                // Merging the map goes through its keys. `Retain` charges for that too, and checks more.
                let probe = if probe == Some(Probe::Retain) { Probe::Retain } else { Probe::Traverse };
                CallArg::KwargSplat(argument(old, Some(probe)))
            }
        };
        old.iter().map(copy).collect()
    }

    /// Copies the items of a list, tuple or map. The engine folds such a literal only if every item is a constant. An
    /// item that this pass folded could make it fold one of any size, so that item is hidden again.
    fn elements(&mut self, old: &[Expr<'a>]) -> Vec<Expr<'a>> {
        let element = |old: &Expr<'a>| {
            let new = self.expression(old);
            let was_folded = matches!(new, Expr::Const(_)) && !matches!(old, Expr::Const(_));
            if was_folded { marked(Marker::NoFold, new) } else { new }
        };
        old.iter().map(element).collect()
    }

    fn optional(&mut self, old: &Option<Expr<'a>>) -> Option<Expr<'a>> {
        old.as_ref().map(|old| self.expression(old))
    }

    fn without_check(&mut self, old: &Expr<'a>) -> Expr<'a> {
        let outer = std::mem::replace(&mut self.unchecked, true);
        let new = self.expression(old);
        self.unchecked = outer;
        new
    }

    /// Goes one level down the tree. Returns false, and stays at this level, if the template has exceeded a limit.
    fn descend(&mut self) -> bool {
        // For each macro around a node, the engine looks the node up in every enclosing block.
        self.work += self.macros * (1 + self.blocks / 16);
        if self.depth >= MAX_TEMPLATE_DEPTH {
            self.exceeded_limit = Some(format!("the template is nested deeper than the limit of {MAX_TEMPLATE_DEPTH}"));
        } else if self.work > MAX_COMPILE_WORK {
            self.exceeded_limit = Some("the template passes the limit on what nested macros may hold".to_owned());
        }
        if self.exceeded_limit.is_some() {
            return false;
        }
        self.depth += 1;
        true
    }

    /// Notes a variable, with the attributes that follow it.
    #[inline(never)]
    fn record_read(&mut self, expr: &Expr<'a>) {
        let (Expr::Var(root), links) = split_attributes(expr) else { return };
        if !self.unchecked && self.counts.get(root.id).is_none_or(|count| *count == 0) {
            let names = [root.id].into_iter().chain(links.iter().rev().map(|link| link.name));
            self.paths.insert(Vec::from_iter(names).join("."));
        }
    }

    fn declare(&mut self, name: &'a str) {
        self.declared.push(name);
        *self.counts.entry(name).or_default() += 1;
    }

    /// Ends a scope. `scope` is the length that `declared` had when the scope began.
    fn end_scope(&mut self, scope: usize) {
        for name in self.declared.drain(scope..) {
            *self.counts.entry(name).or_default() -= 1;
        }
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
    let constant = |value, span| Expr::Const(Spanned::new(Const { value }, span));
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

/// Returns the expression that a chain of attributes starts from, and its links, last first.
fn split_attributes<'e, 'a>(mut expr: &'e Expr<'a>) -> (&'e Expr<'a>, Vec<&'e Spanned<GetAttr<'a>>>) {
    let mut links = Vec::new();
    while let Expr::GetAttr(link) = expr {
        links.push(link);
        expr = &link.expr;
    }
    (expr, links)
}

fn probed<'a>(probe: Probe, expr: Expr<'a>) -> Expr<'a> {
    if matches!(&expr, Expr::Const(constant) if is_small(&constant.value)) {
        expr
    } else {
        marked(Marker::Probe(probe), expr)
    }
}

fn marked<'a>(marker: Marker, expr: Expr<'a>) -> Expr<'a> {
    let span = expr.span();
    Expr::Filter(Spanned::new(Filter { name: marker.name(), expr: Some(expr), args: Vec::new() }, span))
}

/// Gives a new node the source location of an old one.
fn with_span_of<T>(old: &Spanned<T>, new: T) -> Spanned<T> {
    Spanned::new(new, old.span())
}
