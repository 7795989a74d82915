//! The tables of one shard of the directory: stores and their usage, overrides, and the audit log.
//!
//! A store's traffic and its usage share a row, so that a publication usually writes one.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::{
    AuditEntry,
    sql::{Row, query_row, query_rows, try_delete_all},
};
use crate::{
    error::{ErrorKind, Result},
    identity::{CallerName, Id},
    platform::{ObjectRuntime, SqlValue},
    rate_limit::{Overrides, TrafficBucket},
    time::{DAY, Duration, Timestamp},
};

const AUDIT_RETENTION: Duration = DAY.saturating_mul(90);
/// Thirteen months, counted from the end of a month that may start on any day.
const USAGE_RETENTION: Duration = DAY.saturating_mul(14 * 31);
/// A month that is still current started at most this long ago.
const MAX_MONTH_AGE: Duration = DAY.saturating_mul(33);

const SWEEP_BATCH_SIZE: u64 = 2000;

/// A shard's row of state: a version that no store's state will have. A release that takes the
/// shard for a store then leaves it alone, where it would delete an object with no state.
const STATE: [u8; 1] = [0x80];
const TABLES: [&str; 3] = ["months", "overrides", "audit"];

/// `published_at` keeps a late publication from replacing a newer one.
const CREATE_TABLES: [&str; 3] = [
    "CREATE TABLE IF NOT EXISTS months (month TEXT, store TEXT, published_at INTEGER, totals TEXT,
       last_seen_at INTEGER, hours TEXT, search_text TEXT, PRIMARY KEY (month, store)) WITHOUT ROWID",
    "CREATE TABLE IF NOT EXISTS overrides (owner TEXT PRIMARY KEY, published_at INTEGER,
       expires_at INTEGER, entry TEXT) WITHOUT ROWID",
    "CREATE TABLE IF NOT EXISTS audit (sort_key TEXT PRIMARY KEY, request_id TEXT UNIQUE,
       store TEXT, expires_at INTEGER, entry TEXT) WITHOUT ROWID",
];

/// The total of each metered rule.
pub type UsageTotals = BTreeMap<String, u64>;

/// One store's month.
#[derive(Serialize, Deserialize)]
pub struct StoreMonth {
    pub month: String,
    pub totals: UsageTotals,
    /// These two are set only in the month of the store's last request.
    pub last_seen_at: Timestamp,
    pub hours: Vec<TrafficBucket>,
}

/// A store's traffic in the last day.
#[derive(Serialize, Deserialize)]
pub struct StoreSummary {
    pub store_id: String,
    pub admitted: u64,
    pub rejected: u64,
    pub last_seen_at: Timestamp,
}

#[derive(Serialize, Deserialize)]
pub struct StoreUsage {
    pub store_id: String,
    pub totals: UsageTotals,
}

#[derive(Serialize, Deserialize)]
pub struct OverridesEntry {
    pub store_id: Id,
    pub caller: Option<CallerName>,
    pub overrides: Overrides,
}

/// One page of a shard: the rows whose sort keys follow `after`.
#[derive(Clone, Serialize, Deserialize)]
pub struct PageRequest {
    pub after: String,
    pub limit: u64,
}

/// Rows with their sort keys, in ascending order.
pub type Page<T> = Vec<(String, T)>;

pub struct DirectoryTables<'a, R>(pub &'a R);

impl<'a, R: ObjectRuntime> DirectoryTables<'a, R> {
    /// Fails if the object's state is not a shard's of this version.
    pub fn open(runtime: &'a R) -> Result<Self> {
        let tables = Self(runtime);
        match runtime.load_state()? {
            None if tables.exist()? => runtime.save_state(&STATE)?,
            Some(state) if state != STATE => {
                return Err(ErrorKind::Format
                    .with_message("a directory shard has state of an unknown version"));
            }
            _ => {}
        }
        Ok(tables)
    }

    pub fn exist(&self) -> Result<bool> {
        Ok(query_row(self.0, "SELECT 1 FROM sqlite_master WHERE name = 'audit'", &[])?.is_some())
    }

    pub fn create(&self) -> Result<()> {
        self.0.save_state(&STATE)?;
        CREATE_TABLES.iter().try_for_each(|statement| self.execute(statement, &[]))
    }

