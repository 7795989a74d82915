//! The tables of an Install object: one row for each record, and the parts of large bodies.

use serde::{Deserialize, Serialize};

use super::{
    CLEANUP_INTERVAL,
    sql::{Row, query_row, query_rows},
};
use crate::{
    error::{ErrorKind, Result},
    http::RequestId,
    idempotency::{
        BodyStorage, Fingerprint, Record, RecordId, RecordKey, RecordState, StoredResponse,
    },
    platform::{ObjectRuntime, SqlValue},
    time::Timestamp,
};

/// The version of a row. It is independent of the state's.
const ROW_VERSION: u64 = 1;

/// One alarm scans this many rows and deletes this many bytes of parts.
const SWEEP_ROW_COUNT: u64 = 2000;
const SWEEP_BYTES: u64 = 32 << 20;

/// One search scans this many rows, and returns this many.
const SEARCH_ROW_COUNT: u64 = 50_000;
const SEARCH_RESULT_COUNT: u64 = 100;

/// The columns that the sweep reads come first, so that it never has to page in a body.
const CREATE_RECORDS: &str = "CREATE TABLE IF NOT EXISTS records (
  id INTEGER PRIMARY KEY, version INTEGER, expires_at INTEGER, parts_length INTEGER,
  state TEXT, held_until INTEGER, owner TEXT, key_id TEXT, key TEXT,
  method TEXT, path TEXT, body_hash TEXT, query_hash TEXT, status INTEGER, headers TEXT, body BLOB)";

const CREATE_PARTS: &str = "CREATE TABLE IF NOT EXISTS parts (
  record INTEGER, number INTEGER, bytes BLOB, PRIMARY KEY (record, number))";

/// In the order of [`decode_record`].
macro_rules! record_columns {
    () => {
        "version, expires_at, parts_length, state, held_until, owner, key_id, key, method, path, \
         body_hash, query_hash, status, headers"
    };
}

/// The progress of one pass over the records in search of expired ones. It is stored.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RecordSweep {
    pub due_at: Timestamp,
    next_id: RecordId,
    /// The earliest expiry among the records that the pass has kept.
    earliest_expiry: Option<Timestamp>,
}

impl RecordSweep {
    pub fn new(due_at: Timestamp) -> Self {
        Self { due_at, ..Self::default() }
    }
}

pub struct RecordTable<'a, R>(pub &'a R);

/// An ID has more bits than a JavaScript number. SQLite converts the text back to an integer.
impl<B> From<RecordId> for SqlValue<B> {
    fn from(id: RecordId) -> Self {
        Self::Text(id.0.to_string())
    }
}

