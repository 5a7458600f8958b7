//! The archive on a directory.

use std::time::Duration;

use leasehand_model::records::{JobRecord, Progress, Record, RunRecord};
use leasehand_model::{JobKey, RunFilter, RunId, RunState, Step, Timestamp, Workflow};

use super::*;

fn open() -> (tempfile::TempDir, Archive) {
    let dir = tempfile::tempdir().unwrap();
    let archive = Archive::new(Blobs::open(dir.path().to_str().unwrap()).unwrap());
    (dir, archive)
}

fn id(number: u64) -> RunId {
    RunId::new(number, 7)
}

/// Each run ends at the millisecond of its number, and each of its jobs has a reason of `weight` bytes.
async fn write(archive: &Archive, numbers: impl IntoIterator<Item = u64>, jobs: u32, weight: usize) {
    let mut writer = archive.write_runs();
    for number in numbers {
        let hosts = (0..jobs).map(|lane| format!("h{lane:06}").parse().unwrap()).collect();
        let workflow = Workflow::new("all", Step::exec(["true"]));
        let record = RunRecord { id: id(number), workflow, hosts, ..Default::default() };
        writer.add(Record::Run(record.into())).await.unwrap();
        for lane in 0..jobs {
            let mut record = JobRecord::default();
            (record.job.run, record.job.key.lane, record.job.reason) = (id(number), lane, "x".repeat(weight));
            writer.add(Record::Job(record.into())).await.unwrap();
        }
        let mut run = Run::default();
        (run.id, run.finished_at) = (id(number), Some(Timestamp(number as i64)));
        run.state = if number % 2 == 0 { RunState::Succeeded } else { RunState::Failed };
        let progress = Progress { finished: Some(run.clone()), ..Default::default() };
        writer.add(Record::Progress(run.id, progress.into())).await.unwrap();
        writer.end_run(Some(run));
    }
    writer.finish().await.unwrap();
}

async fn write_events(archive: &Archive, numbers: impl IntoIterator<Item = u64>) {
    let event = |seq| {
        let mut event = Event::default();
        (event.seq, event.time) = (seq, Timestamp(seq as i64));
        event
    };
    archive.write_events(&numbers.into_iter().map(event).collect::<Vec<_>>()).await.unwrap();
}

async fn log(archive: &Archive) -> Vec<u64> {
    let mut numbers = Vec::new();
    loop {
        match archive.events_after(numbers.last().copied().unwrap_or(0)).await.unwrap() {
            events if events.is_empty() => return numbers,
            events => numbers.extend(events.iter().map(|event| event.seq)),
        }
    }
}

fn numbers(runs: Result<Vec<Run>>) -> Vec<u64> {
    runs.unwrap().iter().map(|run| run.id.number()).collect()
}

#[tokio::test]
async fn runs_that_cross_from_one_blob_to_the_next_come_back_whole() {
    let (_dir, archive) = open();
    write(&archive, 1..=2, 1000, 10_000).await;
    assert_eq!(archive.blobs.list(RECORDS).await.unwrap().len(), 3);
    for number in 1..=2 {
        let execution = archive.run(number).await.unwrap().unwrap();
        assert_eq!(execution.summary().finished_at, Some(Timestamp(number as i64)));
        assert_eq!(execution.jobs(JobKey::default()).filter(|job| job.reason.len() == 10_000).count(), 1000);
    }
}

#[tokio::test]
async fn segments_that_overlap_or_interleave_list_each_run_once_and_in_order() {
    let (_dir, archive) = open();
    let reader = Archive::new(archive.blobs.clone());
    assert!(reader.run(2).await.unwrap().is_none());
    for batch in [&[1, 3, 4][..], &[3, 4, 5, 6], &[2, 9], &[7]] {
        write(&archive, batch.iter().copied(), 1, 0).await;
    }
    assert_eq!(reader.run(2).await.unwrap().unwrap().record().id, id(2), "a miss lists again");
    assert_eq!(numbers(reader.summaries(&[9, 8, 1, 4]).await), [9, 1, 4]);
    let mut filter = RunFilter::default();
    assert_eq!(numbers(reader.runs(&filter, id(0)..id(99), 99).await), [9, 7, 6, 5, 4, 3, 2, 1]);
    assert_eq!(numbers(reader.runs(&filter, id(0)..id(99), 2).await), [9, 7]);
    assert_eq!(numbers(reader.runs(&filter, id(0)..id(5), 3).await), [4, 3, 2]);
    filter.states = vec![RunState::Succeeded];
    assert_eq!(numbers(reader.runs(&filter, id(0)..id(99), 99).await), [6, 4, 2]);
}