    /// Ignores a publication if the shard has a later one of that store. `months` are in order.
    pub fn put_months(
        &self,
        store_id: &Id,
        months: &[StoreMonth],
        published_at: Timestamp,
    ) -> Result<()> {
        // A publication always dates its last month. A later one's is among these, or has just begun.
        let now = self.0.now();
        let current_months =
            [now.get_month_bounds(1).start - DAY, now].map(Timestamp::to_year_month);
        let names: Vec<_> =
            months.iter().map(|month| &month.month).chain(&current_months).collect();
        let statement = "SELECT 1 FROM months
            WHERE month IN (SELECT value FROM json_each(?)) AND store = ? AND published_at > ? LIMIT 1";
        let parameters = [to_json(&names), store_id.as_str().into(), published_at.into()];
        if query_row(self.0, statement, &parameters)?.is_some() {
            return Ok(());
        }
        let mut months = months.iter().peekable();
        while let Some(month) = months.next() {
            self.put_month(store_id, month, published_at, months.peek().is_none())?;
        }
        Ok(())
    }

    /// Writes no row for an earlier month that has not changed.
    fn put_month(
        &self,
        store_id: &Id,
        month: &StoreMonth,
        published_at: Timestamp,
        is_last: bool,
    ) -> Result<()> {
        let statement =
            "INSERT INTO months VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7) ON CONFLICT DO UPDATE
            SET (published_at, totals, last_seen_at, hours) = (?3, ?4, ?5, ?6)
            WHERE ?8 OR (totals, last_seen_at, hours) != (?4, ?5, ?6)";
        self.execute(
            statement,
            &[
                month.month.as_str().into(),
                store_id.as_str().into(),
                published_at.into(),
                to_json(&month.totals),
                month.last_seen_at.into(),
                to_json(&month.hours),
                Id::decode(store_id.as_str()).to_lowercase().into(),
                u64::from(is_last).into(),
            ],
        )
    }

    /// Overrides that were cleared stay as an expired row until the next sweep.
    pub fn put_overrides(&self, entry: &OverridesEntry, published_at: Timestamp) -> Result<()> {
        let statement = "INSERT INTO overrides VALUES (?1, ?2, ?3, ?4) ON CONFLICT DO UPDATE
            SET (published_at, expires_at, entry) = (?2, ?3, ?4) WHERE published_at <= ?2";
        let owner =
            format!("{} {}", entry.store_id, entry.caller.as_ref().map_or("", |name| &name.0));
        self.execute(
            statement,
            &[
                owner.into(),
                published_at.into(),
                entry.overrides.expires_at().into(),
                to_json(entry),
            ],
        )
    }

