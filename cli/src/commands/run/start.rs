//! Takes a new run from preparation to its end, giving Ctrl-C the right meaning at each stage.

use leasehand_client::{Client, Error, Submitted};
use serde_json::json;
use tokio::signal::unix::Signal;

use crate::console::Tone;
use crate::context::Context;
use crate::exit::{Code, Failure, Kind};
use crate::follow::{RunPrinter, View, summary};
use crate::signals;

pub struct Start<'a> {
    cx: &'a Context,
    interrupts: Signal,
    interrupted: bool,
    may_leave_out: bool,
}

impl<'a> Start<'a> {
    pub fn new(cx: &'a Context) -> Result<Start<'a>, Failure> {
        Ok(Start { cx, interrupts: signals::interrupts()?, interrupted: false, may_leave_out: false })
    }

    /// The run skips offline hosts, which must be named even if it is not followed.
    pub fn expect_left_out_hosts(&mut self) {
        self.may_leave_out = true;
    }

    /// Does work that comes before the run exists, and that Ctrl-C can simply end.
    pub async fn prepare<T>(&mut self, work: impl Future<Output = Result<T, Failure>>) -> Result<T, Failure> {
        if !self.interrupted {
            tokio::select! {
                result = work => return result,
                _ = self.interrupts.recv() => {}
            }
        }
        Err(Failure::new(Kind::Interrupted, "interrupted; nothing ran"))
    }

    /// Ctrl-C does not drop the call: the run may exist already, and only the answer says what to cancel.
    pub async fn submit<T>(&mut self, call: impl Future<Output = Result<T, Error>>) -> Result<T, Failure> {
        let mut call = std::pin::pin!(call);
        loop {
            tokio::select! {
                answer = &mut call => return Ok(answer?),
                _ = self.interrupts.recv() => {}
            }
            if std::mem::replace(&mut self.interrupted, true) {
                return Err(Failure::new(Kind::InDoubt, "interrupted before the controller answered"));
            }
            self.cx.console.note(Tone::Warning, "waiting for the run's id, to cancel it; press Ctrl-C again to leave");
            // The submission must be seen through even if nobody reads this.
            _ = self.cx.console.flush().await;
        }
    }

    /// Follows the run, or with no `view` only prints its id.
    pub async fn follow_or_detach(
        self,
        client: &Client,
        submitted: &Submitted,
        view: Option<&View>,
        hint: Option<String>,
    ) -> Result<Code, Failure> {
        let (cx, run) = (self.cx, submitted.run);
        let Some(view) = view else {
            let mut answer = json!({"id": run, "existing": submitted.existing});
            if self.may_leave_out && !self.interrupted {
                // The run exists, so its id is printed whatever becomes of this question.
                match client.run(&run.to_string()).await {
                    Ok(run) => {
                        summary::note_left_out(&cx.console, &run);
                        answer["left_out"] = json!(run.left_out_hosts);
                        answer["left_out_count"] = run.left_out.into();
                    }
                    Err(error) => {
                        cx.console.note(Tone::Warning, format_args!("cannot tell which hosts are left out: {error}"));
                    }
                }
            }
            cx.answer(&answer, run);
            if !self.interrupted {
                return Ok(Code::Success);
            }
            client.cancel(&run.to_string()).await.map_err(|error| Failure::from(error).while_following(run))?;
            cx.console.note(Tone::Warning, format_args!("cancelled run {run}"));
            return Ok(Code::Failed);
        };
        let origin = if submitted.existing { " (started earlier with this key)" } else { "" };
        cx.console.note(Tone::Dim, format_args!("run {run}{origin}"));
        let printer = RunPrinter { cx, client, view, run, hint };
        signals::until_terminated(cx, run, printer.follow_and_cancel_on_interrupt(self.interrupts, self.interrupted))
            .await
    }
}
