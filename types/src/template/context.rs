//! Runs templates against a set of values, within a budget that they share.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use minijinja::{Environment, ErrorKind, Value};
use serde_json::Value as Json;

use super::engine::{PRUNED_PATH_ENV, RULE_TARGET_ENV, TAG_ENV, TARGET_ENV, TEXT_ENV, check_defined};
use super::error::{TemplateError, explain, explain_panic, tag_at};
use super::program::{Evaluation, Program, SourceKind};
use super::trust::{self, CallerText, Exposure, Guard, Hazards, trace};
use super::{Meter, Variable, compile_for, is_template, library, strip_braces, truth, usage, weight};
use crate::admission::clipped;
use crate::contain;
use crate::limits::{MAX_RUN_BYTES, MAX_TEMPLATE_FUEL, MAX_TEMPLATE_WORK, MAX_TEMPLATES_FUEL, MAX_WARNINGS};

/// The stack that any template needs to run. A fixed size is enough, because macros and values nest to fixed limits.
const RUN_STACK: usize = if cfg!(debug_assertions) { 4 << 20 } else { 1 << 20 };
/// The meter's units for starting any template.
const RUN_COST: u64 = 20;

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

    pub(crate) fn with_echoes_of_caller(self, echoes: Hazards) -> Context {
        Context { exposure: Exposure { echoes, ..self.exposure }, ..self }
    }

    /// Says which inputs come from a runbook's caller. `items_from` is the expression of the step's loop, if it has one.
    pub fn with_caller(self, caller: CallerText, items_from: &str) -> Context {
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

    pub fn set(&mut self, name: &'static str, variable: Variable) {
        if !variable.0.is_undefined() {
            self.values.insert(name, variable.0);
        }
    }

    pub fn has(&self, name: &str) -> bool {
        self.values.contains_key(name)
    }

    /// What a template's names are looked up in.
    pub(super) fn root(&self) -> Value {
        self.values.clone().into()
    }

    #[cfg(test)]
    pub(super) fn spent_fuel(&self) -> u64 {
        self.usage.fuel.load(Ordering::Relaxed)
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
    pub fn render_names(&self, source: &str) -> Result<String, TemplateError> {
        self.render_in(&TARGET_ENV, source)
    }

    /// Expands a pattern of tags. What it inserts must be no pattern, or a host could widen it through an output.
    pub fn render_tag(&self, source: &str) -> Result<String, TemplateError> {
        self.render_in(&TAG_ENV, source)
    }

    /// Fails if untrusted text would break out of its place in what this template gives.
    pub fn check_untrusted(&self, source: &str, guard: Guard) -> Result<(), TemplateError> {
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
        let reads_caller =
            self.caller.is_mentioned_in(source) || (!self.exposure.echoes.is_empty() && source.contains("steps"));
        if !is_template(source) || !(reads_caller || reads_others()) {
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

    pub(super) fn render_in(&self, environment: &Environment<'_>, source: &str) -> Result<String, TemplateError> {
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
        let run = || match program.run(environment, self.root()) {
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