    /// Entries sort latest first, and by arrival within a millisecond.
    pub fn add_audit_entry(&self, store_id: &Id, entry: &AuditEntry) -> Result<()> {
        let statement = "INSERT OR IGNORE INTO audit VALUES (printf('%s %06d %s', ?1,
            999999 - (SELECT count(*) FROM audit WHERE sort_key > ?1 AND sort_key < ?1 || '!'), ?2),
            ?2, ?3, ?4, ?5)";
        self.execute(
            statement,
            &[
                format!("{:016}", Timestamp::NEVER.as_millis() - entry.at.as_millis()).into(),
                entry.author.request_id.to_string().into(),
                store_id.as_str().into(),
                (entry.at + AUDIT_RETENTION).into(),
                to_json(&(store_id, entry)),
            ],
        )
    }

    /// The stores that were active in the last day, most rejected first.
    pub fn list_stores(
        &self,
        search: &str,
        page: &PageRequest,
        now: Timestamp,
    ) -> Result<Page<StoreSummary>> {
        let statement = "WITH
            latest AS (SELECT store, max(last_seen_at) AS seen_at, hours FROM months
              WHERE month >= ?3 AND last_seen_at > ?4 AND instr(search_text, ?5) GROUP BY store),
            totals AS (SELECT store, seen_at, coalesce(sum(value ->> 'admitted'), 0) AS admitted,
                coalesce(sum(value ->> 'rejected'), 0) AS rejected
              FROM latest LEFT JOIN json_each(hours) ON value ->> 'starts_at' > ?4 GROUP BY store)
            SELECT printf('%015d %s', 999999999999999 - rejected, store) AS sort_key,
              store, admitted, rejected, seen_at
            FROM totals WHERE sort_key > ?1 ORDER BY sort_key LIMIT ?2";
        let filters = [
            (now - DAY - MAX_MONTH_AGE).to_year_month().into(),
            (now - DAY).into(),
            search.to_lowercase().into(),
        ];
        self.query_page(statement, page, filters, |row| {
            Ok(StoreSummary {
                store_id: row.read_text()?,
                admitted: row.read_integer()?,
                rejected: row.read_integer()?,
                last_seen_at: row.read_timestamp()?,
            })
        })
    }

    pub fn list_usage(&self, month: &str, page: &PageRequest) -> Result<Page<StoreUsage>> {
        let statement = "SELECT store, store, totals FROM months
            WHERE month = ?3 AND store > ?1 AND totals != '{}' ORDER BY store LIMIT ?2";
        self.query_page(statement, page, [month.into()], |row| {
            Ok(StoreUsage { store_id: row.read_text()?, totals: read_json(row)? })
        })
    }

    /// The rules that have a total in `month`, which may have left the policy since.
    pub fn list_metered_rules(&self, month: &str, page: &PageRequest) -> Result<Page<()>> {
        let statement = "SELECT DISTINCT key FROM months, json_each(totals)
            WHERE month = ?3 AND key > ?1 ORDER BY key LIMIT ?2";
        self.query_page(statement, page, [month.into()], |_| Ok(()))
    }

    pub fn list_overrides(
        &self,
        page: &PageRequest,
        now: Timestamp,
    ) -> Result<Page<OverridesEntry>> {
        let statement = "SELECT owner, entry FROM overrides WHERE owner > ?1 AND expires_at > ?3 ORDER BY owner LIMIT ?2";
        self.query_page(statement, page, [now.into()], read_json)
    }

    pub fn list_audit(
        &self,
        store_id: Option<&Id>,
        page: &PageRequest,
        now: Timestamp,
    ) -> Result<Page<(Id, AuditEntry)>> {
        let statement = "SELECT sort_key, entry FROM audit
            WHERE sort_key > ?1 AND expires_at > ?3 AND ?4 IN ('', store) ORDER BY sort_key LIMIT ?2";
        self.query_page(
            statement,
            page,
            [now.into(), store_id.map_or("", Id::as_str).into()],
            read_json,
        )
    }

    /// Deletes one batch of expired rows from each table. Returns whether there may be more.
    pub fn sweep(&self, now: Timestamp) -> Result<bool> {
        let mut has_more = false;
        for (table, key, condition, cutoff) in [
            (
                "months",
                "month, store",
                "month < ?1",
                (now - USAGE_RETENTION).to_year_month().into(),
            ),
            ("overrides", "owner", "max(expires_at, published_at) < ?1", (now - DAY).into()),
            ("audit", "sort_key", "expires_at <= ?1", now.into()),
        ] {
            let statement = format!(
                "DELETE FROM {table} WHERE ({key}) IN (SELECT {key} FROM {table} WHERE {condition} LIMIT ?2) RETURNING 1"
            );
            let deleted = query_rows(self.0, &statement, &[cutoff, SWEEP_BATCH_SIZE.into()])?;
            has_more |= deleted.len() as u64 == SWEEP_BATCH_SIZE;
        }
        Ok(has_more)
    }

    /// Deletes the storage if no row is left. Returns whether it did.
    pub fn delete_if_empty(&self) -> Result<bool> {
        let statement = "SELECT 1 FROM months UNION ALL SELECT 1 FROM overrides UNION ALL SELECT 1 FROM audit LIMIT 1";
        let has_rows = self.exist()? && query_row(self.0, statement, &[])?.is_some();
        Ok(!has_rows && try_delete_all(self.0, &TABLES)?)
    }

    fn execute(&self, statement: &str, parameters: &[SqlValue<R::Bytes>]) -> Result<()> {
        self.0.execute_sql(statement, parameters).map(drop)
    }

    /// `statement` takes the page as ?1 and ?2, then `filters`, and selects the sort key first.
    fn query_page<T, const N: usize>(
        &self,
        statement: &str,
        page: &PageRequest,
        filters: [SqlValue<R::Bytes>; N],
        read_item: impl Fn(&mut Row<R::Bytes>) -> Result<T>,
    ) -> Result<Page<T>> {
        if !self.exist()? {
            return Ok(Vec::new());
        }
        let parameters: Vec<_> =
            [page.after.as_str().into(), page.limit.into()].into_iter().chain(filters).collect();
        let rows = query_rows(self.0, statement, &parameters)?;
        rows.into_iter().map(|mut row| Ok((row.read_text()?, read_item(&mut row)?))).collect()
    }
}

fn to_json<B>(value: &impl Serialize) -> SqlValue<B> {
    serde_json::to_string(value).unwrap_or_default().into()
}

fn read_json<T: DeserializeOwned, B>(row: &mut Row<B>) -> Result<T> {
    serde_json::from_str(&row.read_text()?)
        .map_err(|_| ErrorKind::Format.with_message("a row of the directory is malformed"))
}
