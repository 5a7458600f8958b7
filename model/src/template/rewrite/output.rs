//! Copies what a template writes. In a guarded one, each value that may be untrusted is set aside on its way out.

use minijinja::Value;
use minijinja::machinery::Span;
use minijinja::machinery::ast::*;

use super::{Rewriter, constant, with_span_of};
use crate::template::callees::text_argument;
use crate::template::position::Position;
use crate::template::trust::{SET_ASIDE, Site, Taint};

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
        let is_guarded = self.options.taints.is_some() && self.captures == 0;
        self.operand(old, if is_guarded { Position::Inserted } else { Position::Value })
    }

    /// Copies a block whose text may be worked on before it is written. A placeholder in it could be mangled, so in a
    /// guarded template the block is set aside as a whole.
    #[inline(never)]
    pub(super) fn captured_statement(&mut self, old: &Stmt<'a>, span: Span) -> Stmt<'a> {
        let taints = self.options.taints.as_mut().filter(|_| self.captures == 0);
        let taint = taints.map(|taints| taints.statement(old)).filter(|taint| !taint.is_trusted());
        let new = self.capturing(|this| this.other_statement(old));
        let Some(taint) = taint else { return new };
        let filter = self.set_aside(None, taint, Position::Inserted, span);
        Stmt::FilterBlock(Spanned::new(FilterBlock { filter, filter_span: span, body: vec![new] }, span))
    }

    pub(super) fn capturing<T>(&mut self, copy: impl FnOnce(&mut Self) -> T) -> T {
        self.captures += 1;
        let new = copy(self);
        self.captures -= 1;
        new
    }

    /// Has a value set aside on its way to the output, if it may be untrusted.
    #[inline(never)]
    pub(super) fn guard(&mut self, old: &Expr<'a>, new: Expr<'a>, position: Position<'a>) -> Expr<'a> {
        match self.options.taints.as_mut().map(|taints| taints.expression(old)) {
            Some(taint) if !taint.is_trusted() => self.set_aside(Some(new), taint, position, old.span()),
            Some(_) | None => new,
        }
    }

    fn set_aside(&mut self, expr: Option<Expr<'a>>, taint: Taint, position: Position<'a>, span: Span) -> Expr<'a> {
        let site =
            Site { taint, is_concatenated: position == Position::Concatenated, offset: span.start_offset as usize };
        self.sites.push(site);
        let args = vec![CallArg::Pos(constant(Value::from_object(site), span))];
        Expr::Filter(Spanned::new(Filter { name: SET_ASIDE, expr, args }, span))
    }
}

/// Whether an expression's output is that of its operands, so that each of those can be guarded by itself.
pub(super) fn hands_output_down(expr: &Expr<'_>) -> bool {
    use BinOpKind as Op;

    matches!(expr, Expr::IfExpr(_))
        || matches!(expr, Expr::BinOp(binary) if matches!(binary.op, Op::Concat | Op::ScAnd | Op::ScOr))
        || matches!(expr, Expr::Filter(filter) if is_default(filter))
}

/// Whether it is `default`, with its fallback, if any, as a plain argument.
pub(super) fn is_default(filter: &Filter<'_>) -> bool {
    matches!(filter.name, "d" | "default") && matches!(filter.args.first(), None | Some(CallArg::Pos(_)))
}