impl<R: ObjectRuntime> RecordTable<'_, R> {
    fn execute(&self, statement: &str, parameters: &[SqlValue<R::Bytes>]) -> Result<()> {
        self.0.execute_sql(statement, parameters).map(drop)
    }

    pub fn create_tables(&self) -> Result<()> {
        self.execute(CREATE_RECORDS, &[])?;
        self.execute(CREATE_PARTS, &[])
    }

    pub fn drop_tables(&self) -> Result<()> {
        self.execute("DROP TABLE IF EXISTS records", &[])?;
        self.execute("DROP TABLE IF EXISTS parts", &[])
    }

    pub fn is_empty(&self) -> Result<bool> {
        Ok(query_row(self.0, "SELECT 1 FROM records LIMIT 1", &[])?.is_none())
    }

    /// Returns the record with its body, if that is inline.
    pub fn get(&self, id: RecordId) -> Result<Option<(Record, Option<R::Bytes>)>> {
        let statement = concat!("SELECT ", record_columns!(), ", body FROM records WHERE id = ?");
        let Some(mut row) = query_row(self.0, statement, &[id.into()])? else { return Ok(None) };
        Ok(Some((decode_record(&mut row)?, row.read_optional_blob())))
    }

    pub fn put(&self, id: RecordId, record: &Record) -> Result<()> {
        let (state, held_until, response) = match &record.state {
            RecordState::Claimed { held_until, is_at_most_once, fallback } => {
                let state = if *is_at_most_once { "claimed_once" } else { "claimed" };
                (state, *held_until, fallback.as_ref())
            }
            RecordState::Completed(response) => {
                (get_completed_state(response), Timestamp::EPOCH, Some(response))
            }
        };
        let fingerprint = &record.fingerprint;
        let statement = concat!(
            "INSERT OR REPLACE INTO records (",
            record_columns!(),
            ", id) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)"
        );
        let parameters = [
            ROW_VERSION.into(),
            record.expires_at.into(),
            response.map_or(0, get_parts_length).into(),
            state.into(),
            held_until.into(),
            record.owner.to_string().into(),
            record.key.scope.as_str().into(),
            record.key.key.as_str().into(),
            fingerprint.method.as_str().into(),
            fingerprint.path.as_str().into(),
            join_hashes(fingerprint).into(),
            fingerprint.query_hash.as_str().into(),
            response.map_or(0, |response| u64::from(response.status)).into(),
            response.map_or("", |response| &response.headers).into(),
            id.into(),
        ];
        self.execute(statement, &parameters)
    }

    /// Replaces the claim of `owner` with its response. Returns whether there was such a claim.
    pub fn complete_claim(
        &self,
        id: RecordId,
        owner: RequestId,
        response: &StoredResponse,
        body: Option<R::Bytes>,
        expires_at: Timestamp,
    ) -> Result<bool> {
        let statement = "UPDATE records SET held_until = 0, expires_at = ?, parts_length = ?, \
                         state = ?, status = ?, headers = ?, body = ? WHERE id = ? AND version = ? \
                         AND owner = ? AND state IN ('claimed', 'claimed_once') RETURNING 1";
        let parameters = [
            expires_at.into(),
            get_parts_length(response).into(),
            get_completed_state(response).into(),
            u64::from(response.status).into(),
            response.headers.as_str().into(),
            body.map_or(SqlValue::Null, SqlValue::Blob),
            id.into(),
            ROW_VERSION.into(),
            owner.to_string().into(),
        ];
        Ok(query_row(self.0, statement, &parameters)?.is_some())
    }

    /// Scans from `first_id` for the records that have `key`, if given, and that are claims, if
    /// `claims_only`. Returns them, and where to continue if the scan has not ended.
    pub fn search(
        &self,
        key: Option<&str>,
        claims_only: bool,
        first_id: RecordId,
    ) -> Result<(Vec<Record>, Option<RecordId>)> {
        let statement =
            "SELECT CAST(id AS TEXT) FROM records WHERE id >= ? ORDER BY id LIMIT 1 OFFSET ?";
        let end_row = query_row(self.0, statement, &[first_id.into(), SEARCH_ROW_COUNT.into()])?;
        let mut next_id = end_row.map(|mut row| read_id(&mut row)).transpose()?;
        let statement = concat!(
            "SELECT CAST(id AS TEXT), ",
            record_columns!(),
            " FROM records WHERE id BETWEEN ?1 AND ?2 AND version = ?3 AND (?4 IS NULL OR key = ?4) \
             AND (NOT ?5 OR state LIKE 'claimed%') ORDER BY id LIMIT ?6"
        );
        let parameters = [
            first_id.into(),
            RecordId(next_id.map_or(i64::MAX as u64, |id| id.0 - 1)).into(),
            ROW_VERSION.into(),
            key.map_or(SqlValue::Null, SqlValue::from),
            u64::from(claims_only).into(),
            (SEARCH_RESULT_COUNT + 1).into(),
        ];
        let mut records = Vec::new();
        for mut row in query_rows(self.0, statement, &parameters)? {
            let id = read_id(&mut row)?;
            if records.len() as u64 == SEARCH_RESULT_COUNT {
                next_id = Some(id);
                break;
            }
            records.push(decode_record(&mut row)?);
        }
        Ok((records, next_id))
    }

    /// Deletes the records with their parts.
    pub fn delete(&self, ids: &[RecordId]) -> Result<()> {
        let ids = [serde_json::to_string(ids).unwrap_or_default().into()];
        self.execute("DELETE FROM records WHERE id IN (SELECT value FROM json_each(?))", &ids)?;
        self.execute("DELETE FROM parts WHERE record IN (SELECT value FROM json_each(?))", &ids)
    }

    pub fn put_part(&self, id: RecordId, index: u32, part: R::Bytes) -> Result<()> {
        let parameters = [id.into(), u64::from(index).into(), SqlValue::Blob(part)];
        self.execute("INSERT OR REPLACE INTO parts VALUES (?, ?, ?)", &parameters)
    }

    /// Returns the part's whole length, and up to `max_bytes` of it from `offset`.
    pub fn get_part(
        &self,
        id: RecordId,
        index: u32,
        offset: u64,
        max_bytes: u64,
    ) -> Result<(u64, R::Bytes)> {
        let statement =
            "SELECT length(bytes), substr(bytes, ?, ?) FROM parts WHERE record = ? AND number = ?";
        let parameters =
            [(offset + 1).into(), max_bytes.into(), id.into(), u64::from(index).into()];
        let part = query_row(self.0, statement, &parameters)?
            .and_then(|mut row| row.read_optional_integer().zip(row.read_optional_blob()));
        part.ok_or_else(|| {
            ErrorKind::ClaimLost.with_message(format!("stored part {index} is missing"))
        })
    }

    /// Takes one bounded step of `sweep`. Returns the next, or `None` if no record is left.
    ///
    /// An index by expiry would double the rows written. Reading a row costs a thousandth as much.
    pub fn sweep(&self, mut sweep: RecordSweep, now: Timestamp) -> Result<Option<RecordSweep>> {
        let statement = "SELECT CAST(id AS TEXT), version, expires_at, parts_length FROM records \
                         WHERE id >= ? ORDER BY id LIMIT ?";
        let rows = query_rows(self.0, statement, &[sweep.next_id.into(), SWEEP_ROW_COUNT.into()])?;
        let is_last_batch = (rows.len() as u64) < SWEEP_ROW_COUNT;
        let (mut expired_ids, mut expired_bytes) = (Vec::new(), 0);
        for mut row in rows {
            if expired_bytes >= SWEEP_BYTES {
                break;
            }
            let id = read_id(&mut row)?;
            sweep.next_id = RecordId(id.0 + 1);
            if row.read_optional_integer() != Some(ROW_VERSION) {
                continue;
            }
            let expires_at = row.read_timestamp()?;
            if expires_at <= now {
                expired_ids.push(id);
                expired_bytes += row.read_integer()?;
            } else {
                sweep.earliest_expiry = sweep.earliest_expiry.into_iter().chain([expires_at]).min();
            }
        }
        self.delete(&expired_ids)?;

        if !is_last_batch || expired_bytes >= SWEEP_BYTES {
            return Ok(Some(sweep));
        }
        let has_records = !self.is_empty()?;
        let due_at = sweep.earliest_expiry.unwrap_or_default().max(now + CLEANUP_INTERVAL);
        Ok(has_records.then(|| RecordSweep::new(due_at)))
    }
}

