//! Copies what a template writes. A guarded one also gets the filters that [trace](crate::template::trust::trace)
//! untrusted text on its way to the output.

use minijinja::Value;
use minijinja::machinery::Span;
use minijinja::machinery::ast::*;

use super::{Rewriter, constant, with_span_of};
use crate::template::callees::text_argument;
use crate::template::position::Position;
use crate::template::trust::trace::{self, Operation};
use crate::template::trust::{Site, Taint};

/// The filters and methods that may leave parts of their operands as they are.
const TRACED_FILTERS: &str =
    "dirname format indent join lower normpath path_join regex_replace replace string trim upper";
const TRACED_METHODS: &str = "format join lower lstrip replace rstrip strip upper";

/// What the expression around an operand needs of it, in a guarded template.
#[derive(Clone, Copy, Default)]
pub(super) struct Parent {
    /// It may hold untrusted text, and so may be taken for untrusted if it passes the operand on.
    pub is_tainted: bool,
    /// It is an [`Operation`].
    pub is_traced: bool,
}

impl<'a> Rewriter<'a> {
    /// Copies what a `{{ }}` writes.
    pub(super) fn output(&mut self, old: &Expr<'a>) -> Expr<'a> {
        // A comma in text would widen a rule's target, so a list that the author joins is inserted as the list.
        if let Expr::Filter(join) = old
            && self.options.is_target
            && self.captures == 0
            && (join.name, join.args.len()) == ("join", 1)
            && text_argument(&join.args, 0).map(str::trim) == Some(",")
        {
            let expr = self.optional(&join.expr);
            return Expr::Filter(with_span_of(join, Filter { name: "list", expr, args: Vec::new() }));
        }
        let new = self.expression(old);
        match self.taint(old) {
            taint if taint.is_trusted() || self.is_untraced => new,
            taint => self.set_aside(Some(new), taint, old.span()),
        }
    }

    /// Copies a recursive loop, a `{% call %}` or a `{% filter %}`. Its text may be worked on before it is written, so
    /// a guarded template sets it aside afterwards.
    #[inline(never)]
    pub(super) fn captured_statement(&mut self, old: &Stmt<'a>, span: Span) -> Stmt<'a> {
        let taints = self.options.taints.as_ref().filter(|_| !self.is_untraced);
        let taint = taints.map(|taints| taints.of_node(old)).filter(|taint| !taint.is_trusted());
        let new = self.capturing(matches!(old, Stmt::FilterBlock(_)), |this| this.other_statement(old));
        let Some(taint) = taint else { return new };
        let text = (!matches!(old, Stmt::ForLoop(_))).then(|| apply(trace::RETURNED, None, None, span));
        filter_block(self.set_aside(text, taint, span), vec![new], span)
    }

    /// Copies a block whose text becomes a value. `is_assembled` says whether a guarded template puts back what the
    /// block has set aside. If not, it must set nothing aside.
    pub(super) fn capturing<T>(&mut self, is_assembled: bool, copy: impl FnOnce(&mut Self) -> T) -> T {
        self.captures += 1;
        let outer = std::mem::replace(&mut self.is_untraced, !is_assembled);
        let new = copy(self);
        self.is_untraced = outer;
        self.captures -= 1;
        new
    }

    /// In a guarded template, the text of the block to which a filter is applied.
    pub(super) fn assembled(&self, span: Span) -> Option<Expr<'a>> {
        self.options.taints.is_some().then(|| apply(trace::ASSEMBLE, None, None, span))
    }

    /// Copies the filters of a `{% filter %}`.
    pub(super) fn block_filter(&mut self, old: &Expr<'a>) -> Expr<'a> {
        let new = self.without_check(old);
        if self.options.taints.is_some() { apply(trace::RETURN, Some(new), None, old.span()) } else { new }
    }

    pub(super) fn macro_body(&mut self, old: &[Stmt<'a>], span: Span) -> Vec<Stmt<'a>> {
        let body = self.capturing(true, |this| this.block(old));
        match self.assembled(span) {
            Some(text) => vec![filter_block(apply(trace::RETURN, Some(text), None, span), body, span)],
            None => body,
        }
    }

    /// Makes an expression the parent of those that are copied next. Returns its own parent, for [`trace`](Self::trace).
    #[inline(never)]
    pub(super) fn enter(&mut self, old: &Expr<'a>) -> Parent {
        let is_tainted = !self.taint(old).is_trusted();
        std::mem::replace(&mut self.parent, Parent { is_tainted, is_traced: is_tainted && operation(old).is_some() })
    }

    /// Leaves an expression, and wraps its copy in the filters that it and its parent need.
    #[inline(never)]
    pub(super) fn trace(&mut self, old: &Expr<'a>, mut new: Expr<'a>, position: Position, parent: Parent) -> Expr<'a> {
        let (this, span) = (std::mem::replace(&mut self.parent, parent), old.span());
        if this.is_traced {
            new = apply(trace::RESULT, Some(new), operation(old).map(Value::from_object), span);
        } else if this.is_tainted {
            if matches!(old, Expr::Call(call) if matches!(call.identify_call(), CallType::Function(_))) {
                new = apply(trace::RETURNED, Some(new), None, span);
            }
        } else if parent.is_tainted && position != Position::Condition {
            new = apply(trace::OWN, Some(new), None, span);
        }
        if parent.is_traced {
            let site = Site { taint: self.taint(old), offset: span.start_offset as usize };
            new = apply(trace::OPERAND, Some(new), Some(Value::from_object(site)), span);
        }
        new
    }

    /// Copies operands for a parent other than the current one.
    pub(super) fn with_parent<T>(&mut self, parent: Parent, copy: impl FnOnce(&mut Self) -> T) -> T {
        let outer = std::mem::replace(&mut self.parent, parent);
        let new = copy(self);
        self.parent = outer;
        new
    }

    fn taint(&self, old: &Expr<'a>) -> Taint {
        self.options.taints.as_ref().map(|taints| taints.of_node(old)).unwrap_or_default()
    }

    fn set_aside(&mut self, expr: Option<Expr<'a>>, taint: Taint, span: Span) -> Expr<'a> {
        let site = Site { taint, offset: span.start_offset as usize };
        if self.captures == 0 {
            self.sites.push(site);
        }
        apply(trace::SET_ASIDE, expr, Some(Value::from_object(site)), span)
    }
}

/// How an expression builds text from its operands, if that can be traced.
fn operation(expr: &Expr<'_>) -> Option<Operation> {
    let find = |names: &'static str, name: &str, arguments: &[CallArg<'_>]| {
        let is_positional = arguments.iter().all(|argument| matches!(argument, CallArg::Pos(_)));
        names.split(' ').find(|known| *known == name && is_positional)
    };
    if let Expr::BinOp(binary) = expr {
        if matches!(binary.op, BinOpKind::Concat | BinOpKind::Add) {
            return Some(Operation::Concatenate);
        }
        percent_arguments(binary).map(|arguments| Operation::Filter("format", 1 + arguments.len()))
    } else if let Expr::Filter(filter) = expr {
        let name = find(TRACED_FILTERS, filter.name, &filter.args).filter(|_| filter.expr.is_some())?;
        Some(Operation::Filter(name, 1 + filter.args.len()))
    } else if let Expr::Call(call) = expr
        && let Expr::GetAttr(method) = &call.expr
    {
        Some(Operation::Method(find(TRACED_METHODS, method.name, &call.args)?, 1 + call.args.len()))
    } else {
        None
    }
}

/// The values in Python's `'%s-%s' % (a, b)`, if the expression is of that kind.
pub(super) fn percent_arguments<'e, 'a>(binary: &'e BinOp<'a>) -> Option<&'e [Expr<'a>]> {
    let is_format = matches!(&binary.left, Expr::Const(format) if format.value.as_str().is_some());
    let values =
        if let Expr::Tuple(tuple) = &binary.right { &tuple.items } else { std::slice::from_ref(&binary.right) };
    (is_format && matches!(binary.op, BinOpKind::Rem)).then_some(values)
}

fn apply<'a>(name: &'a str, expr: Option<Expr<'a>>, argument: Option<Value>, span: Span) -> Expr<'a> {
    let args = Vec::from_iter(argument.map(|argument| CallArg::Pos(constant(argument, span))));
    Expr::Filter(Spanned::new(Filter { name, expr, args }, span))
}

fn filter_block<'a>(filter: Expr<'a>, body: Vec<Stmt<'a>>, span: Span) -> Stmt<'a> {
    Stmt::FilterBlock(Spanned::new(FilterBlock { filter, filter_span: span, body }, span))
}
