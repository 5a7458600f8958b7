//! A run's updates, with the console flushed and a tick given whenever they pause.

use std::time::Duration;

use futures::FutureExt;
use leasehand_client::{Chunk, Event, Progress};
use leasehand_client::{Follower, Update};
use tokio::time::{Instant, sleep_until};

use crate::console::Console;
use crate::exit::{Failure, Kind};

const TICK: Duration = Duration::from_millis(250);

pub struct Feed<'a> {
    console: &'a Console,
    updates: Follower,
    next_tick: Instant,
}

pub enum Item {
    Event(Box<Event>),
    Output(Chunk),
    Progress(Box<Progress>),
    Tick,
}

impl<'a> Feed<'a> {
    pub fn new(console: &'a Console, updates: Follower) -> Feed<'a> {
        Feed { console, updates, next_tick: Instant::now() + TICK }
    }

    /// Callers stop at the run's last event, so the end of the stream is an error. Dropping the future loses nothing.
    pub async fn next(&mut self, ticking: bool) -> Result<Item, Failure> {
        loop {
            self.console.make_room().await?;
            let update = match self.updates.next().now_or_never() {
                Some(update) => update,
                None => {
                    self.console.flush().await?;
                    tokio::select! {
                        biased;
                        update = self.updates.next() => update,
                        () = sleep_until(self.next_tick), if ticking => {
                            self.next_tick = Instant::now() + TICK;
                            return Ok(Item::Tick);
                        }
                    }
                }
            };
            match update.transpose()? {
                Some(Update::Event(event)) => return Ok(Item::Event(event.into())),
                Some(Update::Output(chunk)) => return Ok(Item::Output(chunk)),
                Some(Update::Progress(progress)) => return Ok(Item::Progress(progress.into())),
                Some(_) => {}
                None => return Err(Failure::new(Kind::Disconnected, "the run's events ended before the run did")),
            }
        }
    }
}
