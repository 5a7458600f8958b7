//! Notes the filters, tests and methods that a template names, for the checks that come before it runs.

use std::collections::BTreeSet;

use minijinja::machinery::ast::{CallArg, Expr};

use super::{TEXT_ENV, library};

/// What the engine's `loop` can do.
const LOOP_METHODS: [&str; 2] = ["changed", "cycle"];
/// Python's methods that change a list or map.
const MUTATORS: [&str; 8] = ["append", "extend", "insert", "pop", "remove", "setdefault", "sort", "update"];

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Callee {
    Filter(String),
    Test(String),
    Method(String),
}

#[derive(Default)]
pub struct Callees {
    /// Those that the template calls by name, other than methods.
    direct: BTreeSet<Callee>,
    /// Methods, and the filters and tests that it passes as text, as in `map('upper')`.
    indirect: BTreeSet<Callee>,
    /// The keys of its maps and namespaces. One may hold a macro, which is then called like a method.
    fields: BTreeSet<String>,
    has_newer_syntax: bool,
}

/// What the checks need to know of a template's callees.
#[derive(Debug, Default)]
pub struct Findings {
    /// A message about a filter or test that does not exist. The engine notices one only when it gets there.
    pub unknown: Option<String>,
    /// The same for a method, or a name that is passed as text. The first release did not check these, so a stored
    /// template may have one in a branch that is never taken, and must stay accepted.
    pub unknown_indirect: Option<String>,
    /// Whether it uses something that the first release lacks.
    pub uses_library: bool,
}

impl Callees {
    pub fn note_filter(&mut self, name: &str, arguments: &[CallArg<'_>]) {
        self.direct.insert(Callee::Filter(name.to_owned()));
        let text = |index| text_argument(arguments, index).map(str::to_owned);
        self.indirect.extend(match name {
            "map" => text(0).map(Callee::Filter),
            "select" | "reject" => text(0).map(Callee::Test),
            "selectattr" | "rejectattr" => text(1).map(Callee::Test),
            _ => None,
        });
    }

    pub fn note_test(&mut self, name: &str) {
        self.direct.insert(Callee::Test(name.to_owned()));
    }

    pub fn note_method(&mut self, name: &str) {
        if !LOOP_METHODS.contains(&name) {
            self.indirect.insert(Callee::Method(name.to_owned()));
        }
    }

    pub fn note_field(&mut self, name: &str) {
        self.fields.insert(name.to_owned());
    }

    /// Notes a use of the library that names none of its filters, tests or methods.
    pub fn note_newer_syntax(&mut self) {
        self.has_newer_syntax = true;
    }

    pub fn finish(mut self) -> Findings {
        let uses_library = self.has_newer_syntax || self.direct.iter().chain(&self.indirect).any(library::has);
        self.indirect.retain(|callee| !matches!(callee, Callee::Method(name) if self.fields.contains(name)));
        Findings {
            unknown: self.direct.iter().find_map(explain_if_unknown),
            unknown_indirect: self.indirect.iter().find_map(explain_if_unknown),
            uses_library,
        }
    }
}

/// The positional argument at `index`, if it is a literal text.
pub fn text_argument<'e>(arguments: &'e [CallArg<'_>], index: usize) -> Option<&'e str> {
    let CallArg::Pos(Expr::Const(constant)) = arguments.get(index)? else { return None };
    constant.value.as_str()
}

fn explain_if_unknown(callee: &Callee) -> Option<String> {
    let (what, name) = match callee {
        Callee::Filter(name) => ("filter", name),
        Callee::Test(name) => ("test", name),
        Callee::Method(_) if library::has(callee) => return None,
        Callee::Method(name) if MUTATORS.contains(&name.as_str()) => {
            return Some(format!(
                "there is no method `{name}`, because lists and maps never change; make a new one with `+` or a \
                 filter, and keep it in a `namespace`"
            ));
        }
        Callee::Method(name) => return Some(format!("there is no method `{name}`")),
    };
    let exists = TEXT_ENV.empty_state().perform_test(what, &[name.as_str().into()]).unwrap_or(false);
    (!exists).then(|| format!("there is no {what} `{name}`"))
}
