//! Translates what one file's templates call `inputs` and `steps` into the terms of the whole workflow.
//!
//! A controller sees one list of inputs and one of steps. So once a file has a `use`, its templates and those of the
//! used files are rewritten, and each sees only its own inputs.

use std::collections::BTreeMap;

use leasehand_types::template::substitute::{Access, is_identifier, literal, map_of, substitute};

use super::fields::nearest;
use super::place::quote;

#[derive(Clone, Debug, Default)]
pub struct Names {
    /// The operand that stands for each of the file's inputs.
    pub inputs: BTreeMap<String, String>,
    /// The workflow's id for each step that the file knows by another.
    pub steps: BTreeMap<String, String>,
}

impl Names {
    pub fn translate(&self, text: &str, is_expression: bool) -> Result<String, String> {
        substitute(text, is_expression, |name, access| match name {
            "inputs" => self.input(access).map(Some),
            "steps" => self.step(access),
            _ => Ok(None),
        })
    }

    fn input(&self, access: Access<'_>) -> Result<String, String> {
        let all = || map_of(self.inputs.iter().map(|(name, operand)| (name.as_str(), operand.clone())));
        match access {
            Access::Attribute(name) | Access::Item(name) if self.inputs.contains_key(name) => {
                Ok(self.inputs[name].clone())
            }
            Access::Attribute(name) => {
                let hint = match nearest(name, self.inputs.keys().map(String::as_str)) {
                    Some(near) => format!("did you mean `{near}`?"),
                    None => "a file sees only the inputs that it declares itself".to_owned(),
                };
                Err(format!("{} is undefined in inputs; {hint}", quote(name)))
            }
            // As in any file, this form may ask for an input that does not exist, and give it a default.
            Access::Item(name) => Ok(format!("{}[{}]", all(), literal(&name.into()))),
            Access::Whole => Ok(all()),
        }
    }

    fn step(&self, access: Access<'_>) -> Result<Option<String>, String> {
        match access {
            Access::Attribute(id) | Access::Item(id) => Ok(self.steps.get(id).map(|id| {
                if is_identifier(id) {
                    format!("steps.{id}")
                } else {
                    format!("steps[{}]", literal(&id.as_str().into()))
                }
            })),
            Access::Whole if self.steps.is_empty() => Ok(None),
            Access::Whole => {
                Err("the `id` of the `use` step renames this file's steps, so name each one, as in `steps.build`"
                    .into())
            }
        }
    }
}
