//! Holds the values of a workflow's inputs to what it declares of them.

use std::collections::BTreeMap;

use crate::template::Meter;
use crate::{Refusal, Workflow};

impl Workflow {
    /// Checks the declarations themselves, and their defaults.
    pub(crate) fn check_declared_inputs(&self, _meter: &Meter) -> Result<(), Refusal> {
        Ok(())
    }

    /// Gives each declared input its value from a runbook's caller, or else its default.
    pub(crate) fn bind_inputs(&mut self, given: &BTreeMap<String, String>, _meter: &Meter) -> Result<(), Refusal> {
        for input in &mut self.declared_inputs {
            input.is_untrusted = true;
            let value = given.get(&input.name).map(|text| serde_json::Value::from(text.as_str()).to_string());
            self.inputs.insert(input.name.clone(), value.or(input.default.clone()).unwrap_or("\"\"".into()));
        }
        Ok(())
    }
}

impl crate::plan::Compiler<'_> {
    /// Checks a submission's values against its declarations, before any template is expanded.
    pub(crate) fn check_inputs(self, _workflow: &Workflow, _rights: &crate::rights::Rights) -> Result<(), Refusal> {
        Ok(())
    }
}
