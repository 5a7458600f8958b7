//! Bounds a template's tokens before it is parsed, and finds the stack that compiling it may need.
//!
//! The engine limits brackets and blocks, but not chains such as `a + b + …`, `x | f | g …`, `not not …` or `elif`.
//! Each link makes the tree one level deeper, and the tree is parsed, compiled and dropped by recursion. A stack
//! overflow cannot be caught, so the depth must be known beforehand.

#![deny(clippy::wildcard_enum_match_arm, clippy::match_wildcard_for_single_variants)]

use minijinja::machinery::{self, Token};
use minijinja::syntax::SyntaxConfig;

use crate::limits::{MAX_TEMPLATE_DEPTH, MAX_TEMPLATE_OPERATORS, MAX_TEMPLATE_TOKENS};

/// Frames are several times larger without optimisation. Stack that is not reached takes no memory.
const SCALE: usize = if cfg!(debug_assertions) { 4 } else { 1 };
/// The stack for one level of brackets or blocks, each of which takes many frames. The engine allows 150 levels.
const STACK_PER_BRACKET: usize = SCALE * (16 << 10);
pub const MAX_BRACKETS: usize = 150;
/// The stack for parsing and dropping one link of a chain.
const STACK_PER_OPERATOR: usize = SCALE * (2 << 10);
/// The stack for rewriting and compiling one link. Those passes stop at [`MAX_TEMPLATE_DEPTH`].
const STACK_PER_LEVEL: usize = SCALE * (4 << 10);
const STACK_BASE: usize = SCALE * (64 << 10);

/// Upper bounds on how deep the syntax tree of a template will be, found from its tokens alone.
pub struct Nesting {
    pub tokens: usize,
    /// An upper bound on the operators along one path through the tree.
    operators: usize,
    /// An upper bound on the brackets and blocks that are open at once.
    brackets: usize,
}

/// A tag, or a pair of brackets, that is open.
#[derive(Default)]
struct Group {
    /// The operators before it in the groups that enclose it.
    above: usize,
    /// The operators since the last comma. No chain continues over a comma.
    operators: usize,
    /// The deepest group that has closed since the last comma.
    inner: usize,
    /// The deepest part before the last comma.
    earlier: usize,
}

impl Nesting {
    /// Measures a template, or names the limit that it exceeds. Measuring ends at an invalid token, as parsing will.
    pub fn of(source: &str, is_expression: bool, syntax: SyntaxConfig) -> Result<Nesting, String> {
        let mut nesting = Nesting { tokens: 0, operators: 0, brackets: 0 };
        let mut group = Group::default();
        let mut outer = Vec::new();
        // The count of `elif` in each `if` that is open, and their sum.
        let mut branches = Vec::new();
        let mut elifs = 0;
        let mut statements = 0;
        let mut starts_statement = false;
        for (token, _) in machinery::tokenize(source, is_expression, syntax).map_while(Result::ok) {
            match token {
                Token::Ident("if") if starts_statement => branches.push(0),
                Token::Ident("elif") if starts_statement => {
                    elifs += 1;
                    if let Some(count) = branches.last_mut() {
                        *count += 1;
                    }
                }
                Token::Ident("endif") if starts_statement => elifs -= branches.pop().unwrap_or(0),
                Token::BlockStart | Token::VariableStart => {
                    group = Group::default();
                    outer.clear();
                }
                Token::ParenOpen | Token::BracketOpen | Token::BraceOpen => {
                    group.operators += 1;
                    let opened = Group { above: group.above + group.operators, ..Default::default() };
                    outer.push(std::mem::replace(&mut group, opened));
                }
                Token::ParenClose | Token::BracketClose | Token::BraceClose => {
                    if let Some(parent) = outer.pop() {
                        group = Group { inner: parent.inner.max(group.depth()), ..parent };
                    }
                }
                Token::Comma => group = Group { earlier: group.depth(), operators: 0, inner: 0, ..group },
                Token::Ident("not" | "and" | "or" | "if" | "is" | "in") => group.operators += 1,
                Token::Ident(_) | Token::Str(_) | Token::String(_) | Token::TemplateData(_) => {}
                Token::Int(_) | Token::Int128(_) | Token::Float(_) | Token::BlockEnd | Token::VariableEnd => {}
                Token::Plus
                | Token::Minus
                | Token::Mul
                | Token::Div
                | Token::FloorDiv
                | Token::Pow
                | Token::Mod
                | Token::Dot
                | Token::Colon
                | Token::Tilde
                | Token::Assign
                | Token::Pipe
                | Token::Eq
                | Token::Ne
                | Token::Gt
                | Token::Gte
                | Token::Lt
                | Token::Lte => group.operators += 1,
            }
            starts_statement = matches!(token, Token::BlockStart);
            statements += usize::from(starts_statement);
            nesting.tokens += 1;
            nesting.brackets = nesting.brackets.max(statements + outer.len());
            nesting.operators = nesting.operators.max(elifs + group.above + group.depth());
            if nesting.tokens > MAX_TEMPLATE_TOKENS {
                return Err(format!("the template has more than the limit of {MAX_TEMPLATE_TOKENS} tokens"));
            }
            if nesting.operators > MAX_TEMPLATE_OPERATORS {
                return Err(format!("the template chains more than the limit of {MAX_TEMPLATE_OPERATORS} operators"));
            }
        }
        Ok(nesting)
    }

    /// The bytes of stack that are enough to compile the template.
    pub fn stack(&self) -> usize {
        STACK_BASE
            + self.brackets.min(MAX_BRACKETS) * STACK_PER_BRACKET
            + self.operators * STACK_PER_OPERATOR
            + self.operators.min(MAX_TEMPLATE_DEPTH) * STACK_PER_LEVEL
    }
}

impl Group {
    fn depth(&self) -> usize {
        self.earlier.max(self.operators + self.inner)
    }
}
