//! Expands templates. Each is expanded once, and what it inserts is never expanded again.
//!
//! Templates are the only user code that a controller runs, so none may panic, overflow the stack, hang or fill the
//! memory. A template is compiled in three passes: `nesting` bounds its tokens, `rewrite` makes its syntax tree safe to
//! compile, and `instrument` adds checks to its instructions. As it runs, `weight` bounds the values that it builds,
//! `probe` and `price` charge for the values that it traverses, and `usage` stops it at the limits. A panic in the
//! engine, minijinja, fails only that template.
//!
//! On top of the engine, `compare` and `truth` read text that spells a number or a boolean as one, `library` has the
//! filters, tests and methods that the engine lacks, and `trust` confines text from events, hosts and the
//! callers of runbooks.
//!
//! Three things are counted:
//!
//! - *Fuel* is the engine's count of instructions and of the data that they produce. Messages call it operations.
//! - *Work* is our count of the values that are traversed, which fuel leaves out.
//! - The [`Meter`] adds both to the cost of compiling and parsing, as an estimate of CPU time for the leader.

mod cache;
mod callees;
mod compare;
mod instrument;
mod json_text;
mod library;
mod marker;
mod meter;
mod namespace;
mod nesting;
mod position;
mod price;
mod probe;
mod program;
mod rewrite;
#[doc(hidden)]
pub mod substitute;
mod target;
mod trust;
mod truth;
mod usage;
mod variable;
mod weight;

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, LazyLock};

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, Rest, ValueKind, ValueOrKwargs};
use minijinja::{AutoEscape, Environment, Error, ErrorKind, Output, State, UndefinedBehavior, Value, filters};
use serde_json::Value as Json;

pub(crate) use self::cache::Parsed;
pub use self::meter::Meter;
use self::program::{CompileError, Evaluation, Program, SourceKind, Survey};
use self::trust::trace;
pub(crate) use self::trust::{Argument, CallerText, CommandLine, Exposure, Guard, Role};
pub(crate) use self::variable::Variable;
use self::weight::Purpose;
use crate::admission::clipped;
use crate::contain::{self, Panic};
use crate::limits::{MAX_RUN_BYTES, MAX_TEMPLATE_FUEL, MAX_TEMPLATE_WORK, MAX_TEMPLATES_FUEL, MAX_WARNINGS};

/// Every name that a template may start from, somewhere.
pub const NAMES: [&str; 7] = ["inputs", "item", "event", "host", "run", "steps", "batch"];

const MAX_INDENT: usize = 16;
/// The stack that any template needs to run. A fixed size is enough, because macros and values nest to fixed limits.
const RUN_STACK: usize = if cfg!(debug_assertions) { 4 << 20 } else { 1 << 20 };
/// The meter's units for starting any template, and for a panic.
const RUN_COST: u64 = 20;
const PANIC_COST: u64 = 1_000;

static TEXT_ENV: LazyLock<Environment<'static>> = LazyLock::new(|| environment(inserted_text));
static TARGET_ENV: LazyLock<Environment<'static>> = LazyLock::new(|| environment(target::write_any));
static RULE_TARGET_ENV: LazyLock<Environment<'static>> = LazyLock::new(|| environment(target::write_names));
static TAG_ENV: LazyLock<Environment<'static>> = LazyLock::new(|| environment(target::write_literal));

/// The environment for the `dest` of a sync with `delete`. An empty value or `..` would make the sync prune a directory
/// above the intended one, so both are refused.
static PRUNED_PATH_ENV: LazyLock<Environment<'static>> = LazyLock::new(|| {
    environment(|value| {
        let text = inserted_text(value)?;
        let parts = || text.split('/').map(str::trim);
        if parts().any(|part| !["", "."].contains(&part)) && !parts().any(|part| part == "..") {
            return Ok(text);
        }
        let refusal = format!("{:?} in `dest` could make `delete` prune a directory above", clipped(&text, 60));
        Err(Error::new(ErrorKind::InvalidOperation, refusal))
    })
});

/// Why a template cannot be expanded. The message is meant for its author.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct TemplateError {
    message: String,
}

