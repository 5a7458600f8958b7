//! Reads a list of steps into the workflow, each over the defaults that enclose it.

use leasehand_types::limits::MAX_STEPS;
use leasehand_types::syntax::check_name;
use leasehand_types::template::substitute::operand;
use leasehand_types::{Action, Content, Phase, Step};

use super::fields::Fields;
use super::keys;
use super::site::Site;
use super::workflow::Reader;
use super::yaml::Node;
use crate::Result;

/// One of the workflow's lists of steps.
#[derive(Clone, Copy)]
pub struct List {
    pub stage: Option<usize>,
    pub phase: Phase,
}

/// A map whose job settings are defaults for the steps within it.
#[derive(Clone)]
pub struct Defaults<'a> {
    pub fields: &'a Fields<'a>,
    /// The index of its file among those that are open.
    pub file: usize,
    pub kind: Enclosing<'a>,
}

#[derive(Clone)]
pub enum Enclosing<'a> {
    /// The top of a file that has `steps`.
    Steps,
    /// A stage, or the top of a file that has stages. There `any` chooses the stage's host, and is no job setting.
    Stages,
    /// A `use` step, with its translated `when`.
    Use(Option<(&'a Node, String)>),
}

impl Reader {
    /// Reads the list under the key of its phase. Only `steps` must be there.
    pub fn read_list(&mut self, list: List, holder: &Fields<'_>, defaults: &[Defaults<'_>]) -> Result<()> {
        let nodes = match list.phase {
            Phase::Steps => required_steps(holder)?,
            phase => {
                let node = holder.get(&phase.to_string()).filter(|node| !node.is_null());
                node.map(Node::list).transpose()?.unwrap_or_default()
            }
        };
        self.read_steps(list, nodes, defaults)
    }

    pub fn read_steps(&mut self, list: List, nodes: &[Node], defaults: &[Defaults<'_>]) -> Result<()> {
        for node in nodes {
            let fields = Fields::new(node, keys::STEP)?;
            match fields.get("use") {
                Some(path) => self.read_use(list, path, &fields, defaults)?,
                None => self.read_step(list, &fields, defaults)?,
            }
        }
        Ok(())
    }

    fn read_step(&mut self, list: List, fields: &Fields<'_>, defaults: &[Defaults<'_>]) -> Result<()> {
        let index = self.workflow.all_steps().count();
        if index == MAX_STEPS {
            return Err(fields.node.fault(format_args!("a workflow may have {MAX_STEPS} steps")));
        }
        if let Some(node) = fields.get("inputs") {
            return Err(node.fault("in a step, `inputs` goes only with `use`; pass values through `env` or arguments"));
        }
        let mut step = Step::default();
        fields.set("id", &mut step.id, |node| self.step_id(node))?;
        fields.read("loop", |node| self.site().read_loop(node, &mut step))?;
        if fields.get("wait").is_some() {
            step.action = Action::Wait(Default::default());
        } else if fields.get("approve").is_some() {
            step.action = Action::Approve(Default::default());
        }
        // The step's texts are checked against the workflow, which must by then show whether the step loops or waits.
        self.list(list).push(step.clone());
        let site = Site { step: Some(index), ..self.site() };
        let inherited = defaults.iter().map(|defaults| (Site { file: &self.files[defaults.file], ..site }, defaults));
        let inherited = Vec::from_iter(inherited);
        site.read_settings(fields, &inherited, list.phase, &mut step)?;
        step.when = site.read_when(
            fields,
            &inherited,
            step.any || fields.get("playbook").is_some() || self.chooses_host(list, &step),
        )?;
        let local = site.read_job(fields, &mut step)?;
        let stdin = site.stdin_file(fields, &inherited, &step)?;
        fields.node.blame(self.growth.add(text_bytes(&step)))?;
        self.remember_id(&step.id);
        self.list(list).pop();
        self.list(list).push(step);
        self.locals.of_steps.extend(local.into_iter().chain(stdin));
        artifact_node(fields).unwrap_or(fields.node).blame(self.workflow.check_step_at(index))
    }

    /// Whether the step that is being read is the one whose job finds the host of a stage with `any`.
    fn chooses_host(&self, list: List, step: &Step) -> bool {
        let stage = list.stage.map(|index| &self.workflow.stages[index]);
        let steps = stage.filter(|stage| stage.any && list.phase == Phase::Steps).and_then(|it| it.steps.split_last());
        steps.is_some_and(|(_, earlier)| step.uses_stage_hosts() && !earlier.iter().any(Step::uses_stage_hosts))
    }

    fn step_id(&self, node: &Node) -> Result<String> {
        let id = format!("{}{}", self.site().file.prefix, node.word()?);
        node.blame(check_name("step", &id))?;
        let taken = |(index, other): (usize, &Step)| {
            other.id == id || (other.id.is_empty() && id == format!("step-{}", index + 1))
        };
        let Some(index) = self.workflow.all_steps().enumerate().position(taken) else { return Ok(id) };
        let hint = if self.files.len() > 1 { "; an `id` on the `use` step goes before those of its steps" } else { "" };
        Err(node.fault(format_args!("step {} already has the id `{id}`{hint}", index + 1)))
    }

    /// Lets each open file read the step by the id that it has there.
    fn remember_id(&mut self, id: &str) {
        for file in self.files.iter_mut().filter(|file| !file.prefix.is_empty()) {
            if let (Some(names), Some(own)) = (&mut file.names, id.strip_prefix(&file.prefix)) {
                names.steps.insert(own.to_owned(), id.to_owned());
            }
        }
    }

    pub fn list(&mut self, List { stage, phase }: List) -> &mut Vec<Step> {
        let workflow = &mut self.workflow;
        match (stage.map(|index| &mut workflow.stages[index]), phase) {
            (Some(stage), Phase::Rescue) => &mut stage.rescue,
            (Some(stage), Phase::Rollback) => &mut stage.rollback,
            (Some(stage), _) => &mut stage.steps,
            (None, Phase::Rescue) => &mut workflow.rescue,
            (None, Phase::Rollback) => &mut workflow.rollback,
            (None, Phase::OnFailure) => &mut workflow.on_failure,
            (None, Phase::Always) => &mut workflow.always,
            (None, _) => &mut workflow.steps,
        }
    }
}

