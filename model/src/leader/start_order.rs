//! Makes the order that starts an attempt.

use crate::catalog::Catalog;
use crate::context::{LeaderContext, cost};
use crate::fleet::Fleet;
use crate::job::JobKind;
use crate::link::{Play, Start, Task};
use crate::records::HostRecord;
use crate::run::Execution;
use crate::{Action, Attempt, Content, HostName, JobKey, Refusal, Step};

/// Fails if one of the step's templates does, or if its user's rights, as they now stand, do not allow it.
pub(super) fn start_order(
    cx: &LeaderContext,
    fleet: &Fleet,
    catalog: &Catalog,
    execution: &Execution,
    attempt: &Attempt,
) -> Result<Box<Start>, Refusal> {
    let (key, host) = (attempt.id.job, &attempt.host);
    let options = &execution.plan().step(key.step).options;
    fleet.check_host_features(host, &options.requires)?;
    let mut step = execution.expand(key, host_in_scope(fleet, execution, key, Some(host)), &cx.meter)?;
    execution.attach_artifact(&mut step)?;
    let rights = catalog.users.of_run(execution.record())?;
    rights.check_account(&step.user)?;
    if fleet.is_within(&rights, host) == Some(false) {
        return Err(rights.beyond(&format!("host {host} is no longer one of them")));
    }
    let secrets = match &step.action {
        // A sync has no secrets of its own. The controller that serves the host turns these into digests.
        Action::Sync(sync) if sync.diff => catalog.secrets.to_mask(cx, fleet, &rights, host)?,
        _ => catalog.secrets.deliveries(fleet, &step, &rights, host)?,
    };
    let max_output = step.output_limit();

    // Every field is named, so that a new one does not compile until it is decided whether the host needs it.
    let Step {
        action,
        mut env,
        cwd,
        user,
        stdin,
        requires,
        // These go to the host from above or from `options`, with their values or defaults filled in.
        secrets: _,
        max_output: _,
        timeout: _,
        grace: _,
        lost_after: _,
        // These are the leader's concern alone.
        id: _,
        any: _,
        retries: _,
        retry_delay: _,
        retry_max_delay: _,
        retry_lost: _,
        locks: _,
        hosts: _,
        delegate: _,
        items: _,
        items_from: _,
        when: _,
        continue_on_error: _,
        ignore_errors: _,
        until: _,
    } = step;
    let (argv, task) = match action {
        Action::Exec(argv) => (argv, None),
        Action::Shell(text) => (vec!["/bin/sh".to_owned(), "-c".to_owned(), text], None),
        Action::Script(script) => (script.args, Some(Task::Script(script.content))),
        Action::Sync(sync) => (Vec::new(), Some(Task::Sync(sync))),
        Action::Fetch(fetch) => (Vec::new(), Some(Task::Fetch(fetch))),
        Action::Save(save) => (Vec::new(), Some(Task::Save(save))),
        Action::Wait(_) | Action::Approve(_) => return Err(Refusal::invalid("a wait runs on no host")),
        Action::Reboot(argv) => (argv, Some(Task::Reboot)),
        Action::Ssh(login) => (Vec::new(), Some(Task::Ssh(login))),
        Action::Playbook(playbook) => {
            let hosts = Vec::from_iter(execution.play_hosts(key).cloned());
            cx.meter.charge(
                cost::HOST * hosts.len() as u64 + cost::of_bytes(playbook.vars.values().map(String::len).sum()),
            );
            (Vec::new(), Some(Task::Play(Box::new(Play { playbook: *playbook, hosts }))))
        }
    };
    env.insert("LEASEHAND_HOST".to_owned(), host.to_string());
    env.insert("LEASEHAND_RUN".to_owned(), attempt.id.run.to_string());
    env.insert("LEASEHAND_ATTEMPT".to_owned(), attempt.id.number.to_string());
    env.insert("LEASEHAND_FENCE".to_owned(), attempt.fence.to_string());
    let text_bytes: usize = argv.iter().chain(env.values()).map(String::len).sum();
    let stdin_bytes = if let Some(Content::Inline(bytes)) = &stdin { bytes.len() } else { 0 };
    cx.meter.charge(cost::of_bytes(text_bytes + stdin_bytes));
    Ok(Box::new(Start {
        attempt: attempt.id,
        trace: execution.record().trace_of(attempt),
        argv,
        task,
        env,
        secrets,
        cwd,
        user,
        stdin,
        timeout: options.timeout,
        grace: options.grace,
        max_output,
        // A reboot outlasts any lease, so its host must not end it for that. Its locks are safe all the same, because
        // it is never lost to silence.
        guarded: options.is_guarded && options.kind != JobKind::Reboot,
        lost_after: options.lost_after,
        requires,
    }))
}

/// The host that a job's templates see: the one that it is for, or if it is for any, the one that executes it.
pub(super) fn host_in_scope<'a>(
    fleet: &'a Fleet,
    execution: &Execution,
    key: JobKey,
    executor: Option<&HostName>,
) -> Option<&'a HostRecord> {
    fleet.get(execution.host_of(key).or(executor)?).map(|host| host.record())
}
