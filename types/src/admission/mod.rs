//! Checks a workflow before anything of it is accepted.

mod stages;

use std::collections::BTreeSet;
use std::time::Duration;

pub use self::stages::{Location, visible_from};
use crate::limits::*;
use crate::syntax::{Amount, Batches, Target, check_lock_name, check_name, format_size};
use crate::windows::Windows;
use crate::{Action, Content, HostName, Refusal, Step, Timestamp, Upload, WaitFor, Workflow};

impl Step {
    /// The id that it has once admitted, at this index among the `count` steps of its workflow.
    #[doc(hidden)]
    pub fn id_or_default(&self, index: usize, count: usize) -> String {
        match self.id.as_str() {
            "" if count == 1 => "run".to_owned(),
            "" => format!("step-{}", index + 1),
            id => id.to_owned(),
        }
    }
}

impl Workflow {
    /// Names the steps and stages that have no id, fills in the defaults of stages, puts the names of locks in lower case, adds the features of each step's options
    /// to its `requires`, and refuses whatever could not be carried out.
    #[doc(hidden)]
    pub fn admit(&mut self, now: Timestamp) -> Result<(), Refusal> {
        let count = self.all_steps().count();
        ensure(!self.steps.is_empty() || !self.stages.is_empty(), || "the workflow has no steps".into())?;
        ensure(count <= MAX_STEPS, || format!("the workflow has {count} steps, and the limit is {MAX_STEPS}"))?;
        ensure(self.name.len() <= 200, || "the name is longer than 200 bytes".into())?;
        ensure(self.stages.len() <= MAX_STAGES, || {
            format!("the workflow has {} stages, and the limit is {MAX_STAGES}", self.stages.len())
        })?;
        self.fill_in_stages();
        self.check_stages()?;
        let (mut ids, templates) = (BTreeSet::new(), self.templates);
        for (index, step) in self.all_steps_mut().enumerate() {
            step.id = step.id_or_default(index, count);
            step.locks.iter_mut().for_each(|lock| lock.name.make_ascii_lowercase());
            if let Action::Approve(approvers) = &mut step.action {
                approvers
                    .admit()
                    .map_err(|refusal| Refusal::invalid(format!("step {}: {refusal}", clipped(&step.id, 128))))?;
            }
            step.requires = step.required_features();
            check_name("step id", &step.id)?;
            ensure(ids.insert(step.id.clone()), || format!("two steps have the id {}", step.id))?;
        }
        for (index, location) in self.locations().enumerate() {
            let place = if count == 1 { String::new() } else { format!("step {}: ", location.step.id) };
            let checked = check_step(location.step, templates).and_then(|()| self.check_location(index, location));
            checked.map_err(|refusal| Refusal::invalid(format!("{place}{refusal}")))?;
        }
        let json = |text: &String| serde_json::from_str::<serde_json::Value>(text).is_ok();
        ensure(self.inputs.values().all(json) && (self.event.is_empty() || json(&self.event)), || {
            "each input, and the event, must be JSON text".into()
        })?;
        crate::features::check(&self.required_features())?;
        let reason = &self.override_reason;
        ensure(reason.is_empty() || (!reason.trim().is_empty() && reason.len() <= MAX_REMARK_BYTES), || {
            format!("--override needs a reason, of up to {MAX_REMARK_BYTES} bytes")
        })?;
        self.run_lock.make_ascii_lowercase();
        self.check_rollout()?;
        self.check_timing(now)
    }

    fn check_rollout(&self) -> Result<(), Refusal> {
        if self.stages.is_empty() || !self.hosts.is_empty() {
            self.hosts.parse::<Target>()?;
        }
        if !self.limit.is_empty() {
            self.limit.parse::<Target>()?;
        }
        if !self.batch.is_empty() {
            self.batch.parse::<Batches>()?;
        }
        if !self.budget.is_empty() {
            check_name("budget", &self.budget)?;
        }
        if self.stages.is_empty() {
            stages::check_batching(&self.steps, false, &self.batch, &self.budget)?;
        }
        if !self.max_failures.is_empty() {
            self.max_failures.parse::<Amount>()?;
        }
        if !self.run_lock.is_empty() {
            check_lock_name(&self.run_lock)?;
        }
        Ok(())
    }

    fn check_timing(&self, now: Timestamp) -> Result<(), Refusal> {
        check_durations([("delay", Some(self.delay)), ("wait_online", Some(self.wait_online))], true)?;
        check_durations([("expire", self.expire), ("timeout", self.timeout)], false)?;
        ensure(self.expire.is_none_or(|expire| expire > self.delay), || {
            "the run would expire before its delay is over; both count from submission".into()
        })?;
        ensure(self.not_during.len().max(self.only_during.len()) <= MAX_WINDOWS, || {
            format!("a run may have {MAX_WINDOWS} windows of each kind")
        })?;
        let windows = Windows::parse(&self.only_during, &self.not_during)?;
        ensure(windows.next_opening(now).is_some(), || "the windows leave no time at which the run could start".into())
    }
}

