//! Holds a submission's inputs to their declarations, and the hosts that they name to its owner's rights.

use serde_json::Value as Json;

use super::Compiler;
use crate::inputs::shown;
use crate::rights::Rights;
use crate::syntax::Target;
use crate::template::Context;
use crate::{Input, InputKind, Refusal, Workflow};

impl Compiler<'_> {
    /// Checks a submission's values against its declarations, before any template is expanded.
    pub(crate) fn check_inputs(self, workflow: &Workflow, rights: &Rights) -> Result<(), Refusal> {
        if workflow.declared_inputs.is_empty() {
            return Ok(());
        }
        workflow.check_declarations(&self.cx.meter)?;
        let context = Context::new(&self.cx.meter);
        workflow.declared_inputs.iter().try_for_each(|input| {
            let text = workflow.inputs.get(&input.name).ok_or_else(|| input.refusal("it has no value"))?;
            self.cx.meter.charge_json(text.len());
            let value = serde_json::from_str(text).map_err(|_| input.refusal("its value must be JSON text"))?;
            match input.accept(value, &context).map_err(|problem| input.refusal(&problem))? {
                Json::String(name) if input.kind == InputKind::Host && !name.is_empty() => {
                    self.check_host(input, &name, rights)
                }
                _ => Ok(()),
            }
        })
    }

    /// A caller may have no right to list hosts. So a name that does not exist gets the same answer as one that is
    /// out of reach, and no near miss is suggested.
    fn check_host(self, input: &Input, name: &str, rights: &Rights) -> Result<(), Refusal> {
        let within = (!input.within.is_empty()).then(|| input.within.parse::<Target>()).transpose()?;
        self.cx.meter.charge(within.as_ref().map_or(0, Target::cost));
        let host = self.fleet.named(name).filter(|host| !host.record().revoked).map(|host| host.candidate());
        let is_allowed = host.is_some_and(|host| {
            rights.reaches(host.name, host.labels) && within.as_ref().is_none_or(|within| within.matches(&host))
        });
        if is_allowed {
            return Ok(());
        }
        let bound = within.map(|_| format!(", within {}", shown(&input.within))).unwrap_or_default();
        Err(input.refusal(&format!("{} is not one of the hosts that it may name{bound}", shown(name))))
    }
}
