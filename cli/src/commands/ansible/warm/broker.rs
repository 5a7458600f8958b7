//! Holds the warm interpreters of one Ansible program, and gives each command that is offered to the one that fits.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::convert::Infallible;
use std::time::Duration;

use futures::StreamExt;
use futures::future::join_all;
use futures::stream::{self, FuturesUnordered};
use leasehand_client::{Client, SshUpdate};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::io::AsyncReadExt;
use tokio::net::{UnixListener, UnixStream};

use super::Switch;
use super::command::{Command, Launcher};
use super::interpreter::{Interpreter, Ran};
use super::protocol::{Login, Message, receive, send};
use crate::commands::ssh::status;
use crate::console::{Console, Tone};
use crate::exit::{Code, Failure};

/// Each takes one of its host's slots. Past this, the one that has been idle longest makes way.
const MAX_ON_HOST: usize = 6;
/// The hosts that get any. Each interpreter takes a connection, here and at a controller.
const MAX_HOSTS: usize = 2_000;
/// The latest async tasks of one account on one host that a cancel ends.
const MAX_ASYNC_TASKS: usize = 1_000;
const STOP_ASYNC: &str = include_str!("../../../../ansible/host/stop_async.py");
const STOPS_AT_ONCE: usize = 200;

pub struct Broker {
    client: Client,
    is_cold: bool,
    override_reason: String,
    hosts: RefCell<HashMap<String, Host>>,
    max_hosts: Cell<usize>,
    async_tasks: RefCell<HashMap<String, Vec<AsyncTasks>>>,
}

/// The job ids of one account's async tasks on one host.
type AsyncTasks = (Key, Vec<String>);

/// What two tasks must have in common to share an interpreter.
#[derive(Clone, PartialEq)]
struct Key {
    login: Login,
    launcher: Launcher,
}

#[derive(Default)]
struct Host {
    /// The one that was used last comes last.
    slots: Vec<(Key, Slot)>,
    /// A Python that has worked there, for the commands that name none.
    bare: Option<Launcher>,
}

enum Slot {
    Idle(Box<Interpreter>),
    /// A second task at once, as with `delegate_to`, gets a session of its own. To wait could be to wait for ever.
    Busy,
    Unusable,
}

/// A slot that is busy for one command. Unless it is given a new state, dropping this frees it.
struct Claim<'a> {
    broker: &'a Broker,
    key: Key,
    next: Option<Slot>,
}

impl Broker {
    pub fn new(client: Client, switch: Switch, override_reason: String) -> Broker {
        let (hosts, max_hosts, async_tasks) = Default::default();
        Broker { client, is_cold: switch.cold, override_reason, hosts, max_hosts, async_tasks }
    }

    /// Call it once Ansible has started, which is to keep the limit on open files that it was given.
    pub async fn serve(&self, listener: Option<UnixListener>) -> Infallible {
        let Some(listener) = listener else { return std::future::pending().await };
        let limit = getrlimit(Resource::Nofile);
        _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
        let open_files = getrlimit(Resource::Nofile).current.map_or(usize::MAX, |files| files as usize);
        self.max_hosts.set(MAX_HOSTS.min(open_files / (MAX_ON_HOST + 2)));
        let mut callers = FuturesUnordered::new();
        loop {
            tokio::select! {
                accepted = listener.accept() => match accepted {
                    Ok((caller, _)) => callers.push(self.answer(caller)),
                    Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
                },
                Some(()) = callers.next() => {}
            }
        }
    }

    pub async fn close(&self) {
        join_all(self.hosts.take().into_values().map(Host::close)).await;
    }

    pub async fn stop_async_tasks(&self, console: &Console) {
        let stop = async |(key, jobs): AsyncTasks| {
            // The cancel that has ended the playbook also ends the sessions that it finds just then.
            let stopped = match self.stop(&key, &jobs).await {
                Err(_) => self.stop(&key, &jobs).await,
                stopped => stopped,
            };
            if !matches!(stopped, Ok(Code::Foreign(0))) {
                console.note(Tone::Warning, format_args!("the async tasks on {} may still be running", key.login.host));
            }
        };
        stream::iter(self.async_tasks.take().into_values().flatten()).for_each_concurrent(STOPS_AT_ONCE, stop).await;
    }

