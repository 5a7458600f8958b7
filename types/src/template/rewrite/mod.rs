//! Copies a parsed template into one that is safe to compile, and notes the variables that it reads.
//!
//! The engine computes constant expressions while it compiles, with no limit on their cost: `[1] * 99999999 ~ ''`
//! fills the memory, and a long chain takes quadratic time. So only small constants are computed, here, and the engine
//! is kept from seeing the others. Operands that the engine would go through free of charge get a probe.
//!
//! It also hands each expression its [`Position`], and so marks the conditions, and in a guarded template the values
//! that may be untrusted.

#![deny(clippy::wildcard_enum_match_arm, clippy::match_wildcard_for_single_variants)]

mod assignments;
mod expressions;
mod output;

use std::collections::{BTreeSet, HashMap};

use minijinja::Value;
use minijinja::machinery::Span;
use minijinja::machinery::ast::*;

use self::output::Parent;
use super::callees::Callees;
use super::marker::Marker;
use super::position::{FlagNames, Flags, Position};
use super::probe::Probe;
use super::trust::{Site, Taints};
use super::weight::is_small;
use crate::limits::{MAX_COMPILE_WORK, MAX_TEMPLATE_DEPTH};

/// Copies one syntax tree, folding small constants and wrapping operands in [`Marker`]s.
///
/// Start from [`new`](Self::new), and call [`statement`](Self::statement) or [`operand`](Self::operand) once, on the
/// root. Both recurse, so the stack must be as large as `Nesting::stack` says. Then check `exceeded_limit`: if it is
/// set, parts of the copy are placeholders, and it must not be compiled. The instructions compiled from the copy must
/// go through `instrument` before they run, since the markers are not real filters.
#[derive(Default)]
pub struct Rewriter<'a> {
    options: Options<'a>,
    pub callees: Callees,
    pub flags: Flags<'a>,
    /// Where a guarded template inserts values that may be untrusted.
    pub sites: Vec<Site>,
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
    /// How many blocks whose text becomes a value enclose the current node.
    captures: usize,
    /// Nothing that is written here may be set aside, because it would not be put back.
    is_untraced: bool,
    parent: Parent,
    is_in_pair: bool,
    /// The names of each macro's parameters.
    parameters: HashMap<&'a str, Vec<&'a str>>,
    /// Whether reads are left out of `paths` here. The engine's own search for variables misses these places, so stored
    /// templates may use any name in them, and must stay accepted.
    unchecked: bool,
}

/// What a pass is told beforehand. The first two need the whole template, so they come from an earlier pass.
#[derive(Default)]
pub struct Options<'a> {
    pub flags: FlagNames<'a>,
    /// If given, the template is guarded.
    pub taints: Option<Taints<'a>>,
    /// The template is a target in a rule.
    pub is_target: bool,
    pub source: &'a str,
}

impl<'a> Rewriter<'a> {
    pub fn new(options: Options<'a>) -> Rewriter<'a> {
        Rewriter { options, ..Default::default() }
    }

    pub fn statement(&mut self, old: &Stmt<'a>) -> Stmt<'a> {
        if !self.descend() {
            return Stmt::EmitRaw(Spanned::new(EmitRaw { raw: "" }, Span::default()));
        }
        let new = match old {
            Stmt::IfCond(old) => {
                let expr = self.condition(&old.expr);
                let true_body = self.block(&old.true_body);
                let false_body = self.block(&old.false_body);
                Stmt::IfCond(with_span_of(old, IfCond { expr, true_body, false_body }))
            }
            Stmt::ForLoop(for_loop) if for_loop.recursive => self.captured_statement(old, for_loop.span()),
            Stmt::FilterBlock(block) => self.captured_statement(old, block.span()),
            Stmt::CallBlock(block) => self.captured_statement(old, block.span()),
            Stmt::Template(_)
            | Stmt::EmitExpr(_)
            | Stmt::EmitRaw(_)
            | Stmt::ForLoop(_)
            | Stmt::WithBlock(_)
            | Stmt::Set(_)
            | Stmt::SetBlock(_)
            | Stmt::AutoEscape(_)
            | Stmt::Macro(_)
            | Stmt::Continue(_)
            | Stmt::Break(_)
            | Stmt::Do(_) => self.other_statement(old),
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
            Stmt::EmitExpr(old) => Stmt::EmitExpr(with_span_of(old, EmitExpr { expr: self.output(&old.expr) })),
            Stmt::ForLoop(old) => {
                self.declare("loop");
                let iter = probed(Probe::Access, self.expression(&old.iter));
                let target = self.target(&old.target);
                let filter_expr = old.filter_expr.as_ref().map(|old| self.condition(old));
                let body = self.block(&old.body);
                self.end_scope(scope);
                let recursive = old.recursive;
                let else_body = self.block(&old.else_body);
                Stmt::ForLoop(with_span_of(old, ForLoop { target, iter, filter_expr, recursive, body, else_body }))
            }
            Stmt::WithBlock(old) => {
                let assignments = old.assignments.iter().map(|(target, expr)| self.assignment(target, expr)).collect();
                let body = self.block(&old.body);
                self.end_scope(scope);
                Stmt::WithBlock(with_span_of(old, WithBlock { assignments, body }))
            }
            Stmt::Set(old) => {
                let (target, expr) = self.assignment(&old.target, &old.expr);
                Stmt::Set(with_span_of(old, Set { target, expr }))
            }
            Stmt::SetBlock(old) => {
                let target = self.target(&old.target);
                let filter = old.filter.as_ref().map(|filter| self.without_check(filter));
                let filter = filter.or_else(|| self.assembled(old.span()));
                let body = self.capturing(true, |this| this.block(&old.body));
                Stmt::SetBlock(with_span_of(old, SetBlock { target, filter, body }))
            }
            Stmt::AutoEscape(old) => {
                let enabled = self.without_check(&old.enabled);
                Stmt::AutoEscape(with_span_of(old, AutoEscape { enabled, body: self.block(&old.body) }))
            }
            Stmt::FilterBlock(old) => {
                let filter = self.block_filter(&old.filter);
                let body = self.block(&old.body);
                Stmt::FilterBlock(with_span_of(old, FilterBlock { filter, filter_span: old.filter_span, body }))
            }
            Stmt::Macro(old) => {
                self.declare(old.name);
                self.note_macro(old);
                Stmt::Macro(self.macro_definition(old))
            }
            Stmt::CallBlock(old) => {
                let call = self.call(&old.call, Position::Value);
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
            Stmt::Do(old) => Stmt::Do(with_span_of(old, Do { call: self.call(&old.call, Position::Value) })),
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
        let defaults = self.defaults(old);
        let body = self.macro_body(&old.body, old.span());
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
            // The attribute is written and not read, so it must not count as one whose value is used.
            Expr::GetAttr(_) => self.unchecked(|this| this.operand(old, Position::Condition)),
            // Of these, the parser gives only a list that is nested past the limit.
            Expr::List(_)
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

    fn without_check(&mut self, old: &Expr<'a>) -> Expr<'a> {
        self.unchecked(|this| this.expression(old))
    }

    fn unchecked(&mut self, copy: impl FnOnce(&mut Self) -> Expr<'a>) -> Expr<'a> {
        let outer = std::mem::replace(&mut self.unchecked, true);
        let new = copy(self);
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

fn constant<'a>(value: Value, span: Span) -> Expr<'a> {
    Expr::Const(Spanned::new(Const { value }, span))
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
