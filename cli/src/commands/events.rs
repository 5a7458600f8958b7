//! `leasehand events`: the log, a line of JSON for each event.

use leasehand_client::{Client, EventReader};
use leasehand_model::syntax::TagPattern;

use crate::console::Tone;
use crate::context::Context;
use crate::exit::Failure;
use crate::{json, words};

const EXAMPLES: &str = "\
Examples:
  leasehand events --tag 'host/*/offline'
  leasehand events --after 1200 --tag 'job/**' --follow";

/// Print the event log, a line of JSON for each event
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// Begin after the event with this number
    #[arg(long, value_name = "SEQ", default_value_t = 0)]
    after: u64,
    /// Only these tags; * is one segment, and ** any number
    #[arg(long, value_name = "GLOB")]
    tag: Option<TagPattern>,
    /// Wait for new events at the end of the log
    #[arg(long, short)]
    follow: bool,
}

impl Args {
    pub fn reader(&self, client: &Client) -> EventReader {
        client.events(self.after, &self.tag.as_ref().map(TagPattern::to_string).unwrap_or_default(), self.follow)
    }
}

pub async fn run(cx: &Context, args: Args) -> Result<(), Failure> {
    let (console, mut events) = (&cx.console, args.reader(&cx.connect().await?));
    let mut marked = 0;
    loop {
        let next = console.flush_while_waiting(async || events.next().await).await?;
        let expired = events.expired() - std::mem::replace(&mut marked, events.expired());
        if expired > 0 {
            console.note(Tone::Warning, format_args!("[{} past retention, and gone]", words::count(expired, "event")));
        }
        let Some(event) = next.transpose()? else { return Ok(()) };
        json::print(console, &json::event(&event));
        console.make_room().await?;
    }
}