#[tokio::test]
async fn a_search_by_host_passes_over_narrow_runs_and_a_wide_run_answers_from_its_record() {
    let (_dir, archive) = open();
    for (number, hosts) in [(1, 2), (2, 5), (3, 20_000)] {
        write(&archive, [number], hosts, 0).await;
    }
    let [few, none] = ["h000004", "other"].map(|name| name.parse().unwrap());
    let mut filter = RunFilter::default();
    filter.host = Some(Clone::clone(&few));
    assert_eq!(numbers(archive.runs(&filter, id(0)..id(99), 99).await), [3, 2]);
    for (number, host, expected) in
        [(1, &few, Some(false)), (3, &few, Some(true)), (3, &none, Some(false)), (4, &few, None)]
    {
        assert_eq!(archive.has_host(number, host).await.unwrap(), expected, "{number} {host}");
    }
    filter.since = Some(Timestamp(4));
    assert!(numbers(archive.runs(&filter, id(0)..id(99), 99).await).is_empty());
}

#[tokio::test]
async fn events_are_read_once_across_overlaps_and_jumps() {
    let (_dir, archive) = open();
    write_events(&archive, [1, 2, 3, 100, 101]).await;
    assert_eq!(log(&archive).await, [1, 2, 3, 100, 101]);
    write_events(&archive, 2..=5).await;
    assert_eq!(log(&archive).await, [1, 2, 3, 4, 5, 100, 101]);
    assert_eq!(archive.extent().await.unwrap(), Extent { last_run: 0, last_event: 101 });
}

#[tokio::test]
async fn expiry_takes_whole_segments_and_what_a_crash_left() {
    let (_dir, archive) = open();
    for batch in [1..=3, 4..=6] {
        write(&archive, batch.clone(), 1, 0).await;
        write_events(&archive, batch).await;
    }
    let reader = Archive::new(archive.blobs.clone());
    assert!(reader.run(2).await.unwrap().is_some());
    archive.blobs.put(&part_name(1, 0), "loose".into()).await.unwrap();
    archive.expire_events(Timestamp(6), Timestamp(6), u64::MAX).await.unwrap();
    assert_eq!(archive.expire_runs(Timestamp(6)).await.unwrap(), (1..=3).map(id).collect());
    archive.expire_loose_records(Duration::from_secs(3600)).await.unwrap();
    assert_eq!(archive.blobs.list(RECORDS).await.unwrap().len(), 2);
    archive.expire_loose_records(Duration::ZERO).await.unwrap();
    assert_eq!(archive.blobs.list(RECORDS).await.unwrap().len(), 1);
    assert!(reader.run(1).await.unwrap().is_none() && reader.run(4).await.unwrap().is_some());
    assert_eq!(log(&reader).await, [4, 5, 6]);
    assert_eq!(archive.blobs.list(EVENT_INDEXES).await.unwrap().len(), 1);
}

#[tokio::test]
async fn only_segments_that_are_known_to_hold_nothing_of_interest_are_passed_over() {
    let (_dir, archive) = open();
    let mut of_run = Event::default();
    (of_run.seq, of_run.time, of_run.source) = (7, Timestamp(7), "user/ann".into());
    of_run.run.insert(Run::default()).id = id(1);
    write_events(&archive, 1..=3).await;
    write_events(&archive, 4..=6).await;
    archive.write_events(&[of_run]).await.unwrap();
    write_events(&archive, [8, 9, 20]).await;
    let pass = async |seq, filter| Archive::new(archive.blobs.clone()).skip_unmatched(seq, filter).await.unwrap();
    let run = |number| EventFilter { run: Some(id(number)), ..EventFilter::default() };
    assert_eq!([pass(0, run(1)).await, pass(6, run(1)).await, pass(7, run(1)).await], [6, 6, 9]);
    assert_eq!(pass(2, run(2)).await, 9, "the break before 20 is for the reader to see");
    assert_eq!(pass(0, EventFilter { audited: true, ..EventFilter::default() }).await, 6);
    assert_eq!(pass(0, EventFilter { since: Some(Timestamp(6)), ..EventFilter::default() }).await, 3);

    let indexes = archive.blobs.list(EVENT_INDEXES).await.unwrap();
    let cut = archive.blobs.get_range(&indexes[2].name, 0..4).await.unwrap().unwrap();
    archive.blobs.put(&indexes[2].name, cut).await.unwrap();
    assert_eq!(pass(0, run(1)).await, 6);
    archive.blobs.delete(&indexes[1].name).await.unwrap();
    assert_eq!(pass(0, run(1)).await, 3);
}

#[tokio::test]
async fn a_damaged_or_newer_segment_is_named() {
    let (_dir, archive) = open();
    write(&archive, [1], 1, 0).await;
    let only = async |folder| archive.blobs.list(folder).await.unwrap().remove(0).name;
    let failure = async || Archive::new(archive.blobs.clone()).run(1).await.unwrap_err();
    let (part, segment) = (only(RECORDS).await, only(RUNS).await);
    archive.blobs.put(&part, "cut".into()).await.unwrap();
    assert!(matches!(failure().await, ArchiveError::Damaged { name, .. } if name == part));
    archive.blobs.put(&segment, vec![0x08, FORMAT as u8 + 1].into()).await.unwrap();
    assert_eq!(failure().await, ArchiveError::Newer { name: segment, format: FORMAT + 1 });
}
