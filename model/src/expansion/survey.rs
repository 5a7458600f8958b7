//! What a client learns of a workflow's templates before it sends them: the warnings, and the features that they need.

use crate::limits::MAX_WARNINGS;
use crate::template::{Context, Meter};
use crate::{Action, Rule, Workflow};

/// The [feature](crate::features) of the filters, tests and methods that the first release lacks. A leader of that
/// release would accept some of them, and then fail each job that reached one.
pub const TEMPLATE_LIBRARY: &str = "template-library";

impl Workflow {
    /// What its author should know before it runs: each place where a template puts text from an event or a host into
    /// shell code, a path or an account. The wording may change between releases.
    pub fn warnings(&self) -> Vec<String> {
        if self.templates { self.template_warnings() } else { Vec::new() }
    }

    pub(crate) fn template_warnings(&self) -> Vec<String> {
        let (meter, mut warnings) = (Meter::default(), Vec::new());
        for (index, step) in self.all_steps().enumerate() {
            let context = Context::new(&meter).with_exposure(step.exposure());
            step.visit_texts(|slot, text| {
                let Some(guard) = slot.guard().filter(|_| warnings.len() < MAX_WARNINGS) else { return };
                let found = context.untrusted_warnings(text, guard).into_iter();
                warnings.extend(found.map(|warning| format!("step {}: {warning}", step.label(index))));
            });
        }
        warnings.dedup();
        warnings.truncate(MAX_WARNINGS);
        warnings
    }

    /// The features that its templates need of every controller. This compiles them, so it is for clients to call.
    #[doc(hidden)]
    pub fn template_features(&self) -> Vec<String> {
        library_if(self.templates && self.uses_library(&Meter::default()))
    }

    fn uses_library(&self, meter: &Meter) -> bool {
        let mut is_used = false;
        self.visit_templates(|text, is_expression| is_used = is_used || meter.uses_library(text, is_expression));
        is_used
    }

    /// Visits each text that is a template if it has tags, and each expression, which is told by `true`.
    pub(super) fn visit_templates(&self, mut visit: impl FnMut(&str, bool)) {
        for text in [&self.name, &self.hosts, &self.run_lock, &self.batch, &self.max_failures, &self.budget] {
            visit(text, false);
        }
        for stage in &self.stages {
            for text in [&stage.hosts, &stage.within, &stage.batch, &stage.max_failures, &stage.budget] {
                visit(text, false);
            }
            if !stage.when.is_empty() {
                visit(&stage.when, true);
            }
        }
        for step in self.all_steps() {
            let locks = step.locks.iter().map(|lock| &lock.name);
            locks.chain([&step.hosts, &step.delegate]).for_each(|text| visit(text, false));
            let of_wait = if let Action::Wait(wait) = &step.action { Some(&wait.when) } else { None };
            [&step.items_from, &step.when]
                .into_iter()
                .chain(of_wait)
                .filter(|text| !text.is_empty())
                .for_each(|text| visit(text, true));
            step.visit_texts(|_, text| visit(text, false));
        }
    }
}

impl Rule {
    /// The same as [`Workflow::template_features`], with its own `when`.
    #[doc(hidden)]
    pub fn template_features(&self) -> Vec<String> {
        let meter = Meter::default();
        library_if(meter.uses_library(&self.when, true) || self.workflow.uses_library(&meter))
    }
}

fn library_if(is_used: bool) -> Vec<String> {
    is_used.then(|| TEMPLATE_LIBRARY.to_owned()).into_iter().collect()
}
