//! Keeps a runbook's caller from deciding more than its author meant them to.
//!
//! The guards of `template::trust` judge a caller's text as each job starts. This file asks them early, so that a bad
//! value refuses the start. It also finds the settings in which no guard can judge a value, such as an account, where
//! an input must have limits of its own.

use std::borrow::Cow;

use super::{Slot, invalid};
use crate::admission::Location;
use crate::template::{self, Argument, CallerText, Context, Guard, Hazards, Meter, is_template};
use crate::{Input, InputKind, Refusal, Step, Workflow};

/// The settings that count hosts.
const AMOUNTS: [&str; 2] = ["batch", "max_failures"];
/// What a rehearsal puts in place of a tag that only a job can expand.
const STAND_IN: &str = "x";
/// The meter's units after which a rehearsal leaves the remaining steps to their jobs.
const REHEARSAL_BUDGET: u64 = 200_000;
/// The part of that for the items after the first of each loop. It is small, because a caller chooses how many there
/// are, and a submission of the same workflow expands none of them.
const ITEMS_BUDGET: u64 = 10_000;
/// The units for copying a step and its context for one item, and for finding the place of each of its texts.
const ITEM_COST: u64 = 40;
const TEXT_COST: u64 = 10;

impl Workflow {
    /// The first of a runbook's inputs that would let a caller choose a setting freely, and what its author should do.
    #[doc(hidden)]
    pub fn find_unlimited_input(&self, meter: &Meter) -> Option<(&Input, String)> {
        let unlimited = |is_amount| self.declared_inputs.iter().filter(move |input| !input.is_limited(is_amount));
        let [of_names, of_amounts] = [false, true].map(|is_amount| caller_text_of(unlimited(is_amount)));
        let context_of = |caller: CallerText, items_from: &str| Context::new(meter).with_caller(caller, items_from);
        let mut found = None;
        // A template that is not valid passes here, and is reported by the check of templates.
        let mut check = |context: &Context, key: &str, text: &str, items_from: &str| {
            let tag_in = |context: &Context| context.first_tag_of_caller(text).ok().flatten();
            let Some(tag) = found.is_none().then(|| tag_in(context)).flatten() else { return };
            let is_amount = AMOUNTS.contains(&key);
            let is_culprit = |input: &&Input| tag_in(&context_of(caller_text_of([*input]), items_from)).is_some();
            let limits = if is_amount { "`choices`, a `pattern` or a `max`" } else { "`choices` or a `pattern`" };
            let remedy = format!("give the input {limits}, or write `| safe` if that is meant");
            let culprit = unlimited(is_amount).find(is_culprit).or(unlimited(is_amount).next());
            found = culprit.map(|input| (input, format!("a caller could choose any {key} through `{tag}`; {remedy}")));
        };
        let (names, amounts) = (context_of(of_names.clone(), ""), context_of(of_amounts, ""));
        check(&names, "run_lock", &self.run_lock, "");
        let of_stages = self.stages.iter().map(|stage| (&stage.budget, [&stage.batch, &stage.max_failures]));
        for (budget, counts) in [(&self.budget, [&self.batch, &self.max_failures])].into_iter().chain(of_stages) {
            check(&names, "budget", budget, "");
            AMOUNTS.into_iter().zip(counts).for_each(|(key, text)| check(&amounts, key, text, ""));
        }
        for step in self.all_steps() {
            step.locks.iter().for_each(|lock| check(&names, "lock", &lock.name, ""));
            let context = context_of(of_names.clone(), &step.items_from);
            step.visit_texts(|slot, text| match slot.guard() {
                Some(Guard::Account(key)) => check(&context, key, text, &step.items_from),
                Some(Guard::Argument(Argument::Privilege)) => {
                    check(&context, "account or setting of sudo or its like", text, &step.items_from)
                }
                _ => {}
            });
        }
        found
    }

    /// The inputs whose values a caller has written.
    #[doc(hidden)]
    pub fn caller_text(&self) -> CallerText {
        caller_text_of(self.declared_inputs.iter().filter(|input| input.is_untrusted))
    }

    /// A context with no values yet, which knows what is untrusted in the texts of a step of this started workflow.
    #[doc(hidden)]
    pub fn job_context(&self, step: &Step, meter: &Meter) -> Context {
        let caller = self.caller_text();
        let texts = if caller.is_empty() { Vec::new() } else { step.texts_that_read_steps() };
        let is_read = |other: &&Step| {
            texts.iter().any(|text| {
                meter.charge_text(text.len());
                template::mentions_field(text, &other.id)
            })
        };
        let may_echo = self
            .all_steps()
            .filter(|other| other.id != step.id)
            .filter(is_read)
            .any(|other| other.may_be_given(&caller, meter));
        let mut echoes = Hazards::default();
        for input in self.declared_inputs.iter().filter(|input| may_echo && input.is_untrusted) {
            let text = self.inputs.get(&input.name).map_or("", String::as_str);
            meter.charge_json(text.len());
            echoes = echoes | Hazards::of_value(&serde_json::from_str(text).unwrap_or_default());
        }
        step.context(caller, meter).with_echoes_of_caller(echoes)
    }

    /// Those of the wanted inputs whose values a caller has written, or may write once the runbook is started.
    pub(super) fn possible_caller_text(&self, is_wanted: impl Fn(&Input) -> bool) -> CallerText {
        let is_open = |input: &Input| !self.inputs.contains_key(&input.name) && !input.has_fixed_values();
        let inputs = self.declared_inputs.iter().filter(|input| input.is_untrusted || is_open(input));
        caller_text_of(inputs.filter(|input| is_wanted(input)))
    }

