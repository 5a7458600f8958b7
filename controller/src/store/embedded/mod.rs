//! The store of a single controller: one redb file, served in order by one thread.

mod disk;
mod engine;
mod history;
mod leases;
mod snapshots;

use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use engine::Engine;
use futures::stream::BoxStream;
use history::History;
use tokio::sync::{Semaphore, oneshot, watch};

use super::{
    Change, Health, Item, Lease, LeaseId, Op, Outcome, Page, Precondition, Result, Revision, Span, Store, StoreError,
    limits,
};

/// The most calls that may queue for the store's thread. Further callers wait for a permit.
const MAX_QUEUED: usize = 256;

/// A [`Store`] in one file. Leases and their keys are kept only in memory, so a restarted controller leads at once.
pub struct EmbeddedStore {
    queue_permits: Arc<Semaphore>,
    history: watch::Receiver<History>,
    /// Taken on drop.
    worker: Option<(mpsc::Sender<Call>, JoinHandle<()>)>,
}

struct Call {
    asked: Instant,
    run: Box<dyn FnOnce(&mut Engine) + Send>,
}

impl EmbeddedStore {
    /// Opens or creates the file, and keeps other processes out by a lock on `PATH.lock`.
    pub fn open(path: &Path) -> Result<Self> {
        let engine = Engine::open(path)?;
        let history = engine.history();
        let (calls, queue) = mpsc::channel();
        let thread = std::thread::Builder::new()
            .name("store".into())
            .spawn(move || serve(engine, &queue))
            .map_err(|e| StoreError::Broken(format!("cannot start the store's thread: {e}")))?;
        Ok(Self { queue_permits: Semaphore::new(MAX_QUEUED).into(), history, worker: Some((calls, thread)) })
    }

    async fn call<T: Send + 'static>(&self, work: impl FnOnce(&mut Engine) -> Result<T> + Send + 'static) -> Result<T> {
        let stopped = || StoreError::Broken("the store's thread has stopped".into());
        let permit = self.queue_permits.clone().acquire_owned().await.map_err(|_| stopped())?;
        let (reply, answer) = oneshot::channel();
        let run = Box::new(move |engine: &mut Engine| {
            let _ = reply.send(work(engine));
            drop(permit);
        });
        let (calls, _) = self.worker.as_ref().ok_or_else(stopped)?;
        calls.send(Call { asked: Instant::now(), run }).map_err(|_| stopped())?;
        answer.await.map_err(|_| stopped())?
    }
}

fn serve(mut engine: Engine, queue: &mpsc::Receiver<Call>) {
    loop {
        let wait = engine.next_expiry().map_or(Duration::MAX, |at| at.saturating_duration_since(Instant::now()));
        match queue.recv_timeout(wait) {
            Ok(call) => {
                // A renewal can queue behind a slow disk write until its lease has run out. Leases are expired as of
                // the time at which the call was made, so that such a renewal still counts.
                engine.expire(call.asked);
                (call.run)(&mut engine);
            }
            Err(RecvTimeoutError::Timeout) => engine.expire(Instant::now()),
            Err(RecvTimeoutError::Disconnected) => return,
        }
    }
}

#[async_trait]
impl Store for EmbeddedStore {
    async fn range(&self, span: &Span, limit: usize, _at: Option<Revision>) -> Result<Page> {
        let span = span.clone();
        self.call(move |engine| engine.range(&span, limits::page_limit(limit))).await
    }

    fn snapshot(self: Arc<Self>, span: Span) -> BoxStream<'static, Result<Vec<Item>>> {
        snapshots::read(self, span)
    }

    async fn commit(&self, preconditions: Vec<Precondition>, ops: Vec<Op>) -> Result<Outcome> {
        limits::check_commit(&preconditions, &ops)?;
        self.call(move |engine| engine.commit(&preconditions, ops)).await
    }

    fn watch(&self, span: Span, after: Revision) -> BoxStream<'static, Result<Vec<Change>>> {
        history::follow(self.history.clone(), span, after)
    }

    async fn grant(&self, ttl: Duration) -> Result<Lease> {
        self.call(move |engine| Ok(engine.leases.grant(ttl))).await
    }

    async fn renew(&self, id: LeaseId) -> Result<()> {
        self.call(move |engine| engine.leases.renew(id)).await
    }

    async fn revoke(&self, id: LeaseId) -> Result<()> {
        self.call(move |engine| engine.revoke(id)).await
    }

    async fn compact(&self, up_to: Revision) -> Result<()> {
        self.call(move |engine| engine.compact(up_to)).await
    }

    async fn health(&self) -> Result<Health> {
        self.call(Engine::health).await
    }

    async fn reclaim(&self) -> Result<()> {
        Ok(())
    }
}

impl Drop for EmbeddedStore {
    /// Waits for the file to be closed, so that it can be opened again at once and needs no repair.
    fn drop(&mut self) {
        if let Some((calls, thread)) = self.worker.take() {
            drop(calls);
            let _ = thread.join();
        }
    }
}