    async fn stop(&self, Key { login, launcher }: &Key, jobs: &[String]) -> Result<Code, Failure> {
        let (command, program) = launcher.start(STOP_ASYNC, jobs);
        let (input, mut output) = self.client.ssh(login.session(&self.override_reason).command(command)).await?;
        input.write(program).await;
        while let Some(update) = output.next().await {
            if let SshUpdate::Finished(job) = update? {
                return status(&login.host, &job);
            }
        }
        Ok(Code::Failed)
    }

    async fn answer(&self, mut caller: UnixStream) {
        let end = match receive(&mut caller).await {
            Ok((Message::Offer(login, command), _)) => self.take(login, command, &mut caller).await,
            Ok((Message::Reset(host), _)) => {
                let host = self.hosts.borrow_mut().remove(&host);
                host.unwrap_or_default().close().await;
                Ok(Message::Exit(0))
            }
            _ => return,
        };
        // A caller that has gone needs no answer.
        _ = send(&mut caller, &end.unwrap_or_else(|failure| Message::Fault(failure.message().into())), &[]).await;
    }

    /// Returns the last message.
    async fn take(&self, login: Login, command: Command, caller: &mut UnixStream) -> Result<Message, Failure> {
        let (launcher, script) = match command {
            Command::Module { launcher, .. } => {
                self.release_other_accounts(&login, &launcher).await;
                (Some(launcher), String::new())
            }
            Command::Helper { script, .. } => {
                (self.hosts.borrow().get(&login.host).and_then(|host| host.bare.clone()), script)
            }
            Command::Async { launcher, job } => {
                self.release_other_accounts(&login, &launcher).await;
                self.note_async_task(Key { login, launcher }, job);
                return Ok(Message::Declined);
            }
            Command::Other => {
                self.release_other_accounts(&login, &Launcher::default()).await;
                return Ok(Message::Declined);
            }
        };
        let claimed = launcher.filter(|_| !self.is_cold).and_then(|launcher| self.claim(Key { login, launcher }));
        let Some((mut claim, idle, evicted)) = claimed else { return Ok(Message::Declined) };
        join_all(evicted.map(Interpreter::close)).await;
        let (mut reader, mut writer) = caller.split();

        let mut interpreter = match idle {
            Some(idle) => Some(idle),
            None => until_gone(reader.read_u8(), self.start(&claim.key)).await?,
        };
        let mut input = None;
        // A stale interpreter is replaced once. If that one is stale too, something changes with every look.
        for is_last_try in [false, true] {
            let Some(ready) = interpreter.take() else { break };
            if input.is_none() {
                send(&mut writer, &Message::Ready, &[]).await?;
                let Ok((Message::Input, data)) = receive(&mut reader).await else {
                    claim.next = Some(Slot::Idle(Box::new(ready)));
                    return Ok(Message::Declined);
                };
                input = Some(data);
            }
            match until_gone(reader.read_u8(), ready.run(&script, input.as_deref().unwrap_or_default(), &mut writer))
                .await?
            {
                Ran::Done(code, ready) => {
                    claim.next = Some(Slot::Idle(ready));
                    return Ok(Message::Exit(code));
                }
                Ran::Last(code) => return Ok(Message::Exit(code)),
                Ran::Stale if is_last_try => {}
                Ran::Stale => interpreter = until_gone(reader.read_u8(), self.start(&claim.key)).await?,
            }
        }
        claim.next = Some(Slot::Unusable);
        Ok(Message::Declined)
    }