/// Checks what reaches a process. A job whose texts are templates is checked again once they are expanded.
pub fn check_launch(step: &Step) -> Result<(), Refusal> {
    if let Action::Playbook(playbook) = &step.action {
        playbook.check_launch()?;
    }
    let optional = matches!(step.action, Action::Script(_) | Action::Reboot(_) | Action::Ssh(_) | Action::Wait(_));
    let what =
        if matches!(step.action, Action::Sync(_) | Action::Fetch(_) | Action::Save(_)) { "path" } else { "command" };
    ensure(optional || step.action.words().first().is_some_and(|word| !word.trim().is_empty()), || {
        format!("the {what} is empty")
    })?;
    if let Action::Ssh(crate::Login { tunnel: Some(tunnel), command, terminal, .. }) = &step.action {
        ensure(command.is_empty() && terminal.is_none(), || "a tunnel has no command and no terminal".into())?;
        tunnel.check()?;
    }
    for (index, word) in step.action.words().iter().enumerate() {
        check_text(&format!("word {} of the command", index + 1), word, 0)?;
    }
    for (name, value) in &step.env {
        ensure(!name.is_empty() && !name.contains(['=', '\0']), || {
            format!("{:?} cannot name an environment variable; write NAME=value", clipped(name, 60))
        })?;
        check_text(&format!("variable {:?}", clipped(name, 60)), value, name.len() + 1)?;
    }
    check_text("the directory", &step.cwd, 0)?;
    check_text("the user", &step.user, 0)
}

fn check_step(step: &Step, templates: bool) -> Result<(), Refusal> {
    // Every field is named, so that a new one does not compile until it is decided what its limits are.
    let Step {
        action,
        timeout,
        grace,
        any,
        retries,
        retry_delay,
        retry_max_delay,
        lost_after,
        locks,
        hosts,
        delegate,
        items,
        items_from,
        when,
        until,
        // The calls just below check these.
        env: _,
        cwd: _,
        user: _,
        secrets: _,
        stdin: _,
        // `Workflow::admit` checks these.
        id: _,
        requires: _,
        // Any value will do for these.
        max_output: _,
        retry_lost: _,
        continue_on_error: _,
        ignore_errors: _,
    } = step;
    check_launch(step)?;
    step.check_secrets()?;
    step.uploads().try_for_each(Upload::check)?;
    // Text that is a template cannot be uploaded, so it has only the limit of the whole request.
    let inline = if templates { MAX_RUN_BYTES } else { MAX_INLINE_CONTENT };
    ensure(step.contents().all(|content| inline_bytes(content) <= inline), || {
        format!("inline content is limited to {}; upload it first", format_size(inline as u64))
    })?;
    ensure(templates || (when.is_empty() && items_from.is_empty()), || {
        "`when` and `items_from` need `templates`".into()
    })?;
    if let Action::Script(script) = action {
        ensure([0, items.len()].contains(&script.per_item.len()), || {
            "`per_item` needs one script for each loop item".into()
        })?;
        let fits = |content: &Content| !matches!(content, Content::Uploaded(file) if file.size > MAX_SCRIPT_BYTES);
        ensure(script.per_item.iter().chain([&script.content]).all(fits), || {
            format!("a script may have {}; sync a larger program, and run that", format_size(MAX_SCRIPT_BYTES))
        })?;
    }
    if let Action::Sync(sync) = action {
        // A loop with no items has no sources, and is left with a `when` of false.
        let has_sources = [1, items.len().max(1)].contains(&sync.sources.len()) || when == "false";
        ensure(if sync.artifact.is_empty() { has_sources } else { sync.sources.is_empty() }, || {
            "a sync needs one source, or one for each loop item, or else an artifact".into()
        })?;
        ensure(sync.mode <= Some(0o7777), || "the mode must be octal, such as \"0644\"".into())?;
        ensure(sync.secret_digests.is_empty(), || "only a controller may set `secret_digests`".into())?;
    }
    if let Action::Playbook(playbook) = action {
        step.check_playbook(playbook)?;
    }
    let is_looped = !items.is_empty() || !items_from.is_empty();
    if let Action::Save(save) = action {
        check_name("artifact", &save.name)?;
        ensure(!is_looped, || "`save` makes one artifact, so it cannot have a loop".into())?;
    }
    ensure(!step.is_wait() || (!is_looped && hosts.is_empty() && delegate.is_empty() && until.is_none()), || {
        let key = if step.approvers().is_some() { "approve" } else { "wait" };
        format!(
            "`{key}` runs once for each batch, on no host, so it cannot have `loop`, `hosts`, `delegate` or `until`"
        )
    })?;
    ensure(step.approvers().is_none() || !(step.continue_on_error || step.ignore_errors), || {
        "nothing goes on without its approval, so `approve` cannot have `continue_on_error` or `ignore_errors`".into()
    })?;
    if let Action::Wait(wait) = action {
        check_wait(wait, templates)?;
    }
    check_durations([("timeout", *timeout), ("lost_after", *lost_after), ("until", *until)], false)?;
    let delays = [("grace", *grace), ("retry_delay", *retry_delay), ("retry_max_delay", *retry_max_delay)];
    check_durations(delays, true)?;
    ensure(*retries <= MAX_RETRIES, || format!("a job may have {MAX_RETRIES} retries"))?;
    ensure(locks.len() <= MAX_LOCKS, || format!("a job may take {MAX_LOCKS} locks"))?;
    let mut names = BTreeSet::new();
    for lock in locks {
        lock.check()?;
        ensure(names.insert(&lock.name), || format!("lock {} is named twice", lock.name))?;
    }
    ensure(items.len() <= MAX_ITEMS, || format!("a loop may have {MAX_ITEMS} items"))?;
    ensure(items.iter().all(|item| serde_json::from_str::<serde::de::IgnoredAny>(item).is_ok()), || {
        "each loop item must be JSON text".into()
    })?;
    if !hosts.is_empty() {
        hosts.parse::<Target>()?;
    }
    if !delegate.is_empty() {
        delegate.parse::<HostName>()?;
        ensure(hosts.is_empty() && !any, || "`delegate` goes with neither `hosts` nor `any`".into())?;
    }
    Ok(())
}

