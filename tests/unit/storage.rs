//! The SQL and the row codec, on SQLite.

use bawaba::{
    error::ErrorKind,
    http::RequestId,
    idempotency::{
        BodyStorage, Fingerprint, Record, RecordId, RecordKey, RecordState, StoredResponse,
    },
    platform::{ObjectRuntime, SqlValue},
    rate_limit::{Counter, WindowCounter},
    storage::{EntryMap, RecordSweep, RecordTable},
    time::{DAY, HOUR, MINUTE, Timestamp},
};

use super::{
    START,
    fake_runtime::{Buffer, FakeRuntime},
};

const MAX_INLINE_COUNTERS: u64 = 128;

fn count_rows(runtime: &FakeRuntime, table: &str) -> u64 {
    match runtime.execute_sql(&format!("SELECT count(*) FROM {table}"), &[]).unwrap()[0][0] {
        SqlValue::Integer(row_count) => row_count,
        _ => panic!("count(*) is not an integer"),
    }
}

fn create_table(runtime: &FakeRuntime) -> RecordTable<'_, FakeRuntime> {
    let table = RecordTable(runtime);
    table.create_tables().unwrap();
    table
}

fn create_response(body: BodyStorage) -> StoredResponse {
    StoredResponse { status: 201, headers: "etag:\"é'\"\n".into(), body }
}

fn create_record(body: BodyStorage, expires_at: Timestamp) -> Record {
    Record {
        key: RecordKey { scope: "key".into(), key: "'; --".into() },
        fingerprint: Fingerprint {
            method: "POST".into(),
            path: "/orders".into(),
            body_hash: "0123".into(),
            multipart_hash: None,
            query_hash: "4567".into(),
            permissions_hash: Some("89ab".into()),
        },
        owner: RequestId(u64::MAX - 1),
        expires_at,
        state: RecordState::Completed(create_response(body)),
    }
}

/// Returns the number of steps of one pass, and the next pass.
fn run_sweep(table: &RecordTable<FakeRuntime>, now: Timestamp) -> (u32, Option<RecordSweep>) {
    let mut sweep = RecordSweep::new(now);
    for step_count in 1..10 {
        match table.sweep(sweep, now).unwrap() {
            Some(next) if next.due_at <= now => sweep = next,
            next => return (step_count, next),
        }
    }
    panic!("the sweep did not end within 9 steps");
}

#[test]
fn a_record_in_each_state_is_read_as_it_was_written() {
    let runtime = FakeRuntime::new();
    let table = create_table(&runtime);
    let create_claim = |is_at_most_once, fallback| RecordState::Claimed {
        held_until: START + MINUTE,
        is_at_most_once,
        fallback,
    };
    let complete = |body| RecordState::Completed(create_response(body));
    for (state, body) in [
        (create_claim(false, None), None),
        (create_claim(true, None), None),
        (create_claim(true, Some(create_response(BodyStorage::Omitted))), None),
        (complete(BodyStorage::Inline), Some(Buffer(vec![0, 255]))),
        (complete(BodyStorage::Inline), Some(Buffer(Vec::new()))),
        (complete(BodyStorage::Parts { length: 16 << 20 }), None),
        (complete(BodyStorage::Omitted), None),
    ] {
        for multipart_hash in [None, Some("89ab".to_owned())] {
            let mut record = create_record(BodyStorage::Inline, START + DAY);
            record.state = state.clone();
            record.fingerprint.multipart_hash = multipart_hash;
            let id = record.key.to_id();
            if let RecordState::Completed(response) = &state {
                let claim = RecordState::Claimed {
                    held_until: START,
                    is_at_most_once: true,
                    fallback: None,
                };
                table
                    .put(id, &Record { state: claim, expires_at: START, ..record.clone() })
                    .unwrap();
                let complete = |owner| {
                    table
                        .complete_claim(id, owner, response, body.clone(), record.expires_at)
                        .unwrap()
                };
                // Only the claim's owner completes it, and only once.
                let other_owner = RequestId(record.owner.0 + 1);
                assert_eq!(
                    [other_owner, record.owner, record.owner].map(complete),
                    [false, true, false]
                );
            } else {
                table.put(id, &record).unwrap();
            }
            assert_eq!(table.get(record.key.to_id()).unwrap(), Some((record, body.clone())));
        }
    }
    assert_eq!(count_rows(&runtime, "records"), 1);
}

