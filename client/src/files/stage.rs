//! Reads `stages`: what each needs, its hosts and batches, and its lists of steps.

use leasehand_types::exhaustive::{ExhaustiveStruct, FieldsMut};
use leasehand_types::limits::MAX_STAGES;
use leasehand_types::syntax::{Amount, Batches, check_name};
use leasehand_types::{Phase, Stage, Step, template};

use super::fields::{Fields, nearest};
use super::keys;
use super::list::{Defaults, Enclosing, List};
use super::place::quote;
use super::site::Site;
use super::workflow::{Reader, check_batching, skips_offline};
use super::yaml::Node;
use crate::Result;

impl Reader {
    /// `fallback` is the target of a stage for which the file has none.
    pub fn read_stages(&mut self, stages: &Node, top: &Defaults<'_>, fallback: Option<&str>) -> Result<()> {
        let nodes = stages.list()?;
        if nodes.is_empty() {
            return Err(stages.fault("`stages` needs at least one, as in stages: [{hosts: web, steps: [{run: [id]}]}]"));
        }
        if let Some(extra) = nodes.get(MAX_STAGES) {
            return Err(extra.fault(format_args!("a workflow may have {MAX_STAGES} stages")));
        }
        let all = nodes.iter().map(|node| Fields::new(node, keys::STAGE)).collect::<Result<Vec<_>>>()?;
        let ids = stage_ids(&all)?;
        for (index, fields) in all.iter().enumerate() {
            let mut stage = Stage::default();
            stage.id = ids[index].clone();
            stage.needs = fields.read("needs", |node| needs(node, &ids, index))?;
            // What the stage's texts may read depends on what it needs, so the workflow must have that first.
            self.workflow.stages.push(stage.clone());
            Site { stage: Some(index), ..self.site() }.read_stage_settings(fields, top.fields, &mut stage)?;
            self.workflow.stages[index] = stage;
            // Its own keys have been checked one by one, which leaves `any` beside `batch`, and the limits.
            fields
                .get("batch")
                .or(fields.get("needs"))
                .unwrap_or(fields.node)
                .blame(self.workflow.check_stage(index))?;
            let defaults = [top.clone(), Defaults { fields, file: 0, kind: Enclosing::Stages }];
            for phase in [Phase::Steps, Phase::Rescue, Phase::Rollback] {
                self.read_list(List { stage: Some(index), phase }, fields, &defaults)?;
            }
            let stage = &mut self.workflow.stages[index];
            if stage.hosts.is_empty() && self.workflow.hosts.is_empty() && needs_hosts(stage) {
                let missing = "this stage needs `hosts`, as in hosts: role=web; or give it at the top, or with --hosts";
                stage.hosts = fallback.ok_or_else(|| fields.node.fault(missing))?.to_owned();
            }
            if !stage.any {
                check_batching(&stage.steps, fields.get("batch"), fields.get("budget").or(top.fields.get("budget")))?;
            }
        }
        Ok(())
    }
}

impl Site<'_> {
    fn read_stage_settings(&self, fields: &Fields<'_>, top: &Fields<'_>, stage: &mut Stage) -> Result<()> {
        let FieldsMut::<Stage> {
            hosts,
            within,
            any,
            when,
            batch,
            max_failures,
            skip_offline,
            budget,
            // `read_stages` sets these.
            id: _,
            needs: _,
            steps: _,
            rescue: _,
            rollback: _,
        } = stage.fields_mut();
        fields.set("hosts", hosts, |node| self.target(node))?;
        fields.set("within", within, |node| self.at_submission().target(node))?;
        let paths = self.file.known.meter().check(hosts, &template::NAMES).unwrap_or_default();
        let is_chosen = paths.iter().any(|path| path.split('.').next() == Some("steps"));
        if let Some(node) = fields.get("hosts").filter(|_| is_chosen && within.is_empty()) {
            return Err(node.fault(
                "`hosts` reads `steps`, so a host chooses it; bound that choice with `within`, as in within: role=db",
            ));
        }
        top.set("any", any, Node::flag)?;
        fields.set("any", any, Node::flag)?;
        fields.set("when", when, |node| {
            let when = self.condition(node)?;
            node.blame(self.scope().check_condition(&when)).map(|()| when)
        })?;
        fields.set("batch", batch, |node| self.early(node, &node.joined()?, str::parse::<Batches>))?;
        fields.set("max_failures", max_failures, |node| self.early(node, node.word()?, str::parse::<Amount>))?;
        *skip_offline = fields.read("offline", skips_offline)?;
        fields.set("budget", budget, |node| self.budget(node))
    }

    pub fn budget(&self, node: &Node) -> Result<String> {
        self.early(node, node.word()?, |name| check_name("budget", name))
    }
}

/// The id of every stage, so that a `needs` that names a later one can be told from a slip.
fn stage_ids(stages: &[Fields<'_>]) -> Result<Vec<String>> {
    let mut ids: Vec<String> = Vec::new();
    for fields in stages {
        let id = fields.read("id", Node::word)?.map_or_else(|| format!("stage-{}", ids.len() + 1), str::to_owned);
        let node = fields.get("id").unwrap_or(fields.node);
        node.blame(check_name("stage", &id))?;
        if let Some(first) = ids.iter().position(|other| *other == id) {
            let line = stages[first].node.place.line;
            return Err(node.fault(format_args!("the stage on line {line} already has the id `{id}`")));
        }
        ids.push(id);
    }
    Ok(ids)
}

fn needs(node: &Node, ids: &[String], index: usize) -> Result<Vec<String>> {
    if node.is_null() {
        return Err(node.fault("`needs` has no value; name earlier stages, or write `needs: []` to start at once"));
    }
    let mut needs = Vec::new();
    for node in node.one_or_many() {
        let id = node.word()?.to_owned();
        let problem = match ids.iter().position(|other| *other == id) {
            Some(_) if needs.contains(&id) => format!("`{id}` is named twice"),
            Some(found) if found < index => {
                needs.push(id);
                continue;
            }
            Some(found) if found == index => "a stage cannot need itself".to_owned(),
            Some(_) => format!("`{id}` is a later stage, and `needs` takes only earlier ones; move it above this one"),
            None => match nearest(&id, ids.iter().map(String::as_str)) {
                Some(near) => format!("there is no stage {}; did you mean `{near}`?", quote(&id)),
                None => format!("there is no stage {}; `needs` takes the ids of earlier stages", quote(&id)),
            },
        };
        return Err(node.fault(problem));
    }
    Ok(needs)
}

fn needs_hosts(stage: &Stage) -> bool {
    stage.steps.iter().chain(&stage.rescue).chain(&stage.rollback).any(Step::uses_stage_hosts)
}