fn check_wait(wait: &WaitFor, templates: bool) -> Result<(), Refusal> {
    let WaitFor { duration, event, when, from } = wait;
    check_durations([("the wait", Some(*duration))], true)?;
    if event.is_empty() {
        return ensure(when.is_empty() && from.is_empty(), || "a wait's `when` and `from` need an `event`".into());
    }
    ensure(!duration.is_zero(), || "a wait for an event needs a `timeout`, such as 1h".into())?;
    ensure(templates || when.is_empty(), || "a wait's `when` needs `templates`".into())?;
    // A pattern that is a template is checked once it has been expanded.
    let pattern = if templates && crate::template::is_template(event) { "*" } else { event };
    crate::api::rule::Trigger::new(pattern, from).map(drop)
}

fn check_text(what: &str, text: &str, extra: usize) -> Result<(), Refusal> {
    ensure(!text.contains('\0'), || format!("{what} holds a NUL byte, which no program can be given"))?;
    ensure(text.len() + extra <= MAX_ARGUMENT_BYTES, || {
        format!("{what} is too large: {} bytes, and the limit is {MAX_ARGUMENT_BYTES}; pass it on stdin", text.len())
    })
}

fn check_durations<const N: usize>(spans: [(&str, Option<Duration>); N], zero: bool) -> Result<(), Refusal> {
    spans.into_iter().filter_map(|(name, span)| Some((name, span?))).try_for_each(|(name, span)| {
        ensure(zero || !span.is_zero(), || {
            format!("{name} must be more than zero, such as 30s; leave it out for none")
        })?;
        ensure(span <= MAX_DURATION, || format!("{name} is longer than the limit of ten years"))
    })
}

fn inline_bytes(content: &Content) -> usize {
    if let Content::Inline(bytes) = content { bytes.len() } else { 0 }
}

pub fn ensure(holds: bool, problem: impl FnOnce() -> String) -> Result<(), Refusal> {
    if holds { Ok(()) } else { Err(Refusal::invalid(problem())) }
}

/// At most `bytes` of `text`, with an ellipsis if more was there.
pub fn clipped(text: &str, bytes: usize) -> String {
    if text.len() <= bytes { text.to_owned() } else { format!("{}…", &text[..text.floor_char_boundary(bytes - 3)]) }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Lock;

    #[test]
    fn locks_that_differ_in_letter_case_are_one() {
        let step = Step { action: Action::Shell("id".into()), locks: vec![Lock::new("DB", 1)], ..Default::default() };
        let mut workflow = Workflow { run_lock: "Release".into(), ..Workflow::new("all", step) };
        workflow.admit(Timestamp::default()).unwrap();
        assert_eq!((&*workflow.run_lock, &*workflow.steps[0].locks[0].name), ("release", "db"));
    }
}
