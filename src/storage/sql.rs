//! Conversions to and from SQL values. Every value is bound; none is spliced into a statement.

use crate::{
    error::{Error, ErrorKind, Result},
    platform::{ObjectRuntime, SqlValue},
    time::Timestamp,
};

const RUNTIME_TABLE_PREFIXES: [&str; 3] = ["sqlite_", "_cf_", "__miniflare_"];

impl<B> From<u64> for SqlValue<B> {
    fn from(number: u64) -> Self {
        Self::Integer(number)
    }
}

impl<B> From<Timestamp> for SqlValue<B> {
    fn from(timestamp: Timestamp) -> Self {
        Self::Integer(timestamp.as_millis())
    }
}

impl<B> From<String> for SqlValue<B> {
    fn from(text: String) -> Self {
        Self::Text(text)
    }
}

impl<B> From<&str> for SqlValue<B> {
    fn from(text: &str) -> Self {
        Self::Text(text.to_owned())
    }
}

/// Reads a row's columns from left to right.
pub struct Row<B>(std::vec::IntoIter<SqlValue<B>>);

impl<B> Row<B> {
    pub fn read_integer(&mut self) -> Result<u64> {
        self.read_optional_integer().ok_or_else(|| to_type_error("an integer"))
    }

    pub fn read_optional_integer(&mut self) -> Option<u64> {
        match self.0.next()? {
            SqlValue::Integer(number) => Some(number),
            _ => None,
        }
    }

    pub fn read_timestamp(&mut self) -> Result<Timestamp> {
        self.read_integer().map(Timestamp::from_millis)
    }

    pub fn read_text(&mut self) -> Result<String> {
        match self.0.next() {
            Some(SqlValue::Text(text)) => Ok(text),
            _ => Err(to_type_error("text")),
        }
    }

    pub fn read_optional_blob(&mut self) -> Option<B> {
        match self.0.next()? {
            SqlValue::Blob(bytes) => Some(bytes),
            _ => None,
        }
    }
}

fn to_type_error(expected: &str) -> Error {
    ErrorKind::Format.with_message(format!("a stored column is not {expected}"))
}

pub fn query_rows<R: ObjectRuntime>(
    runtime: &R,
    statement: &str,
    parameters: &[SqlValue<R::Bytes>],
) -> Result<Vec<Row<R::Bytes>>> {
    let rows = runtime.execute_sql(statement, parameters)?;
    Ok(rows.into_iter().map(|columns| Row(columns.into_iter())).collect())
}

pub fn query_row<R: ObjectRuntime>(
    runtime: &R,
    statement: &str,
    parameters: &[SqlValue<R::Bytes>],
) -> Result<Option<Row<R::Bytes>>> {
    Ok(query_rows(runtime, statement, parameters)?.pop())
}

/// Deletes the object's storage, unless it has a table beside `own_tables` and the runtime's, which
/// another release or the operator has made. Returns whether it did.
pub fn try_delete_all(runtime: &impl ObjectRuntime, own_tables: &[&str]) -> Result<bool> {
    let statement = "SELECT name FROM sqlite_master WHERE type = 'table'";
    for mut row in query_rows(runtime, statement, &[])? {
        let name = row.read_text()?;
        let is_internal = RUNTIME_TABLE_PREFIXES.iter().any(|prefix| name.starts_with(prefix));
        if !is_internal && !own_tables.contains(&name.as_str()) {
            return Ok(false);
        }
    }
    runtime.delete_all().map(|()| true)
}
