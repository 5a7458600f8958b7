//! What a client learns of a workflow's templates before it sends them: the warnings, and the features that they need.

use crate::limits::MAX_WARNINGS;
use crate::template::{Context, Guard, Meter};
use crate::{Action, InputKind, Rule, Workflow};

/// The [feature](crate::features) of the filters, tests and methods that the first release lacks. A leader of that
/// release would accept some of them, and then fail each job that reached one.
pub const TEMPLATE_LIBRARY: &str = "template-library";

impl Workflow {
    /// What its author should know before it runs: each place where a template puts text from an event, a host or a
    /// runbook's caller into shell code, a path, an account or a target. The wording may change between releases.
    pub fn warnings(&self) -> Vec<String> {
        if self.templates { self.template_warnings() } else { Vec::new() }
    }

    pub(crate) fn template_warnings(&self) -> Vec<String> {
        let meter = Meter::default();
        let mut warnings = self.target_warnings(&meter);
        // A host's name and a number are never code, and never leave a directory.
        let caller = self.possible_caller_text(|input| !matches!(input.kind, InputKind::Host | InputKind::Number));
        for (index, step) in self.all_steps().enumerate() {
            let context = step.context(caller.clone(), &meter);
            // A runbook is refused unless an input that names an account has limits, so only other sources are left.
            let of_accounts = step.context(Default::default(), &meter);
            step.visit_texts(|slot, text| {
                let Some(guard) = slot.guard().filter(|_| warnings.len() < MAX_WARNINGS) else { return };
                let context = if let Guard::Account(_) = guard { &of_accounts } else { &context };
                let found = context.untrusted_warnings(text, guard).into_iter();
                warnings.extend(found.map(|warning| format!("step {}: {warning}", step.label(index))));
            });
        }
        warnings.dedup();
        warnings.truncate(MAX_WARNINGS);
        warnings
    }

    /// Where a caller may name a host that nothing but the owner's rights bounds.
    fn target_warnings(&self, meter: &Meter) -> Vec<String> {
        let caller = self.possible_caller_text(|input| input.within.is_empty() && input.pattern.is_empty());
        let context = Context::new(meter).with_caller(caller, "");
        let of_stages =
            self.stages.iter().map(|stage| if stage.within.is_empty() { &stage.hosts } else { &stage.within });
        let of_steps = self.all_steps().flat_map(|step| [&step.hosts, &step.delegate]);
        let targets = [&self.hosts].into_iter().chain(of_stages).chain(of_steps);
        targets.flat_map(|target| context.untrusted_warnings(target, Guard::Target)).take(MAX_WARNINGS).collect()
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