/// The values that templates see, and the budget that those templates share.
///
/// Set the values first, with the `with` methods. Then call the `render` methods for text, and
/// [`evaluate`](Self::evaluate) or [`holds`](Self::holds) for an expression, any number of times and in any order. A
/// template cannot change the values. Its source need not have been checked: a bad or costly one gives an error, and
/// never a panic.
///
/// Each template has its own limits. All the templates run through a context and its clones also share a limit, and
/// once they have passed it every later one fails. [`renewed`](Self::renewed) gives the same values a new budget. Every
/// call charges the context's [`Meter`], whether or not it succeeds.
#[derive(Clone, Debug, Default)]
pub struct Context {
    values: BTreeMap<&'static str, Value>,
    exposure: Exposure,
    caller: CallerText,
    usage: Arc<SharedUsage>,
    meter: Meter,
}

/// The cost of every template that has seen a context or its clones.
#[derive(Debug, Default)]
struct SharedUsage {
    fuel: AtomicU64,
    work: AtomicU64,
}

impl Context {
    pub fn new(meter: &Meter) -> Context {
        let (values, exposure, caller, usage) = Default::default();
        Context { values, exposure, caller, usage, meter: meter.clone() }
    }

    pub fn with(mut self, name: &'static str, value: &Json) -> Context {
        self.set(name, Variable::of(value, &self.meter));
        self
    }

    /// Adds a value from JSON text. If the text is empty or is not valid JSON, the name stays undefined.
    pub fn with_json(mut self, name: &'static str, text: &str) -> Context {
        self.set(name, Variable::parse(text, &self.meter));
        self
    }

    /// Adds `inputs`, each of which is JSON text.
    pub fn with_inputs(mut self, inputs: &BTreeMap<String, String>) -> Context {
        self.set("inputs", Variable::of_inputs(inputs, &self.meter));
        self
    }

    pub(crate) fn with_exposure(self, exposure: Exposure) -> Context {
        Context { exposure, ..self }
    }

    /// Says which inputs come from a runbook's caller. `items_from` is the expression of the step's loop, if it has one.
    pub(crate) fn with_caller(self, caller: CallerText, items_from: &str) -> Context {
        let mut context = Context { caller, ..self };
        if context.caller.is_mentioned_in(items_from) {
            let tag = context.first_tag_of_caller(&format!("{{{{ {} }}}}", strip_braces(items_from)));
            context.caller.has_item = !matches!(tag, Ok(None));
        }
        context
    }

    pub fn meter(&self) -> &Meter {
        &self.meter
    }

    pub(crate) fn set(&mut self, name: &'static str, variable: Variable) {
        if !variable.0.is_undefined() {
            self.values.insert(name, variable.0);
        }
    }

    pub(crate) fn has(&self, name: &str) -> bool {
        self.values.contains_key(name)
    }

    /// Returns a context with the same values and an unspent budget, which charges `meter`.
    pub fn renewed(&self, meter: &Meter) -> Context {
        Context { usage: Arc::default(), meter: meter.clone(), ..self.clone() }
    }

    /// Expands a template. Text that is not one, by [`is_template`], is returned unchanged.
    pub fn render(&self, source: &str) -> Result<String, TemplateError> {
        self.render_in(&TEXT_ENV, source)
    }

    /// Expands a target, in which a list stands for the union of its entries. If the context has an event, each
    /// inserted value must be a plain name or a list of them, so that the event cannot widen the target.
    pub fn render_target(&self, source: &str) -> Result<String, TemplateError> {
        if !self.has("event") || !is_template(source) {
            return self.render_in(&TARGET_ENV, source);
        }
        let target = self.expand(&RULE_TARGET_ENV, source, SourceKind::Target)?;
        // Two plain names, such as `a` and `ll`, can make the one word that is not.
        let has_all = |text: &str| {
            let mut words = text.split(|c: char| !c.is_alphanumeric() && !"-_.=".contains(c));
            words.any(|word| word.eq_ignore_ascii_case("all"))
        };
        if has_all(&target) && !has_all(source) {
            return Err(TemplateError::new("the target comes to `all`, and an event may not widen a target".into()));
        }
        Ok(target)
    }