#[test]
fn ids_that_are_equal_as_doubles_have_separate_rows_and_parts() {
    let runtime = FakeRuntime::new();
    let table = create_table(&runtime);
    let ids = [RecordId(1 << 62), RecordId((1 << 62) + 1)];
    for id in ids {
        table.put(id, &create_record(BodyStorage::Parts { length: 1 }, START)).unwrap();
        table.put_part(id, 0, Buffer(vec![1])).unwrap();
    }
    table.delete(&ids[1..]).unwrap();
    assert_eq!(ids.map(|id| table.get(id).unwrap().is_some()), [true, false]);
    assert_eq!(ids.map(|id| table.get_part(id, 0, 0, 1).is_ok()), [true, false]);
}

#[test]
fn a_part_is_read_by_byte_range() {
    let (runtime, id) = (FakeRuntime::new(), RecordId(1));
    let table = create_table(&runtime);
    table.put_part(id, 3, Buffer(vec![0, 1, 255, 3, 4])).unwrap();
    assert_eq!(table.get_part(id, 3, 1, 2), Ok((5, Buffer(vec![1, 255]))));
    assert_eq!(table.get_part(id, 3, 4, 100), Ok((5, Buffer(vec![4]))));
    assert_eq!(table.get_part(id, 2, 0, 1).unwrap_err().kind, ErrorKind::ClaimLost);
}

#[test]
fn a_row_of_an_unknown_version_is_neither_read_nor_swept() {
    let runtime = FakeRuntime::new();
    let table = create_table(&runtime);
    table.put(RecordId(1), &create_record(BodyStorage::Omitted, START)).unwrap();
    runtime.execute_sql("UPDATE records SET version = 99", &[]).unwrap();
    assert_eq!(table.get(RecordId(1)).unwrap_err().kind, ErrorKind::Format);
    assert!(run_sweep(&table, START + DAY).1.is_some());
    assert_eq!(count_rows(&runtime, "records"), 1);
}

#[test]
fn a_sweep_deletes_expired_records_in_batches_and_is_next_due_at_the_earliest_expiry() {
    let runtime = FakeRuntime::new();
    let table = create_table(&runtime);
    for index in 0..2500 {
        let expires_at = if index % 1000 == 0 { START + DAY + index * MINUTE } else { START };
        let record = create_record(BodyStorage::Omitted, expires_at);
        table.put(RecordId((1 << 62) + u64::from(index)), &record).unwrap();
    }
    assert_eq!(run_sweep(&table, START), (2, Some(RecordSweep::new(START + DAY))));
    assert_eq!(count_rows(&runtime, "records"), 3);
    assert_eq!(run_sweep(&table, START + 3 * DAY), (1, None));
}

#[test]
fn a_sweep_step_deletes_at_most_32_mib_of_parts() {
    let runtime = FakeRuntime::new();
    let table = create_table(&runtime);
    let record = create_record(BodyStorage::Parts { length: 16 << 20 }, START);
    for id in (0..5).map(RecordId) {
        table.put(id, &record).unwrap();
        table.put_part(id, 0, Buffer(vec![1])).unwrap();
    }
    assert_eq!(run_sweep(&table, START), (3, None));
    assert_eq!(count_rows(&runtime, "parts"), 0);
}

fn create_counter(used: u64, expires_at: Timestamp) -> Counter {
    Counter::Window(WindowCounter::from_count(used, expires_at, None))
}

