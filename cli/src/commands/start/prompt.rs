//! Asks the person at the terminal for the inputs that the start of a runbook lacks.

use leasehand_client::{Client, Input, InputKind, Invocation};
use serde_json::Value;

use crate::commands::run::work::Work;
use crate::console::{Console, Tone};
use crate::exit::{Failure, Kind};
use crate::{json, words};

pub struct Prompter<'a> {
    console: &'a Console,
    client: &'a Client,
    /// The inputs that have been asked for.
    asked: Vec<Input>,
}

impl<'a> Prompter<'a> {
    pub fn new(console: &'a Console, client: &'a Client) -> Prompter<'a> {
        Prompter { console, client, asked: Vec::new() }
    }

    /// Whether a refusal is of a kind that other inputs could avoid.
    pub fn may_mend(refusal: &Failure) -> bool {
        matches!(refusal.kind(), Kind::Invalid | Kind::NotFound)
    }

    /// Asks for what the controller has missed or refused. If no answer would help, it fails with that refusal.
    pub async fn mend(&mut self, invocation: &mut Invocation, refusal: Failure) -> Result<(), Failure> {
        let wanted = if self.asked.is_empty() {
            let workflow = Work::Runbook(invocation.clone()).workflow(self.client).await;
            self.asked = missing(workflow.map(|workflow| workflow.declared_inputs).unwrap_or_default(), invocation);
            Vec::from_iter(&self.asked)
        } else {
            // Only the controller knows the hosts, so it may refuse an answer that passed here.
            let is_named = |input: &&Input| refusal.message().contains(&format!("input `{}`", input.name));
            let refused = self.asked.iter().find(is_named);
            Vec::from_iter(refused.inspect(|_| self.console.note(Tone::Bad, refusal.message())))
        };
        if wanted.is_empty() {
            return Err(refusal);
        }
        for input in wanted {
            invocation.inputs.remove(&input.name);
            invocation.inputs.extend(self.ask(input).await?.map(|text| (input.name.clone(), text)));
        }
        Ok(())
    }

    /// None leaves the input to its default.
    async fn ask(&self, input: &Input) -> Result<Option<String>, Failure> {
        input.description.lines().for_each(|line| self.console.note(Tone::Dim, line));
        loop {
            let Some(answer) = self.console.ask(&question(input)).await? else {
                return Err(Failure::new(Kind::Interrupted, "the input ended; nothing ran"));
            };
            let answer = answer.trim();
            if answer.is_empty() && !input.required {
                return Ok(None);
            }
            match input.parse(answer) {
                Ok(_) => return Ok(Some(answer.to_owned())),
                Err(refusal) => self.console.note(Tone::Bad, refusal),
            }
        }
    }
}

/// The inputs that were not given, if one of those is required and nothing is wrong with the others.
fn missing(declared: Vec<Input>, invocation: &Invocation) -> Vec<Input> {
    let is_sound = |(name, text): (&String, &String)| {
        declared.iter().any(|input| input.name == *name && input.parse(text).is_ok())
    };
    let is_missing = |input: &Input| !invocation.inputs.contains_key(&input.name);
    let would_help =
        invocation.inputs.iter().all(is_sound) && declared.iter().any(|one| is_missing(one) && one.required);
    declared.into_iter().filter(|input| would_help && is_missing(input)).collect()
}

/// `service (nginx, app) [nginx]: `.
fn question(input: &Input) -> String {
    let plain = |json: &String| match json::embedded(json) {
        Value::String(text) => text,
        value => value.to_string(),
    };
    let kind = match input.kind {
        InputKind::Host if !input.within.is_empty() => Some(format!("a host within {}", input.within)),
        InputKind::List => Some("a list, with commas".to_owned()),
        InputKind::Map => Some("a map, as JSON".to_owned()),
        _ if !input.choices.is_empty() => None,
        InputKind::Boolean => Some("true or false".to_owned()),
        InputKind::Host | InputKind::Number => Some(format!("a {}", input.kind)),
        _ => None,
    };
    let hints = [
        kind,
        (!input.choices.is_empty()).then(|| words::list(&Vec::from_iter(input.choices.iter().map(plain)))),
        json::given(&input.pattern).map(|pattern| format!("matching {pattern}")),
        input.min.as_ref().map(|min| format!("at least {min}")),
        input.max.as_ref().map(|max| format!("at most {max}")),
    ];
    let hints = Vec::from_iter(hints.into_iter().flatten()).join("; ");
    let hints = if hints.is_empty() { hints } else { format!(" ({hints})") };
    let default = input.default.as_ref().map(|default| format!(" [{}]", plain(default))).unwrap_or_default();
    format!("{}{hints}{default}: ", input.name)
}