    /// Expands a template that is to give names of hosts, in which a list stands for its entries.
    pub(crate) fn render_names(&self, source: &str) -> Result<String, TemplateError> {
        self.render_in(&TARGET_ENV, source)
    }

    /// Expands a pattern of tags. What it inserts must be no pattern, or a host could widen it through an output.
    pub(crate) fn render_tag(&self, source: &str) -> Result<String, TemplateError> {
        self.render_in(&TAG_ENV, source)
    }

    /// Fails if untrusted text would break out of its place in what this template gives.
    pub(crate) fn check_untrusted(&self, source: &str, guard: Guard) -> Result<(), TemplateError> {
        if matches!(guard, Guard::Account(_)) || self.guarded(source, guard)?.is_none() {
            return Ok(());
        }
        let Some(guard) = guard.resolve(&self.meter) else { return Ok(()) };
        self.run(&TEXT_ENV, source, self.guarded_kind(source), |_, Evaluation { text, .. }| {
            trust::check(guard, &text, source, self.exposure, &self.meter).map_err(TemplateError::new)
        })
    }

    /// Says where [`check_untrusted`](Self::check_untrusted) could fail for some values. It needs none of them.
    pub(crate) fn untrusted_warnings(&self, source: &str, guard: Guard) -> Vec<String> {
        let Ok(Some(program)) = self.guarded(source, guard) else { return Vec::new() };
        let Some(guard) = guard.resolve(&self.meter) else { return Vec::new() };
        let may_reread = self.caller.is_mentioned_in(source) && guard.may_reread(source, &self.meter);
        let warnings = program
            .survey
            .sites
            .iter()
            .filter_map(|site| trust::warning(guard, site, source, self.exposure, may_reread));
        warnings.take(MAX_WARNINGS).collect()
    }

    /// The first tag of a template that may insert something of a caller's. It needs no values.
    pub(crate) fn first_tag_of_caller(&self, source: &str) -> Result<Option<String>, TemplateError> {
        let Some(program) = self.guarded(source, Guard::Target)? else { return Ok(None) };
        let site = program.survey.sites.iter().find(|site| site.taint.all().has_caller());
        Ok(site.map(|site| tag_at(source, site.offset)))
    }

    /// The guarded program, unless the text inserts nothing that this guard distrusts.
    fn guarded(&self, source: &str, guard: Guard) -> Result<Option<Arc<Program>>, TemplateError> {
        let is_read = |name: &&str| source.contains(name) && (*name != "item" || self.exposure.item_is_from_event);
        let reads_others = || !guard.is_only_for_callers() && ["event", "host", "steps", "item"].iter().any(is_read);
        if !is_template(source) || !(self.caller.is_mentioned_in(source) || reads_others()) {
            return Ok(None);
        }
        let program = compile_for(source, self.guarded_kind(source), &self.caller, &self.meter)?;
        Ok(Some(program).filter(|program| !program.survey.sites.is_empty()))
    }

    fn guarded_kind(&self, source: &str) -> SourceKind {
        if self.caller.is_mentioned_in(source) { SourceKind::GuardedForCaller } else { SourceKind::Guarded }
    }

    /// Expands the path of a directory that will be pruned. Each inserted value must name something and hold no `..`.
    pub(crate) fn render_pruned(&self, source: &str) -> Result<String, TemplateError> {
        self.render_in(&PRUNED_PATH_ENV, source)
    }

    /// Expands the content of a file. Here a complete `{# #}` comment also makes the text a template, and is removed.
    pub(crate) fn render_file(&self, source: &str) -> Result<String, TemplateError> {
        let commented = source.split_once("{#").is_some_and(|(_, rest)| rest.contains("#}"));
        if commented { self.expand(&TEXT_ENV, source, SourceKind::Text) } else { self.render(source) }
    }

