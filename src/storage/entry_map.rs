//! A map whose most recently written entries are in the object's row of state, and the rest in a
//! table. A request thus usually writes one row, however many entries it changes or the map holds.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::{
    encoding::{decode_versioned, encode_versioned},
    sql::{Row, query_row, query_rows},
};
use crate::{
    error::Result,
    platform::{Bytes, ObjectRuntime, SqlValue},
    time::Timestamp,
};

/// The version of a row's value. It is independent of the state's, and [`read_value`] must go on
/// reading each earlier one.
const ROW_VERSION: u8 = 1;

/// The most rows that one alarm deletes, so that requests are served in between.
const SWEEP_BATCH_SIZE: u64 = 2000;

pub trait Entry: Clone + Serialize + DeserializeOwned {
    const TABLE: &str;
    const MAX_INLINE_COUNT: usize;

    fn expires_at(&self) -> Timestamp;

    /// Called before the entry moves to the table.
    fn prepare_for_eviction(&mut self) {}
}

/// An inline entry shadows any row with its key.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct EntryMap<V> {
    inline: BTreeMap<String, InlineEntry<V>>,
    write_count: u64,
    /// Set while the table exists.
    sweep: Option<TableSweep>,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct InlineEntry<V> {
    value: V,
    /// The map's `write_count` when this was last written.
    sequence: u64,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct TableSweep {
    /// No row expires earlier.
    earliest_expiry: Timestamp,
    /// The last key that the current pass deleted. Empty between passes.
    cursor: String,
}

impl<V> Default for EntryMap<V> {
    fn default() -> Self {
        Self { inline: BTreeMap::new(), write_count: 0, sweep: None }
    }
}

impl<V: Entry> EntryMap<V> {
    /// The entry may have expired.
    pub fn get(&self, runtime: &impl ObjectRuntime, key: &str) -> Result<Option<V>> {
        if let Some(entry) = self.inline.get(key) {
            return Ok(Some(entry.value.clone()));
        }
        if self.sweep.is_none() {
            return Ok(None);
        }
        let statement = format!("SELECT value FROM {} WHERE key = ?", V::TABLE);
        query_row(runtime, &statement, &[key.into()])?
            .map(|mut row| read_value(&mut row))
            .transpose()
    }

    /// The change is durable once the state has been saved.
    pub fn put(&mut self, key: String, value: V) {
        self.write_count += 1;
        self.inline.insert(key, InlineEntry { value, sequence: self.write_count });
    }

    pub fn inline_values_mut(&mut self) -> impl Iterator<Item = &mut V> {
        self.inline.values_mut().map(|entry| &mut entry.value)
    }

    /// Up to `limit` entries, in key order, whose keys start with `prefix` and follow `after`.
    pub fn scan(
        &self,
        runtime: &impl ObjectRuntime,
        prefix: &str,
        after: &str,
        limit: usize,
    ) -> Result<Vec<(String, V)>> {
        let mut entries = BTreeMap::new();
        if self.sweep.is_some() {
            let statement = format!(
                "SELECT key, value FROM {} WHERE key > ?1 AND key >= ?2 AND key < ?2 || char(127) \
                 ORDER BY key LIMIT ?3",
                V::TABLE
            );
            let parameters = [after.into(), prefix.into(), (limit as u64).into()];
            for mut row in query_rows(runtime, &statement, &parameters)? {
                entries.insert(row.read_text()?, read_value(&mut row)?);
            }
        }
        let inline =
            self.inline.iter().filter(|(key, _)| key.starts_with(prefix) && ***key > *after);
        entries.extend(inline.map(|(key, entry)| (key.clone(), entry.value.clone())));
        Ok(entries.into_iter().take(limit).collect())
    }

    pub fn remove_prefix(&mut self, runtime: &impl ObjectRuntime, prefix: &str) -> Result<()> {
        if self.sweep.is_some() {
            let statement =
                format!("DELETE FROM {} WHERE key >= ?1 AND key < ?1 || char(127)", V::TABLE);
            runtime.execute_sql(&statement, &[prefix.into()])?;
        }
        self.inline.retain(|key, _| !key.starts_with(prefix));
        Ok(())
    }

    /// Makes room in the row of state: first by dropping expired entries, then by moving the least
    /// recently written to the table.
    pub fn evict_excess(&mut self, runtime: &impl ObjectRuntime, now: Timestamp) -> Result<()> {
        if self.inline.len() > V::MAX_INLINE_COUNT {
            self.remove_expired_inline(runtime, now)?;
        }
        let excess_count = self.inline.len().saturating_sub(V::MAX_INLINE_COUNT);
        let Some(last_index) = excess_count.checked_sub(1) else { return Ok(()) };
        let mut sequences: Vec<_> = self.inline.values().map(|entry| entry.sequence).collect();
        let (_, &mut cutoff, _) = sequences.select_nth_unstable(last_index);
        let evicted: Vec<_> =
            self.inline.extract_if(.., |_, entry| entry.sequence <= cutoff).collect();
        evicted.into_iter().try_for_each(|(key, entry)| self.write_row(runtime, key, entry.value))
    }

    fn write_row(&mut self, runtime: &impl ObjectRuntime, key: String, mut value: V) -> Result<()> {
        let table = V::TABLE;
        if self.sweep.is_none() {
            let columns = "key TEXT PRIMARY KEY, expires_at INTEGER, value BLOB";
            let statement = format!("CREATE TABLE IF NOT EXISTS {table} ({columns}) WITHOUT ROWID");
            runtime.execute_sql(&statement, &[])?;
        }
        let expires_at = value.expires_at();
        let new_sweep = TableSweep { earliest_expiry: expires_at, cursor: String::new() };
        let sweep = self.sweep.get_or_insert(new_sweep);
        sweep.earliest_expiry = sweep.earliest_expiry.min(expires_at);

        value.prepare_for_eviction();
        let blob = SqlValue::Blob(Bytes::from_slice(&encode_versioned(ROW_VERSION, &value)?));
        let statement = format!("INSERT OR REPLACE INTO {table} VALUES (?, ?, ?)");
        runtime.execute_sql(&statement, &[key.into(), expires_at.into(), blob]).map(drop)
    }

    fn remove_expired_inline(
        &mut self,
        runtime: &impl ObjectRuntime,
        now: Timestamp,
    ) -> Result<()> {
        let expired = self.inline.extract_if(.., |_, entry| entry.value.expires_at() <= now);
        for (key, _) in expired {
            // The row that the entry shadowed must not reappear.
            if self.sweep.is_some() {
                let statement = format!("DELETE FROM {} WHERE key = ?", V::TABLE);
                runtime.execute_sql(&statement, &[key.into()])?;
            }
        }
        Ok(())
    }

    /// Deletes the expired inline entries, and one batch of expired rows.
    pub fn remove_expired(&mut self, runtime: &impl ObjectRuntime, now: Timestamp) -> Result<()> {
        self.remove_expired_inline(runtime, now)?;
        let Some(sweep) = self.sweep.as_mut().filter(|sweep| sweep.earliest_expiry <= now) else {
            return Ok(());
        };
        let table = V::TABLE;
        let statement = format!(
            "DELETE FROM {table} WHERE key IN (SELECT key FROM {table} \
             WHERE key > ? AND expires_at <= ? ORDER BY key LIMIT ?) RETURNING key"
        );
        let cursor = std::mem::take(&mut sweep.cursor);
        let deleted =
            query_rows(runtime, &statement, &[cursor.into(), now.into(), SWEEP_BATCH_SIZE.into()])?;
        if deleted.len() as u64 == SWEEP_BATCH_SIZE {
            let keys = deleted.into_iter().filter_map(|mut row| row.read_text().ok());
            sweep.cursor = keys.max().unwrap_or_default();
            return Ok(());
        }
        let earliest = query_row(runtime, &format!("SELECT min(expires_at) FROM {table}"), &[])?;
        match earliest.and_then(|mut row| row.read_optional_integer()) {
            Some(millis) => sweep.earliest_expiry = Timestamp::from_millis(millis),
            // The empty table goes with the object's other storage, or is used again.
            None => self.sweep = None,
        }
        Ok(())
    }

    /// Whether [`Self::remove_expired`] has another batch to delete.
    pub fn is_sweeping(&self) -> bool {
        self.sweep.as_ref().is_some_and(|sweep| !sweep.cursor.is_empty())
    }

    /// `None` if the map is empty.
    pub fn get_earliest_expiry(&self) -> Option<Timestamp> {
        let inline = self.inline.values().map(|entry| entry.value.expires_at());
        inline.chain(self.sweep.as_ref().map(|sweep| sweep.earliest_expiry)).min()
    }
}

fn read_value<V: Entry, B: Bytes>(row: &mut Row<B>) -> Result<V> {
    decode_versioned(
        ROW_VERSION,
        &row.read_optional_blob().map(|blob| blob.to_vec()).unwrap_or_default(),
    )
}
