//! Copies the values that are given a name, so that an `and` or `or` in one means what the uses of that name call for.

use minijinja::machinery::ast::*;

use super::output::Parent;
use super::{Rewriter, split_attributes};
use crate::template::position::Position;
use crate::template::truth::{PAIR, PAIRED_CONDITION, PAIRED_VALUE};

impl<'a> Rewriter<'a> {
    /// Copies both sides of an assignment.
    pub(super) fn assignment(&mut self, target: &Expr<'a>, value: &Expr<'a>) -> (Expr<'a>, Expr<'a>) {
        let new_target = self.target(target);
        // The variable may hold untrusted text at another time.
        let parent = Parent { is_tainted: self.options.taints.is_some(), is_traced: false };
        let new_value = self.with_parent(parent, |this| match split_attributes(target) {
            (Expr::Var(root), links) => match links.first() {
                Some(field) => {
                    this.callees.note_field(field.name);
                    let position = this.field_position(Position::Assigned(root.id), field.name);
                    this.operand(value, position)
                }
                None => this.variable_value(root.id, value),
            },
            _ => this.expression(value),
        });
        (new_target, new_value)
    }

    /// Copies what is given to a variable, or to the parameter of a macro.
    pub(super) fn variable_value(&mut self, name: &'a str, old: &Expr<'a>) -> Expr<'a> {
        // A pair takes two copies of its expression, so pairs within pairs would take exponential time.
        if !self.options.flags.paired.contains(name) || self.is_in_pair || matches!(old, Expr::Call(_)) {
            return self.operand(old, self.assigned(name));
        }
        self.is_in_pair = true;
        let expr = Some(self.expression(old));
        let args = vec![CallArg::Pos(self.operand(old, Position::Condition))];
        self.is_in_pair = false;
        Expr::Filter(Spanned::new(Filter { name: PAIR, expr, args }, old.span()))
    }

    /// Copies the default values of a macro, which belong to its last parameters.
    pub(super) fn defaults(&mut self, old: &Macro<'a>) -> Vec<Expr<'a>> {
        let parameters = &old.args[old.args.len().saturating_sub(old.defaults.len())..];
        let copy = |(parameter, value): (&Expr<'a>, &Expr<'a>)| {
            if let Expr::Var(var) = parameter { self.variable_value(var.id, value) } else { self.expression(value) }
        };
        parameters.iter().zip(&old.defaults).map(copy).collect()
    }

    /// Wraps the read of a variable that may hold a pair.
    #[inline(never)]
    pub(super) fn variable_read(&mut self, old: &Spanned<Var<'a>>, position: Position<'a>) -> Expr<'a> {
        self.flags.note_read(old.id, position);
        let new = Expr::Var(Spanned::new(Var { id: old.id }, old.span()));
        if !self.options.flags.paired.contains(old.id) {
            return new;
        }
        let name = if position == Position::Condition { PAIRED_CONDITION } else { PAIRED_VALUE };
        Expr::Filter(Spanned::new(Filter { name, expr: Some(new), args: Vec::new() }, old.span()))
    }

    /// The position of a field's value, in a map or a namespace that stands at `holder`.
    pub(super) fn field_position(&mut self, holder: Position<'a>, field: &'a str) -> Position<'a> {
        let Position::Assigned(holder) = holder else { return Position::Value };
        self.flags.note_attribute(holder, field);
        self.assigned(field)
    }

    /// Notes a macro's parameters, unless another macro of that name has different ones.
    pub(super) fn note_macro(&mut self, definition: &Macro<'a>) {
        let name = |parameter: &Expr<'a>| if let Expr::Var(var) = parameter { var.id } else { "" };
        let names = Vec::from_iter(definition.args.iter().map(name));
        let known = self.parameters.entry(definition.name).or_insert_with(|| names.clone());
        if *known != names {
            known.clear();
        }
    }

    /// The parameter that an argument is for, if the callee is a macro.
    pub(super) fn parameter(&self, callee: &str, index: usize, argument: &CallArg<'a>) -> Option<&'a str> {
        let parameters = self.parameters.get(callee)?;
        match argument {
            CallArg::Pos(_) => parameters.get(index).copied(),
            CallArg::Kwarg(name, _) => Some(name),
            CallArg::PosSplat(_) | CallArg::KwargSplat(_) => None,
        }
    }

    fn assigned(&self, name: &'a str) -> Position<'a> {
        if self.options.flags.conditions.contains(name) { Position::Condition } else { Position::Assigned(name) }
    }
}