    /// Returns the value of an expression, which may be written with or without `{{ }}`.
    pub fn evaluate(&self, source: &str) -> Result<Json, TemplateError> {
        self.value_of(source, SourceKind::Expression, |value| {
            self.meter.charge(4 * weight::size_of(value).work());
            serde_json::to_value(value).map_err(|error| TemplateError::new(error.to_string()))
        })
    }

    /// Evaluates an expression as a condition.
    pub fn holds(&self, source: &str) -> Result<bool, TemplateError> {
        self.value_of(source, SourceKind::Condition, |value| Ok(truth::is_true(value)))
    }

    fn value_of<T>(
        &self,
        source: &str,
        kind: SourceKind,
        read: impl FnOnce(&Value) -> Result<T, TemplateError>,
    ) -> Result<T, TemplateError> {
        let source = strip_braces(source);
        self.run(&TEXT_ENV, source, kind, |program, evaluation| {
            let value = evaluation.value.unwrap_or_default();
            // A list or map that the template built may hold an undefined value, so it is searched. A part of the
            // context cannot hold one, and may be too large to search for each job.
            if value.is_undefined() || (program.builds_containers && check_defined(&value).is_err()) {
                return Err(TemplateError::new(format!("`{}` is undefined", clipped(source, 120))));
            }
            read(&value)
        })
    }

    fn render_in(&self, environment: &Environment<'_>, source: &str) -> Result<String, TemplateError> {
        if is_template(source) { self.expand(environment, source, SourceKind::Text) } else { Ok(source.to_owned()) }
    }

    fn expand(&self, environment: &Environment<'_>, source: &str, kind: SourceKind) -> Result<String, TemplateError> {
        self.run(environment, source, kind, |_, Evaluation { text, .. }| {
            self.meter.charge_text(text.len());
            if text.len() > MAX_RUN_BYTES {
                return Err(explain(&ErrorKind::WriteFailure.into(), source));
            }
            Ok(text)
        })
    }

    /// Runs a template and passes its result to `finish`. Dropping a deep value recurses and may panic, so every value
    /// of the template is made and dropped inside the panic boundary, on the larger stack.
    fn run<T>(
        &self,
        environment: &Environment<'_>,
        source: &str,
        kind: SourceKind,
        finish: impl FnOnce(&Program, Evaluation) -> Result<T, TemplateError>,
    ) -> Result<T, TemplateError> {
        let program = compile_for(source, kind, &self.caller, &self.meter)?;
        // When a template fails, the engine drops its fuel count, and the instructions since the last probe are lost.
        // The length of the program stands in for them.
        let mut uncounted = program.length() as u64;
        let run = || match program.run(environment, self.values.clone().into()) {
            Ok(evaluation) => {
                uncounted = 0;
                finish(&program, evaluation)
            }
            Err(error) => {
                if error.kind() == ErrorKind::OutOfFuel {
                    uncounted += MAX_TEMPLATE_FUEL;
                }
                Err(explain(&error, source))
            }
        };
        if kind.is_guarded() {
            trace::begin();
        }
        let result = contain::catch(|| stacker::maybe_grow(RUN_STACK, RUN_STACK, run));
        let usage = usage::take();
        library::reset();
        trace::reset();
        self.meter.charge(RUN_COST + uncounted + usage.engine_fuel + usage.work + usage.paid_work);
        let fuel = self.usage.fuel.fetch_add(usage.fuel(), Ordering::Relaxed) + usage.fuel();
        let work = self.usage.work.fetch_add(usage.work, Ordering::Relaxed) + usage.work;
        let together = |limit| Err(TemplateError::new(format!("the templates together {limit}")));
        match result {
            Err(panic) => Err(explain_panic(&panic, source, &self.meter)),
            Ok(Ok(_)) if fuel > MAX_TEMPLATES_FUEL => {
                together(format!("take more than the limit of {MAX_TEMPLATES_FUEL} operations"))
            }
            Ok(Ok(_)) if work > MAX_TEMPLATE_WORK => {
                together(format!("go through more than the limit of {MAX_TEMPLATE_WORK} values"))
            }
            Ok(result) => result,
        }
    }
}