impl Site<'_> {
    /// The step's condition, together with those of the `use` steps that brought it in.
    fn read_when(&self, fields: &Fields<'_>, inherited: &[(Site<'_>, &Defaults<'_>)], any: bool) -> Result<String> {
        let own = fields.read("when", |node| Ok((node, self.condition(node)?)))?;
        let outer = inherited.iter().filter_map(|(_, defaults)| match &defaults.kind {
            Enclosing::Use(when) => when.as_ref(),
            Enclosing::Steps | Enclosing::Stages => None,
        });
        let mut conditions = Vec::new();
        for (node, when) in outer.chain(&own) {
            node.blame(self.scope().check_when(when, any))?;
            conditions.push(when.as_str());
        }
        Ok(match conditions[..] {
            [only] => only.to_owned(),
            _ => Vec::from_iter(conditions.into_iter().map(operand)).join(" and "),
        })
    }
}

pub fn required_steps<'a>(holder: &Fields<'a>) -> Result<&'a [Node]> {
    let steps = holder.require("steps", "[{run: [uptime]}]")?;
    match steps.list()? {
        [] => {
            Err(steps
                .fault(format_args!("{} needs at least one step, as in steps: [{{run: [uptime]}}]", holder.name())))
        }
        nodes => Ok(nodes),
    }
}

/// Where a step names an artifact, which is what a fault in its place in the workflow is then about.
fn artifact_node<'a>(step: &Fields<'a>) -> Option<&'a Node> {
    let inner = |action, shape, key| Fields::new(step.get(action)?, shape).ok()?.get(key);
    inner("save", keys::SAVE, "name")
        .or_else(|| inner("sync", keys::SYNC, "artifact"))
        .or_else(|| inner("playbook", keys::PLAYBOOK, "artifact"))
}

/// The bytes of what a loop, or a setting that encloses the steps, can put into every step.
fn text_bytes(step: &Step) -> usize {
    let variables = step.env.iter().chain(&step.secrets).flat_map(|(name, value)| [name, value]);
    let texts = step.items.iter().chain(variables).chain(step.locks.iter().map(|lock| &lock.name));
    let stdin = if let Some(Content::Inline(bytes)) = &step.stdin { bytes.len() } else { 0 };
    let settings = [&step.cwd, &step.user, &step.when, &step.hosts].map(String::len);
    stdin + settings.iter().sum::<usize>() + texts.map(|text| text.len() + 2).sum::<usize>()
}
