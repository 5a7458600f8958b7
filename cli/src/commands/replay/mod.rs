//! `leasehand replay`: plays a recorded session.

mod filter;

use std::time::Duration;

use leasehand_client::Stream;
use leasehand_model::syntax::parse_duration;
use serde_json::Value;
use tokio::time::{Instant, sleep_until};

use self::filter::Filter;
use crate::console::Tone;
use crate::context::Context;
use crate::exit::Failure;
use crate::json;
use crate::signals::StopSignals;

const EXAMPLES: &str = "\
Examples:
  leasehand replay 7k2m
  leasehand replay 7k2m --speed 4
  leasehand replay 7k2m --json > session.cast

A pipe or a file gets the text at once. With --json it gets the recording itself, as asciicast version 2.
Sessions are recorded under a policy with `record_sessions`. Their own users and admins may play them.";

/// The marker with which a controller closes a recording.
const END: &str = "end of the recording";

/// Play a recorded ssh session
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The session's run: its id, a unique prefix of one, or `last`
    run: String,
    /// Play it so many times as fast
    #[arg(long, value_name = "N", default_value = "1", value_parser = parse_speed)]
    speed: f64,
    /// Shorten every longer pause to this
    #[arg(long, value_name = "D", default_value = "2s", value_parser = parse_duration)]
    max_pause: Duration,
}

pub async fn run(cx: &Context, args: Args) -> Result<(), Failure> {
    let client = cx.connect().await?;
    let (run, is_played) = (client.run(&args.run).await?, !cx.json && cx.console.is_terminal(Stream::Stdout));
    let (mut recording, mut filter, mut stops) =
        (client.recording(run.id, 0), Filter::new(is_played), StopSignals::new()?);
    let (console, mut remarks) = (&cx.console, Vec::new());
    let play = async {
        let (mut due, mut last) = (Instant::now(), 0.0);
        let mut is_closed = false;
        while let Some(lines) = recording.next().await.transpose()? {
            for line in serde_json::Deserializer::from_slice(&lines).into_iter::<Value>() {
                let line =
                    line.map_err(|error| Failure::internal(format_args!("the recording is damaged: {error}")))?;
                is_closed = line[1] == "m" && line[2] == END;
                match (line[0].as_f64(), line[1].as_str(), line[2].as_str()) {
                    _ if cx.json => json::print(console, &line),
                    (Some(time), Some("o"), Some(text)) => {
                        let pause = Duration::try_from_secs_f64(time - std::mem::replace(&mut last, time));
                        due += pause.unwrap_or_default().min(args.max_pause).div_f64(args.speed);
                        if is_played && due > Instant::now() {
                            console.flush().await?;
                            sleep_until(due).await;
                        }
                        console.raw(filter.pass(text).as_bytes());
                    }
                    (_, Some("m"), Some(remark)) if !is_closed => remarks.push(remark.to_owned()),
                    _ => {}
                }
                console.make_room().await?;
            }
        }
        if run.state.is_final() && !is_closed {
            remarks.push("the recording was cut short, so the session may have shown more".to_owned());
        }
        Ok(())
    };
    let played = tokio::select! {
        played = play => played,
        () = stops.next(true) => Ok(()),
    };
    console.raw(filter.finish().as_bytes());
    remarks.extend((!run.state.is_final()).then(|| "the session goes on, and this is what there is so far".to_owned()));
    remarks.iter().for_each(|remark| console.note(Tone::Warning, format_args!("[{remark}]")));
    played
}

fn parse_speed(text: &str) -> Result<f64, String> {
    let speed = text.trim().trim_end_matches('x').parse().ok().filter(|speed| (0.1..=1000.0).contains(speed));
    speed.ok_or_else(|| "give a number from 0.1 to 1000".to_owned())
}