impl TemplateError {
    fn new(message: String) -> TemplateError {
        TemplateError { message }
    }
}

/// Whether text holds `{{` or `{%`. A `{#` alone does not count, or the shell's `${#list}` would start a comment.
pub fn is_template(text: &str) -> bool {
    text.contains("{{") || text.contains("{%")
}

/// Checks a template's syntax and that it starts only from `allowed` names. Returns the paths that it reads.
pub fn check(source: &str, allowed: &[&str]) -> Result<Vec<String>, TemplateError> {
    Meter::default().check(source, allowed)
}

impl Meter {
    /// The same as [`check`], but counted, and with the compiled template kept for its next use.
    pub fn check(&self, source: &str, allowed: &[&str]) -> Result<Vec<String>, TemplateError> {
        if is_template(source) {
            check_names(&*compile(source, SourceKind::Text, self)?, allowed, self)
        } else {
            Ok(Vec::new())
        }
    }

    /// The same as [`Meter::check`], but for an expression.
    pub fn check_condition(&self, source: &str, allowed: &[&str]) -> Result<Vec<String>, TemplateError> {
        check_names(&*compile(strip_braces(source), SourceKind::Condition, self)?, allowed, self)
    }

    /// Refuses a method that does not exist, and such a filter or test whose name is passed as text. This is only for
    /// what is being added. A stored template may have one in a branch that is never taken.
    pub(crate) fn check_methods(&self, source: &str, is_expression: bool) -> Result<(), TemplateError> {
        let program = self.program(source, is_expression)?;
        match program.as_ref().and_then(|program| program.survey.callees.unknown_indirect.as_ref()) {
            Some(unknown) => Err(TemplateError::new(clipped(unknown, 200))),
            None => Ok(()),
        }
    }

    /// Whether a template uses a filter, test or method that the first release lacks.
    pub(crate) fn uses_library(&self, source: &str, is_expression: bool) -> bool {
        matches!(self.program(source, is_expression), Ok(Some(program)) if program.survey.callees.uses_library)
    }

    fn program(&self, source: &str, is_expression: bool) -> Result<Option<Arc<Program>>, TemplateError> {
        if is_expression {
            return compile(strip_braces(source), SourceKind::Condition, self).map(Some);
        }
        is_template(source).then(|| compile(source, SourceKind::Text, self)).transpose()
    }
}

/// Returns the first of [`NAMES`] that stands inside `{{ }}`. Callers use it on text that is never expanded, such as
/// shell text, where such a name shows that the author expected a template.
pub fn stray_name(text: &str) -> Option<&'static str> {
    text.split("{{").skip(1).filter_map(|rest| Some(rest.split_once("}}")?.0)).find_map(|inside| {
        let mut words = inside.split(|c: char| !c.is_alphanumeric() && !"._$\"'".contains(c));
        // The first release accepted `{{ batch }}` in such text, so that stays accepted.
        let names = || NAMES.into_iter().filter(|name| *name != "batch");
        words.find_map(|word| names().find(|name| word.split('.').next() == Some(name)))
    })
}

/// Whether a template has `name` as a whole word, and not as the field of something else.
pub(crate) fn mentions(source: &str, name: &str) -> bool {
    has_word(source, name, |before| before != '.')
}

/// Whether a template has `word` as a whole word, as a field or in quotes.
pub(crate) fn mentions_field(source: &str, word: &str) -> bool {
    has_word(source, word, |_| true)
}

fn has_word(source: &str, word: &str, may_follow: fn(char) -> bool) -> bool {
    let is_in_word = |c: char| c.is_alphanumeric() || c == '_';
    source.match_indices(word).any(|(at, _)| {
        source[..at].chars().next_back().is_none_or(|before| !is_in_word(before) && may_follow(before))
            && !source[at + word.len()..].starts_with(is_in_word)
    })
}

fn compile(source: &str, kind: SourceKind, meter: &Meter) -> Result<Arc<Program>, TemplateError> {
    compile_for(source, kind, &CallerText::default(), meter)
}