fn format_key(index: u64) -> String {
    format!("key:{index:04}")
}

/// Each counter's use is its index. The lowest indexes are evicted to `row_count` rows.
fn create_map(runtime: &FakeRuntime, row_count: u64, expires_at: Timestamp) -> EntryMap<Counter> {
    let mut map = EntryMap::default();
    for index in 0..MAX_INLINE_COUNTERS + row_count {
        map.put(format_key(index), create_counter(index, expires_at));
    }
    map.evict_excess(runtime, START).unwrap();
    map
}

fn get_used(map: &EntryMap<Counter>, runtime: &FakeRuntime, index: u64) -> Option<u64> {
    map.get(runtime, &format_key(index)).unwrap().map(|counter| counter.used())
}

#[test]
fn the_least_recently_written_entries_move_to_the_table_and_stay_readable() {
    let runtime = FakeRuntime::new();
    let mut map = create_map(&runtime, 0, START + HOUR);
    assert_eq!(count_rows(&runtime, "sqlite_master"), 0);
    for index in [0, 128, 129] {
        map.put(format_key(index), create_counter(index, START + HOUR));
    }
    map.evict_excess(&runtime, START).unwrap();
    assert_eq!(count_rows(&runtime, "counters"), 2);
    assert_eq!(count_rows(&runtime, "counters WHERE key IN ('key:0001', 'key:0002')"), 2);
    assert!((0..130).all(|index| get_used(&map, &runtime, index) == Some(index)));
    assert_eq!(get_used(&map, &runtime, 130), None);
}

#[test]
fn expired_entries_are_dropped_before_any_is_evicted() {
    let runtime = FakeRuntime::new();
    let map = create_map(&runtime, 5, START);
    assert_eq!((map.get_earliest_expiry(), count_rows(&runtime, "sqlite_master")), (None, 0));
}

#[test]
fn an_inline_entry_shadows_its_row_and_deletes_it_on_expiry() {
    let runtime = FakeRuntime::new();
    let mut map = create_map(&runtime, 1, START + DAY);
    map.put(format_key(0), create_counter(77, START + MINUTE));
    assert_eq!(get_used(&map, &runtime, 0), Some(77));
    map.remove_expired(&runtime, START + MINUTE).unwrap();
    assert_eq!(get_used(&map, &runtime, 0), None);
}

#[test]
fn a_prefix_selects_rows_and_inline_entries_in_key_order() {
    let runtime = FakeRuntime::new();
    let mut map = create_map(&runtime, 15, START + DAY);
    map.put(format_key(13), create_counter(77, START + DAY));
    let scan_used = |map: &EntryMap<Counter>, prefix, after, limit| {
        let entries = map.scan(&runtime, prefix, after, limit).unwrap();
        entries.iter().map(|(_, counter)| counter.used()).collect::<Vec<_>>()
    };
    assert_eq!(scan_used(&map, "key:001", "key:0011", 5), [12, 77, 14, 15, 16]);
    map.remove_prefix(&runtime, "key:001").unwrap();
    assert_eq!(scan_used(&map, "key:", "key:0008", 3), [9, 20, 21]);
}

#[test]
fn expired_rows_are_deleted_in_batches_until_the_map_is_empty() {
    let runtime = FakeRuntime::new();
    let mut map = create_map(&runtime, 2500, START + HOUR);
    for (now, row_count, is_sweeping, earliest_expiry) in [
        (START + MINUTE, 2500, false, Some(START + HOUR)),
        (START + HOUR, 500, true, Some(START + HOUR)),
        (START + HOUR, 0, false, None),
    ] {
        map.remove_expired(&runtime, now).unwrap();
        assert_eq!(count_rows(&runtime, "counters"), row_count);
        assert_eq!((map.is_sweeping(), map.get_earliest_expiry()), (is_sweeping, earliest_expiry));
    }
}