    /// An account that has a process cannot be changed or removed, and this task may be about to do that. Nobody does it
    /// to root, or to the agent's own account.
    async fn release_other_accounts(&self, login: &Login, launcher: &Launcher) {
        let kept = ["", "root", &login.user, launcher.become_user().unwrap_or_default()];
        let holds_another = |(key, slot): &mut (Key, Slot)| {
            let mut held = key.launcher.become_user().into_iter().chain([key.login.user.as_str()]);
            matches!(slot, Slot::Idle(_)) && held.any(|account| !kept.contains(&account))
        };
        let slots = (self.hosts.borrow_mut().get_mut(&login.host))
            .map(|host| host.slots.extract_if(.., holds_another).collect());
        Host { slots: slots.unwrap_or_default(), bare: None }.close().await;
    }

    async fn start(&self, Key { login, launcher }: &Key) -> Result<Option<Interpreter>, Failure> {
        Interpreter::start(&self.client, login.session(&self.override_reason), &login.host, launcher).await
    }

    /// Also returns the slot's interpreter if it has a live one, and one that must make way for it.
    fn claim(&self, key: Key) -> Option<(Claim<'_>, Option<Interpreter>, Option<Interpreter>)> {
        let mut hosts = self.hosts.borrow_mut();
        if hosts.len() >= self.max_hosts.get() && !hosts.contains_key(&key.login.host) {
            return None;
        }
        let slots = &mut hosts.entry(key.login.host.clone()).or_default().slots;
        let (mut idle, mut evicted) = (None, None);
        if let Some(own) = slots.iter().position(|(other, _)| *other == key) {
            if !matches!(slots[own].1, Slot::Idle(_)) {
                return None;
            }
            idle = slots.remove(own).1.into_interpreter().and_then(|mut it| it.is_alive().then_some(it));
        } else if slots.len() >= MAX_ON_HOST {
            let oldest = slots.iter().position(|(_, slot)| !matches!(slot, Slot::Busy))?;
            evicted = slots.remove(oldest).1.into_interpreter();
        }
        slots.push((key.clone(), Slot::Busy));
        Some((Claim { broker: self, key, next: None }, idle, evicted))
    }

    fn note_async_task(&self, key: Key, job: String) {
        let mut hosts = self.async_tasks.borrow_mut();
        let accounts = hosts.entry(key.login.host.clone()).or_default();
        match accounts.iter_mut().find(|(other, _)| *other == key) {
            Some((_, jobs)) => {
                jobs.drain(..jobs.len().saturating_sub(MAX_ASYNC_TASKS - 1));
                jobs.push(job);
            }
            None => accounts.push((key, vec![job])),
        }
    }
}

impl Host {
    async fn close(self) {
        join_all(self.slots.into_iter().filter_map(|(_, slot)| slot.into_interpreter()).map(Interpreter::close)).await;
    }
}

impl Slot {
    fn into_interpreter(self) -> Option<Interpreter> {
        if let Slot::Idle(interpreter) = self { Some(*interpreter) } else { None }
    }
}

/// A reset meanwhile has taken the slot away, and the interpreter then goes too.
impl Drop for Claim<'_> {
    fn drop(&mut self) {
        let mut hosts = self.broker.hosts.borrow_mut();
        let Some(host) = hosts.get_mut(&self.key.login.host) else { return };
        let Some(own) = host.slots.iter().position(|(key, slot)| *key == self.key && matches!(slot, Slot::Busy)) else {
            return;
        };
        let (key, _) = host.slots.remove(own);
        if matches!(self.next, Some(Slot::Idle(_))) && (host.bare.is_none() || key.launcher.is_bare()) {
            host.bare = Some(key.launcher.bare());
        }
        host.slots.extend(self.next.take().map(|slot| (key, slot)));
    }
}

/// A caller says nothing while it waits, so `gone` is a read from it. Ansible kills the caller of a task that has timed
/// out, and that task must then end too.
async fn until_gone<T>(gone: impl Future, work: impl Future<Output = Result<T, Failure>>) -> Result<T, Failure> {
    tokio::select! {
        done = work => done,
        _ = gone => Err(Failure::internal("the caller has gone")),
    }
}