/// Only one kind of program depends on `caller`, and so is cached by that as well as by its source.
fn compile_for(
    source: &str,
    kind: SourceKind,
    caller: &CallerText,
    meter: &Meter,
) -> Result<Arc<Program>, TemplateError> {
    meter.check_allowance()?;
    let (key, caller) = match kind {
        SourceKind::GuardedForCaller => (Cow::Owned(caller.key(source)), caller),
        _ => (Cow::Borrowed(source), &CallerText::default()),
    };
    meter.charge_text(key.len());
    meter.cache().program(&key, kind, || match contain::catch(|| Program::compile(source, kind, caller, meter)) {
        Ok(Ok(program)) => Ok(Arc::new(program)),
        Ok(Err(CompileError::Engine(error))) => Err(explain(&error, source)),
        Ok(Err(CompileError::Limit(limit))) => {
            Err(TemplateError::new(format!("{limit}, in `{}`", clipped(source, 60))))
        }
        Err(panic) => Err(explain_panic(&panic, source, meter)),
    })
}

fn check_names(program: &Program, allowed: &[&str], meter: &Meter) -> Result<Vec<String>, TemplateError> {
    let Survey { paths, callees, sites: _ } = &program.survey;
    meter.charge(2 * paths.len() as u64);
    if let Some(unknown_callee) = &callees.unknown {
        return Err(TemplateError::new(clipped(unknown_callee, 200)));
    }
    for root in paths.iter().filter_map(|path| path.split('.').next()) {
        if !allowed.contains(&root) && !TEXT_ENV.globals().any(|(global, _)| global == root) {
            let why = if NAMES.contains(&root) { "has no value here" } else { "is undefined" };
            let root = clipped(root, 60);
            let allowed = allowed.join(", ");
            return Err(TemplateError::new(format!("`{root}` {why}; this text can use {allowed}")));
        }
    }
    Ok(paths.iter().cloned().collect())
}

/// Builds an engine with all our checks. `write` makes the text that a `{{ }}` inserts for a value.
fn environment(write: fn(&Value) -> Result<String, Error>) -> Environment<'static> {
    let mut environment = Environment::new();
    environment.set_undefined_behavior(UndefinedBehavior::Strict);
    // In debug mode the engine describes the variables at each error, which takes quadratic time. Errors still have
    // their place in the source with that mode off.
    environment.set_debug(false);
    environment.set_fuel(Some(usage::ENGINE_FUEL));
    environment.set_recursion_limit(50);
    environment.set_auto_escape_callback(|_| AutoEscape::None);
    let syntax = SyntaxConfig::builder().keep_trailing_newline(true).trim_blocks(true).build();
    environment.set_syntax(syntax.unwrap_or_default());
    // `debug()` prints every variable at once and costs no fuel, so templates may not call it.
    environment.remove_global("debug");
    compare::install(&mut environment);
    library::install(&mut environment);
    namespace::install(&mut environment);
    price::install(&mut environment);
    probe::install(&mut environment);
    trace::install(&mut environment);
    truth::install(&mut environment);
    weight::install(&mut environment);
    environment.add_filter("tojson", |state: &mut State, value: &Value, indent: Option<Value>, options: Kwargs| {
        let width = indent.clone().or(options.peek("indent")?).and_then(|width| width.as_usize());
        if width > Some(MAX_INDENT) {
            return Err(Error::new(ErrorKind::InvalidOperation, format!("the limit of an indent is {MAX_INDENT}")));
        }
        // The public `tojson` charges no fuel for its output, and only built-in filters can charge by size. `pprint`
        // gives text of a similar size, so it is run first for its charge.
        state.apply_filter("pprint", std::slice::from_ref(value))?;
        check_defined(value)?;
        filters::tojson(value, indent, options)
    });
    // Even in strict mode, these built-ins take an undefined value for empty text or zero, which would hide a misspelt
    // field. Each is kept under a `lax_` name, and wrapped in a filter that refuses such a value.
    environment.add_filter("lax_join", filters::join);
    environment.add_filter("lax_int", filters::int);
    environment.add_filter("lax_float", filters::float);
    environment.add_filter("lax_sum", filters::sum);
    for (name, lax) in [("join", "lax_join"), ("int", "lax_int"), ("float", "lax_float"), ("sum", "lax_sum")] {
        environment.add_filter(name, move |state: &mut State, arguments: Rest<ValueOrKwargs>| {
            let arguments = arguments.into_values();
            let result = state.apply_filter(lax, &arguments)?;
            if let Some(value) = arguments.first() {
                check_defined(value)?;
            }
            Ok(result)
        });
    }
    environment.set_formatter(move |out: &mut Output, state, value| {
        if value.as_object().is_some() {
            weight::charge_traversal(state, std::slice::from_ref(value), Purpose::Operand)?;
        }
        Ok(out.write_str(&write(value)?)?)
    });
    environment
}

