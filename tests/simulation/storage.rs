//! An object's storage. Writes join an open transaction, which a crash rolls back.

use std::cell::RefCell;

use bawaba::platform::{Bytes, SqlValue};
use rusqlite::{
    Connection, params_from_iter,
    types::{Value, ValueRef},
};

use crate::{clock::Millis, pipe::Blob};

/// What is stored outside the tables.
#[derive(Clone, Default, PartialEq)]
pub struct Metadata {
    pub state: Option<Vec<u8>>,
    pub alarm_at: Option<Millis>,
}

pub struct Storage {
    /// Includes the open transaction's writes.
    pub pending: RefCell<Metadata>,
    pub durable: RefCell<Metadata>,
    connection: Connection,
}

impl Storage {
    pub fn new() -> Self {
        let connection = Connection::open_in_memory().unwrap();
        Self { pending: RefCell::default(), durable: RefCell::default(), connection }
    }

    pub fn begin_transaction(&self) {
        self.execute_sql("BEGIN", &[]);
    }

    pub fn commit_transaction(&self) {
        self.execute_sql("COMMIT", &[]);
        self.durable.replace(self.pending.borrow().clone());
    }

    pub fn roll_back_transaction(&self) {
        self.execute_sql("ROLLBACK", &[]);
        self.pending.replace(self.durable.borrow().clone());
    }

    pub fn is_read_only(&self, statement: &str) -> bool {
        self.connection.prepare_cached(statement).unwrap().readonly()
    }

    /// Panics if SQLite rejects `statement`, which no injected fault can justify.
    pub fn execute_sql(
        &self,
        statement: &str,
        parameters: &[SqlValue<Blob>],
    ) -> Vec<Vec<SqlValue<Blob>>> {
        let mut statement = self.connection.prepare_cached(statement).unwrap();
        let column_count = statement.column_count();
        let parameters = params_from_iter(parameters.iter().map(export_value));
        let rows = statement.query_map(parameters, |row| {
            (0..column_count).map(|index| row.get_ref(index).map(import_value)).collect()
        });
        rows.unwrap().map(Result::unwrap).collect()
    }

    pub fn delete_all(&self) {
        self.pending.take();
        for table in self.list_tables() {
            self.connection.execute_batch(&format!("DROP TABLE {table}")).unwrap();
        }
    }

    pub fn get_database_size(&self) -> u64 {
        let statement = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size";
        let mut statement = self.connection.prepare_cached(statement).unwrap();
        statement.query_row([], |row| row.get::<_, i64>(0)).unwrap() as u64
    }

    pub fn is_empty(&self, allows_empty_tables: bool) -> bool {
        let is_allowed = |table: &String| {
            allows_empty_tables
                && self.execute_sql(&format!("SELECT 1 FROM {table}"), &[]).is_empty()
        };
        *self.durable.borrow() == Metadata::default() && self.list_tables().iter().all(is_allowed)
    }

    fn list_tables(&self) -> Vec<String> {
        let statement = "SELECT name FROM sqlite_schema WHERE type = 'table'";
        let mut statement = self.connection.prepare_cached(statement).unwrap();
        statement.query_map([], |row| row.get(0)).unwrap().map(Result::unwrap).collect()
    }
}

fn export_value(value: &SqlValue<Blob>) -> Value {
    match value {
        SqlValue::Null => Value::Null,
        // Workers binds every number as a double.
        SqlValue::Integer(number) => Value::Real(*number as f64),
        SqlValue::Text(text) => Value::Text(text.clone()),
        SqlValue::Blob(bytes) => Value::Blob(bytes.to_vec()),
    }
}

fn import_value(value: ValueRef) -> SqlValue<Blob> {
    match value {
        ValueRef::Null => SqlValue::Null,
        ValueRef::Integer(number) => SqlValue::Integer(number as f64 as u64),
        ValueRef::Real(number) => SqlValue::Integer(number as u64),
        ValueRef::Text(text) => SqlValue::Text(String::from_utf8(text.to_vec()).unwrap()),
        ValueRef::Blob(bytes) => SqlValue::Blob(Blob::from_slice(bytes)),
    }
}
