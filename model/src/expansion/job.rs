//! Expands a step for one job, and gathers what that job's templates see.

use std::collections::BTreeMap;

use serde_json::{Value as Json, json};

use crate::admission::ensure;
use crate::course::Course;
use crate::limits::MAX_RUN_BYTES;
use crate::records::HostRecord;
use crate::template::{self, Context, Meter};
use crate::{JobKey, JobState, Refusal, Step};

impl Course {
    /// The step as one job runs it: expanded, and with only its own item's source. `host` is the one that it is for.
    pub(crate) fn expand(&self, key: JobKey, host: Option<&HostRecord>, meter: &Meter) -> Result<Step, Refusal> {
        let mut step = self.step(key.step).for_item(key.item as usize);
        if self.record.workflow.templates {
            let (mut context, mut bytes) = (None, 0);
            step.map_texts(|slot, text| {
                if !template::is_template(text) && !text.contains("{#") {
                    return Ok(text.to_owned());
                }
                let expanded = slot
                    .fill(self.widen(context.get_or_insert_with(|| self.context(key, host, meter)), key, text), text)?;
                bytes += expanded.len();
                ensure(bytes <= MAX_RUN_BYTES, || {
                    format!("its templates give more than the limit of {MAX_RUN_BYTES} bytes")
                })?;
                Ok(expanded)
            })?;
            crate::admission::check_launch(&step)?;
        }
        Ok(step)
    }

    /// Whether the job's `when` holds.
    pub(crate) fn is_wanted(&self, key: JobKey, host: Option<&HostRecord>, meter: &Meter) -> Result<bool, Refusal> {
        let when = &self.step(key.step).when;
        if when.is_empty() {
            return Ok(true);
        }
        self.widen(&mut self.context(key, host, meter), key, when)
            .holds(when)
            .map_err(|error| Refusal::invalid(format!("when: {error}")))
    }

    fn context(&self, key: JobKey, host: Option<&HostRecord>, meter: &Meter) -> Context {
        let workflow = &self.record.workflow;
        let item = self.step(key.step).items.get(key.item as usize).map_or("", String::as_str);
        let context = Context::new(meter)
            .with_inputs(&workflow.inputs)
            .with_json("event", &workflow.event)
            .with_json("item", item);
        host.into_iter().fold(context, |context, host| {
            context.with("host", &json!({"name": host.name, "labels": host.labels, "facts": host.facts}))
        })
    }

    /// Adds what grows with the run, but only as far as the text mentions it.
    fn widen<'a>(&self, context: &'a mut Context, key: JobKey, text: &str) -> &'a Context {
        let failed = if text.contains("failed_hosts") { self.failed_hosts() } else { Vec::new() };
        let named =
            (0..key.step).filter(|_| text.contains("steps")).filter(|index| text.contains(&self.step(*index).id));
        let steps = named.map(|index| (self.step(index).id.clone(), self.result_of(index, key))).collect();
        let run = json!({"id": self.record.id, "failed_hosts": failed});
        *context = std::mem::take(context).with("run", &run).with("steps", &Json::Object(steps));
        context
    }

    /// What an earlier step came to, as the job `seer` sees it. Loop items and hosts are folded into one result.
    fn result_of(&self, step: u32, seer: JobKey) -> Json {
        let (mut state, mut exit_code, mut changed, mut outputs) = (JobState::Skipped, None, false, BTreeMap::new());
        for job in self.jobs_seen_by(step, seer).filter(|job| job.state != JobState::Skipped) {
            if !state.is_failure() {
                (state, exit_code) = (job.state, job.exit_code());
            }
            changed |= job.changed();
            outputs.extend(job.result().into_iter().flat_map(|result| &result.outputs));
        }
        json!({"state": state, "exit_code": exit_code, "changed": changed, "outputs": outputs})
    }
}
