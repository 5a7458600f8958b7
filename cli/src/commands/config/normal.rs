//! The form in which definitions are compared and exported.
//!
//! The SDK, the first release and the controller each spell some things otherwise than the reader of files does. Two
//! definitions that do the same must come out equal, or `config apply` would replace one with the other for ever.

use leasehand_client::{Action, Content, Step, Workflow};
use leasehand_model::features;
use leasehand_model::syntax::cadence::dialect;
use leasehand_model::syntax::{Amount, Target, check_label};
use leasehand_model::template::Context;
use serde_json::Value;

use super::item::Item;

pub fn form(mut item: Item) -> Item {
    match &mut item {
        Item::Budget(budget) => {
            respell::<Target>(&mut budget.hosts);
            respell::<Amount>(&mut budget.max_out);
            if let Ok((label, _)) = check_label(&budget.per, "any") {
                budget.per = label;
            }
        }
        Item::Runbook(runbook) => trim(&mut runbook.description),
        Item::Schedule(schedule) => {
            schedule.cron = dialect::equivalent(&schedule.cron);
            settle_inputs(&mut schedule.workflow);
        }
        Item::Rule(rule) => {
            // A rule's texts are templates whatever its workflow says, so none of them may be escaped.
            rule.workflow.templates = rule.runbook.is_empty();
            settle_inputs(&mut rule.workflow);
            let of_workflow = Some(rule.workflow.wait_online).filter(|wait| !wait.is_zero());
            rule.wait_online = rule.wait_online.or(of_workflow);
            trim(&mut rule.when);
        }
        Item::Policy(_) | Item::Notifier(_) | Item::Issuer(_) => {}
    }
    item.workflow_mut().into_iter().for_each(workflow);
    item
}

/// Whether two definitions in their normal form do the same.
pub fn are_same(stored: &Item, file: &Item) -> bool {
    let mut stored = stored.clone();
    let steps = stored.workflow_mut().into_iter().flat_map(Workflow::all_steps_mut);
    for (stored, file) in steps.zip(file.workflow().into_iter().flat_map(Workflow::all_steps)) {
        // A host heeds the patterns in a manifest as it does the step's own, and a file's are in both places. So if the
        // manifests are equal, a step that the SDK made need not repeat them.
        if let (Action::Sync(stored), Action::Sync(file)) = (&mut stored.action, &file.action)
            && !stored.sources.is_empty()
            && stored.sources == file.sources
            && stored.excludes.iter().all(|pattern| file.excludes.contains(pattern))
        {
            stored.excludes.clone_from(&file.excludes);
        }
    }
    stored == *file
}

/// The values of a schedule's or rule's inputs never change, so a file keeps only the declarations that a controller must
/// check again for each run: those of hosts.
fn settle_inputs(Workflow { inputs, declared_inputs, .. }: &mut Workflow) {
    for input in declared_inputs.iter() {
        if let Some(default) = input.default.as_ref().filter(|_| !inputs.contains_key(&input.name)) {
            inputs.insert(input.name.clone(), default.clone());
        }
    }
    declared_inputs.retain(|input| !input.within.is_empty() || !inputs.contains_key(&input.name));
}

fn workflow(workflow: &mut Workflow) {
    workflow.use_templates();
    keep_unknown(&mut workflow.requires);
    [&mut workflow.name, &mut workflow.hosts].into_iter().for_each(trim);
    workflow.inputs.values_mut().for_each(respell::<Value>);
    for input in &mut workflow.declared_inputs {
        let bounds = [&mut input.default, &mut input.min, &mut input.max].into_iter().flatten();
        bounds.chain(&mut input.choices).for_each(respell::<Value>);
    }
    for (index, stage) in workflow.stages.iter_mut().enumerate() {
        [&mut stage.hosts, &mut stage.when].into_iter().for_each(trim);
        if stage.id.is_empty() {
            stage.id = format!("stage-{}", index + 1);
        }
    }
    let has_all_values = workflow.declared_inputs.iter().all(|input| workflow.inputs.contains_key(&input.name));
    let known = has_all_values.then(|| Context::default().with_inputs(&workflow.inputs));
    workflow.all_steps_mut().for_each(|it| step(it, known.as_ref()));
}

/// `known` has the inputs, unless a caller is to give some.
fn step(step: &mut Step, known: Option<&Context>) {
    keep_unknown(&mut step.requires);
    [&mut step.hosts, &mut step.when, &mut step.items_from].into_iter().for_each(trim);
    step.items.iter_mut().for_each(respell::<Value>);
    // The reader of files works out a loop that needs only inputs whose values it has.
    if let Some(known) = known.filter(|_| !step.items_from.is_empty())
        && known.meter().check_condition(&step.items_from, &["inputs"]).is_ok()
        && let Ok(Value::Array(items)) = known.evaluate(&step.items_from)
    {
        step.items_from = if items.is_empty() { "[]" } else { "" }.to_owned();
        step.items = items.iter().map(Value::to_string).collect();
    }
    if let Action::Playbook(playbook) = &mut step.action {
        playbook.vars.values_mut().for_each(respell::<Value>);
    }
    if let Action::Script(script) = &mut step.action {
        match script.per_item.len() {
            0 => {}
            1 => script.content = script.per_item.remove(0),
            _ => script.content = Content::default(),
        }
    }
}

/// A feature that this version knows follows from the fields that use it. Any other stands for fields that were dropped
/// on their way here, and so must count as a difference.
fn keep_unknown(required: &mut Vec<String>) {
    required.retain(|name| !features::KNOWN.iter().any(|feature| feature.name == name));
}

fn respell<T: std::str::FromStr + ToString>(text: &mut String) {
    if let Ok(value) = text.parse::<T>() {
        *text = value.to_string();
    }
}

fn trim(text: &mut String) {
    *text = text.trim().to_owned();
}

#[cfg(test)]
mod tests {
    use leasehand_client::{Input, Runbook, Schedule};

    use super::*;

    #[test]
    fn an_old_cron_line_is_the_same_as_its_equivalent_and_not_as_its_own_text_in_a_file() {
        let with_line = |line: String| {
            let mut schedule = Schedule::default();
            schedule.cron = line;
            form(Item::Schedule(schedule))
        };
        let is_same = |file| are_same(&with_line("0 3 */2 * Mon".into()), &with_line(dialect::admit(file).unwrap()));
        assert!(is_same("0 3 1-31/2 * Mon") && !is_same("0 3 */2 * Mon"));
    }

    #[test]
    fn a_loop_over_a_callers_input_is_not_worked_out() {
        let with_loop = |expression: &str| {
            let (mut runbook, mut step) = (Runbook::default(), Step::exec(["true"]));
            step.items_from = expression.into();
            runbook.workflow = Workflow::new("all", step);
            runbook.workflow.declared_inputs = vec![Input::default()];
            form(Item::Runbook(runbook))
        };
        assert!(!are_same(&with_loop("inputs.a | default([])"), &with_loop("inputs.b | default([])")));
    }
}