/// The text that a `{{ }}` gives for a value.
fn inserted_text(value: &Value) -> Result<String, Error> {
    check_defined(value)?;
    Ok(match value.kind() {
        ValueKind::Bool => value.is_true().to_string(),
        ValueKind::None => "null".to_owned(),
        ValueKind::Seq | ValueKind::Map => serde_json::to_string(value).unwrap_or_default(),
        _ => value.to_string(),
    })
}

/// Refuses a value with an undefined part. JSON would write that part as null, which would hide a missing field.
fn check_defined(value: &Value) -> Result<(), Error> {
    match value.kind() {
        ValueKind::Undefined => Err(ErrorKind::UndefinedError.into()),
        ValueKind::Seq => value.try_iter()?.try_for_each(|item| check_defined(&item)),
        ValueKind::Map => value.try_iter()?.try_for_each(|key| check_defined(&value.get_item(&key)?)),
        _ => Ok(()),
    }
}

/// Removes the `{{ }}` around an expression, if one pair encloses all of it.
fn strip_braces(source: &str) -> &str {
    let source = source.trim();
    source
        .strip_prefix("{{")
        .and_then(|rest| rest.strip_suffix("}}"))
        .filter(|inner| !inner.contains("{{"))
        .unwrap_or(source)
        .trim()
}

/// Turns the engine's error into a message that quotes the tag at fault.
fn explain(error: &Error, source: &str) -> TemplateError {
    let line = error
        .line()
        .filter(|_| source.trim_end().contains('\n'))
        .map(|line| format!(" on line {line}"))
        .unwrap_or_default();
    let tag = tag_at(source, error.range().map_or(0, |range| range.start));
    let cause = match error.kind() {
        ErrorKind::UndefinedError => "a value is undefined".to_owned(),
        ErrorKind::OutOfFuel => format!("the template takes more than the limit of {MAX_TEMPLATE_FUEL} operations"),
        ErrorKind::WriteFailure => format!("the template gives more than the limit of {MAX_RUN_BYTES} bytes"),
        kind => error.detail().map_or_else(|| kind.to_string(), |detail| clipped(detail, 200)),
    };
    TemplateError::new(format!("{cause}{line}, in `{tag}`"))
}

/// The whole tag around a position in the source, which says more than the one token there.
fn tag_at(source: &str, offset: usize) -> String {
    let start = source.get(..offset).and_then(|before| before.rfind("{{").max(before.rfind("{%")));
    let rest = &source[start.unwrap_or(0)..];
    let close = ["}}", "%}"].iter().filter_map(|delimiter| rest.find(delimiter)).min();
    clipped(&rest[..close.map_or(rest.len(), |close| close + 2)], 120)
}

fn explain_panic(panic: &Panic, source: &str, meter: &Meter) -> TemplateError {
    meter.charge(PANIC_COST);
    let jumps = source.contains("with") && (source.contains("break") || source.contains("continue"));
    let hint = if jumps { "; `break` and `continue` cannot leave a `with` block" } else { "" };
    let cause = clipped(&panic.message, 120);
    let source = clipped(source, 120);
    TemplateError::new(format!("the template engine failed ({cause}), in `{source}`{hint}"))
}

#[cfg(test)]
mod engine_tests;
#[cfg(test)]
mod tests;
#[cfg(test)]
mod truth_tests;