    /// Fails where a caller's text would break out of its place in any step that may run. A step that only a failure or
    /// a host's answer would reach counts too, since a run must not stop half done for what was known at its start.
    /// What the budgets do not cover is judged as each job starts, as everything is.
    pub(super) fn rehearse_caller(&self, context: &Context) -> Result<(), Refusal> {
        let (caller, meter) = (self.caller_text(), context.meter());
        if caller.is_empty() {
            return Ok(());
        }
        let is_ruled_out = |context: &Context, when: &str| !when.is_empty() && matches!(context.holds(when), Ok(false));
        let is_skipped = Vec::from_iter(self.stages.iter().map(|stage| is_ruled_out(context, &stage.when)));
        for (index, stage) in self.stages.iter().enumerate().filter(|(index, _)| !is_skipped[*index]) {
            let rehearsed = rehearse_text(Slot::Guarded(Guard::Target), context, &stage.hosts);
            rehearsed.map_err(|refusal| Refusal::invalid(format!("stage {}: hosts: {refusal}", stage.label(index))))?;
        }
        let (budget, mut for_items) = (meter.total() + REHEARSAL_BUDGET, ITEMS_BUDGET);
        for (index, Location { step, stage, .. }) in self.locations().enumerate().take_while(|_| meter.total() < budget)
        {
            if stage.is_some_and(|stage| is_skipped[stage]) {
                continue;
            }
            let (mut reads_caller, mut reads_item) =
                (caller.is_mentioned_in(&step.items_from), step.when.contains("item"));
            let mut item_cost = ITEM_COST;
            step.visit_texts(|_, text| {
                meter.charge_text(text.len());
                item_cost += TEXT_COST;
                reads_caller |= caller.is_mentioned_in(text);
                reads_item |= text.contains("item");
            });
            if !reads_caller {
                continue;
            }
            let context = context.clone().with_caller(caller.clone(), &step.items_from);
            for (position, item) in step.items_or_none().enumerate() {
                if position > 0 && (!reads_item || for_items == 0) {
                    break;
                }
                let before = meter.total();
                meter.charge(item_cost);
                let context = context.renewed(meter).with_json("item", item);
                if !is_ruled_out(&context, &step.when) {
                    let rehearsed = step.texts_only().map_texts(|slot, text| rehearse_text(slot, &context, text));
                    rehearsed.map_err(|refusal| Refusal::invalid(format!("step {}: {refusal}", step.label(index))))?;
                }
                if position > 0 {
                    for_items = for_items.saturating_sub(meter.total() - before);
                }
            }
        }
        Ok(())
    }
}

impl Input {
    /// Whether its author has said which values it may have. For a count of hosts, the greatest is enough.
    fn is_limited(&self, is_amount: bool) -> bool {
        self.has_fixed_values()
            || !self.pattern.is_empty()
            || if is_amount { self.max.is_some() } else { self.kind == InputKind::Host }
    }
}

impl Step {
    /// Whether one of its texts may hold a caller's. One that reads a further step's outputs is taken to.
    fn may_be_given(&self, caller: &CallerText, meter: &Meter) -> bool {
        let (context, mut is_given) = (self.context(caller.clone(), meter), false);
        self.visit_texts(|_, text| {
            meter.charge_text(text.len());
            is_given = is_given
                || (is_template(text) && text.contains("outputs"))
                || !matches!(context.first_tag_of_caller(text), Ok(None));
        });
        is_given
    }

    /// The item of each of its jobs on one host. Without a loop that is one empty text.
    fn items_or_none(&self) -> impl Iterator<Item = &str> {
        self.items.iter().map(String::as_str).chain(self.items.is_empty().then_some(""))
    }
}

fn caller_text_of<'a>(inputs: impl IntoIterator<Item = &'a Input>) -> CallerText {
    CallerText::of(inputs.into_iter().map(|input| input.name.as_str()))
}

/// Returns about what a text will come to. One that cannot be expanded yet is left to its job, and is no fault here.
fn rehearse_text(slot: Slot, context: &Context, text: &str) -> Result<String, Refusal> {
    context.meter().charge_text(text.len());
    if !is_template(text) || matches!(slot, Slot::Text | Slot::File | Slot::Variable) {
        return Ok(text.to_owned());
    }
    let text = with_stand_ins(text, context.meter());
    match text.as_deref().map(|text| (text, context.render(text))) {
        Some((_, Ok(filled))) if filled.is_empty() => Ok(filled),
        Some((text, Ok(filled))) => match slot {
            // Such a slot would only expand the text again in the same way.
            Slot::Guarded(guard) => context.check_untrusted(text, guard).map(|()| filled).map_err(invalid),
            _ => slot.fill(context, text),
        },
        Some((_, Err(_))) | None => Ok(STAND_IN.to_owned()),
    }
}

/// A template without the tags that need a job. Those can be taken out only if no statement or comment is around them.
fn with_stand_ins<'t>(text: &'t str, meter: &Meter) -> Option<Cow<'t, str>> {
    const KNOWN: [&str; 2] = ["inputs", "item"];
    if meter.check(text, &KNOWN).is_ok() {
        return Some(text.into());
    } else if text.contains("{%") || text.contains("{#") {
        return None;
    }
    let replace = |piece: &str| match piece.split_once("{{") {
        Some((before, _)) if meter.check(piece, &KNOWN).is_err() => {
            meter.check(piece, &template::NAMES).ok().map(|_| [before, STAND_IN].concat())
        }
        _ => Some(piece.to_owned()),
    };
    text.split_inclusive("}}").map(replace).collect::<Option<String>>().map(Cow::Owned)
}
