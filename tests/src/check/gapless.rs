//! Gapless: events and output resume with no gap or repeat, and whatever was dropped is marked.
//! A case is an event or a piece of output that a reader received.

use leasehand_model::records::GENERATION_SHIFT;

use super::{Finding, Ledger};
use crate::history::Reading;

pub fn check(ledger: &Ledger, finding: &mut Finding) {
    let history = ledger.history;
    let first = history.log.first().map_or(0, |logged| logged.event.seq);
    let start = first >> GENERATION_SHIFT << GENERATION_SHIFT;
    check_sequence("the log", start, history.log.iter().map(|logged| logged.event.seq), finding);
    for (index, follower) in history.event_readers.iter().enumerate() {
        finding.examined += follower.events.len() as u64;
        let seqs = follower.events.iter().map(|event| event.seq);
        check_sequence(&format!("follower {index}"), follower.after, seqs, finding);
    }
    history.readings.iter().for_each(|reading| check_reading(reading, finding));
}

fn check_sequence(reader: &str, mut last: u64, seqs: impl Iterator<Item = u64>, finding: &mut Finding) {
    for seq in seqs {
        let opens_generation = seq > last && seq % (1 << GENERATION_SHIFT) == 1;
        finding.require(seq == last + 1 || opens_generation, || format!("{reader} has event {seq} after {last}"));
        last = seq;
    }
}

fn check_reading(Reading { attempt, stream, written, from, chunks, whole }: &Reading, finding: &mut Finding) {
    let mut position = *from;
    for chunk in chunks {
        let offset = chunk.offset;
        finding.examined += 1;
        finding.require(offset == position + chunk.dropped, || {
            format!(
                "the {stream} of {attempt} went from byte {position} to {offset}, marking {} dropped",
                chunk.dropped
            )
        });
        let faithful = written.get(offset as usize..chunk.end() as usize) == Some(&chunk.data[..]);
        finding.require(faithful && (chunk.attempt, chunk.stream) == (*attempt, *stream), || {
            let rest = written.get(offset as usize..).unwrap_or_default();
            let [read, wrote] = [&chunk.data[..], rest]
                .map(|bytes| format!("{} bytes, \"{:.80}\"", bytes.len(), bytes.escape_ascii().to_string()));
            format!("the {stream} of {attempt} from byte {offset} is not what the job wrote: {read}, against {wrote}")
        });
        position = chunk.end();
    }
    finding.require(!whole || position >= written.len() as u64, || {
        format!("the {stream} of {attempt} stopped at byte {position} of {}", written.len())
    });
}

#[cfg(test)]
mod tests {
    use super::super::Guarantee::Gapless;
    use super::super::example::*;

    #[test]
    fn a_skipped_or_repeated_event_is_caught() {
        assert_caught(Gapless, "the log has event 3 after 1", |history| _ = history.log.remove(1));
        assert_caught(Gapless, "follower 0 has event 1 after 1", |history| history.event_readers[0].after = 1);
    }

    #[test]
    fn an_unmarked_gap_in_output_is_caught() {
        assert_caught(Gapless, "from byte 2 to 4", |history| history.readings[0].chunks[1].dropped = 0);
    }

    #[test]
    fn wrong_or_short_output_is_caught() {
        assert_caught(Gapless, "not what the job wrote", |history| history.readings[0].written = "abcdeX".into());
        assert_caught(Gapless, "stopped at byte 2", |history| _ = history.readings[0].chunks.pop());
    }
}
