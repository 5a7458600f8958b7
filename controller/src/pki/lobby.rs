//! Makes room on a port that anybody can reach, by closing the connections that have been idle longest.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use tokio::task::AbortHandle;
use tokio::time::{Instant, sleep_until};

/// No connection is displaced sooner. In a rush of honest callers, the oldest are just those about to be served.
const GRACE: Duration = Duration::from_millis(500);

/// The tasks of connections whose callers have yet to prove anything, oldest first.
///
/// If newcomers waited for a place, enough idle connections would delay every caller by a whole time-out. So while the
/// lobby [is full](Self::is_full), its owner accepts nothing and awaits [`make_room`](Self::make_room).
pub struct Lobby {
    capacity: usize,
    waiting: VecDeque<(Instant, AbortHandle, Pass)>,
}

/// Lets a connection's task say that its caller is known. The task then leaves the lobby, and is never displaced.
#[derive(Clone, Default)]
pub struct Pass(Arc<AtomicBool>);

impl Lobby {
    pub fn new(capacity: usize) -> Lobby {
        Lobby { capacity, waiting: VecDeque::new() }
    }

    /// Holds a task until it ends, its pass is granted, or it is displaced.
    pub fn enter(&mut self, task: AbortHandle, pass: Pass) {
        self.waiting.push_back((Instant::now(), task, pass));
    }

    /// Forgets the tasks that have left, and counts the rest.
    pub fn count(&mut self) -> usize {
        self.waiting.retain(|(_, task, pass)| !task.is_finished() && !pass.is_granted());
        self.waiting.len()
    }

    pub fn is_full(&mut self) -> bool {
        self.count() >= self.capacity
    }

    /// Aborts the oldest task once it has had its grace, unless a place has come free by then. It is cancel safe.
    pub async fn make_room(&mut self) {
        if let Some(entered) = self.waiting.front().map(|(entered, ..)| *entered) {
            sleep_until(entered + GRACE).await;
        }
        if self.is_full()
            && let Some((_, oldest, _)) = self.waiting.pop_front()
        {
            oldest.abort();
        }
    }
}

impl Pass {
    pub fn grant(&self) {
        self.0.store(true, Ordering::Relaxed);
    }

    pub fn is_granted(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn the_oldest_stranger_is_displaced_after_its_grace_and_a_known_caller_never() {
        let (mut lobby, began) = (Lobby::new(2), Instant::now());
        let [(known, pass), (oldest, _), (newest, _)] = [(); 3].map(|()| {
            let (task, pass) = (tokio::spawn(std::future::pending::<()>()), Pass::default());
            lobby.enter(task.abort_handle(), pass.clone());
            (task, pass)
        });
        pass.grant();
        assert!(lobby.is_full());
        lobby.make_room().await;
        assert!(began.elapsed() >= GRACE && oldest.await.unwrap_err().is_cancelled());
        lobby.make_room().await;
        assert!(lobby.count() == 1 && !known.is_finished() && !newest.is_finished());
    }
}