/// The column `body_hash`: that hash and the optional ones, by position and separated by spaces.
fn join_hashes(fingerprint: &Fingerprint) -> String {
    let [multipart, permissions] = [&fingerprint.multipart_hash, &fingerprint.permissions_hash]
        .map(|hash| hash.as_deref().unwrap_or_default());
    [&fingerprint.body_hash, multipart, permissions].join(" ").trim_end().to_owned()
}

fn get_completed_state(response: &StoredResponse) -> &'static str {
    match response.body {
        BodyStorage::Inline => "inline",
        BodyStorage::Parts { .. } => "parts",
        BodyStorage::Omitted => "omitted",
    }
}

fn get_parts_length(response: &StoredResponse) -> u64 {
    if let BodyStorage::Parts { length } = response.body { length } else { 0 }
}

fn read_id<B>(row: &mut Row<B>) -> Result<RecordId> {
    Ok(RecordId(row.read_text()?.parse().unwrap_or_default()))
}

fn decode_record<B>(row: &mut Row<B>) -> Result<Record> {
    let to_error =
        |problem: String| ErrorKind::Format.with_message(format!("a record has {problem}"));
    let version = row.read_integer()?;
    if version != ROW_VERSION {
        return Err(to_error(format!("version {version}, and this release reads {ROW_VERSION}")));
    }
    let expires_at = row.read_timestamp()?;
    let parts_length = row.read_integer()?;
    let state_name = row.read_text()?;
    let held_until = row.read_timestamp()?;
    let owner = u64::from_str_radix(&row.read_text()?, 16)
        .map_err(|error| to_error(format!("a malformed owner: {error}")))?;
    let key = RecordKey { scope: row.read_text()?, key: row.read_text()? };
    let (method, path, hashes) = (row.read_text()?, row.read_text()?, row.read_text()?);
    let mut hashes = hashes.split(' ');
    let mut read_hash = || hashes.next().filter(|hash| !hash.is_empty()).map(str::to_owned);
    let fingerprint = Fingerprint {
        method,
        path,
        body_hash: read_hash().unwrap_or_default(),
        multipart_hash: read_hash(),
        permissions_hash: read_hash(),
        query_hash: row.read_text()?,
    };
    let (status, headers) = (row.read_integer()? as u16, row.read_text()?);
    let to_response = |body| StoredResponse { status, headers, body };
    let state = match state_name.as_str() {
        "claimed" | "claimed_once" => RecordState::Claimed {
            held_until,
            is_at_most_once: state_name == "claimed_once",
            fallback: (status != 0).then(|| to_response(BodyStorage::Omitted)),
        },
        "inline" => RecordState::Completed(to_response(BodyStorage::Inline)),
        "parts" => RecordState::Completed(to_response(BodyStorage::Parts { length: parts_length })),
        "omitted" => RecordState::Completed(to_response(BodyStorage::Omitted)),
        _ => return Err(to_error(format!("the unknown state {state_name:?}"))),
    };
    Ok(Record { key, fingerprint, owner: RequestId(owner), expires_at, state })
}
