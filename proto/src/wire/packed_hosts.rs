//! Compresses the lists of hosts that would make a stored record too large. A fleet's names have much in common.

use std::mem::swap;

use leasehand_types::limits::MAX_HOST_LIST_BYTES;
use prost::Message;

use super::WireError;
use crate::v1::record::Kind;
use crate::v1::{Compressed, Event, PackedHosts};

/// A list of this size fits one entry of the audit trail beside the largest workflow.
const MAX_PLAIN_AUDIT_BYTES: usize = 512 << 10;
/// The names, their framing, and the stages' indexes into them.
const MAX_UNPACKED_BYTES: usize = 4 * MAX_HOST_LIST_BYTES;

/// Takes the lists out of a record that needs it.
pub(super) fn pack(record: &mut Kind) -> Option<Compressed> {
    let is_needed = match record {
        Kind::Run(run) => run.packs_hosts,
        Kind::Event(Event { audit: Some(audit), .. }) => {
            prost::encoding::string::encoded_len_repeated(1, &audit.hosts) > MAX_PLAIN_AUDIT_BYTES
        }
        _ => false,
    };
    let mut lists = is_needed.then(PackedHosts::default)?;
    exchange(record, &mut lists);
    let packed = Compressed::of(&lists.encode_to_vec());
    if packed.is_none() {
        exchange(record, &mut lists);
    }
    packed
}

/// Puts them back.
pub(super) fn unpack(record: &mut Kind, packed: &Compressed) -> Result<(), WireError> {
    let encoded = packed.expand(MAX_UNPACKED_BYTES).map_err(WireError::new)?;
    exchange(record, &mut PackedHosts::decode(encoded).map_err(WireError::new)?);
    Ok(())
}

fn exchange(record: &mut Kind, PackedHosts { hosts, left_out, step_hosts, stage_hosts }: &mut PackedHosts) {
    match record {
        Kind::Run(run) => {
            swap(&mut run.hosts, hosts);
            swap(&mut run.left_out, left_out);
            swap(&mut run.step_hosts, step_hosts);
            swap(&mut run.stage_hosts, stage_hosts);
        }
        Kind::Event(Event { audit: Some(audit), .. }) => swap(&mut audit.hosts, hosts),
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use leasehand_types::limits::{MAX_HOSTS, MAX_RUN_BYTES};
    use leasehand_types::records::{Lanes, Record, RunRecord};
    use leasehand_types::{AuditDetails, HostName};

    use super::*;
    use crate::{Wire, v1};

    /// Each has as many random digits as the id of a cloud's instance.
    fn names(count: usize) -> Vec<HostName> {
        let mut random = fastrand::Rng::with_seed(1);
        let name = |_| format!("i-0{:016x}.eu-west-1.example.com", random.u64(..)).parse().unwrap();
        let mut names = Vec::from_iter((0..count).map(name));
        names.sort();
        names
    }

    fn stored(record: Record) -> v1::Record {
        let wire: v1::Record = record.clone().to_wire();
        assert!(Record::from_wire(v1::Record::decode(&*wire.encode_to_vec()).unwrap()).unwrap() == record);
        wire
    }

    fn audited(hosts: Vec<HostName>) -> Record {
        let (mut event, mut details) = (leasehand_types::Event::default(), AuditDetails::default());
        details.hosts = hosts;
        event.audit = Some(Box::new(details));
        Record::Event(Box::new(event))
    }

    #[test]
    fn the_most_hosts_fit_a_record_and_come_back_whole() {
        let (hosts, left_out, step_hosts) = (names(MAX_HOSTS), names(3), [(2, names(5))].into());
        let stage_hosts = vec![Lanes((0..MAX_HOSTS as u32).collect()); 10];
        let run = RunRecord {
            hosts: hosts.clone(),
            left_out,
            step_hosts,
            stage_hosts,
            packs_hosts: true,
            ..Default::default()
        };
        for record in [Record::Run(Box::new(run)), audited(hosts)] {
            let bytes = stored(record).encoded_len();
            assert!(bytes < MAX_RUN_BYTES, "{bytes}");
        }
    }

    #[test]
    fn lists_that_fit_stay_as_the_first_release_reads_them() {
        let run = RunRecord { hosts: names(20_000), ..Default::default() };
        assert_eq!(stored(Record::Run(Box::new(run))).packed_hosts, None);
        assert_eq!(stored(audited(names(10_000))).packed_hosts, None);
    }

    #[test]
    fn a_damaged_list_is_refused() {
        let mut wire = stored(audited(names(20_000)));
        wire.packed_hosts.as_mut().unwrap().frame.truncate(1_000);
        assert!(Record::from_wire(wire).unwrap_err().to_string().starts_with("packed_hosts: "));
    }
}
