//! A Durable Object's side of the platform. The runtime's output gate holds back every response
//! and call until the writes before it are durable.

use js_sys::{Array, ArrayBuffer, Date, Object, Reflect, Uint8Array};
use wasm_bindgen::prelude::*;
use worker_sys::{DurableObjectState, SqlStorage};

use super::{
    js::{self, JsResult, OrError},
    runtime::Cloudflare,
};
use crate::{
    error::{ErrorKind, Result},
    platform::{ObjectRuntime, SqlValue},
    time::Timestamp,
};

pub struct ObjectScope {
    name: Option<String>,
    state_key: JsValue,
    storage: js::SqliteStorage,
    kv: js::SyncKv,
    sql: SqlStorage,
}

pub type CloudflareObject = Cloudflare<ObjectScope>;

impl CloudflareObject {
    /// Fails unless the object's class is backed by SQLite.
    pub fn open(state: DurableObjectState, bindings: js::Bindings) -> JsResult<Self> {
        let storage: js::SqliteStorage = state.storage()?.unchecked_into();
        let (name, kv, sql) = (state.id()?.name(), storage.kv()?, storage.try_sql()?);
        let scope = ObjectScope { name, state_key: "state".into(), storage, kv, sql };
        Ok(Self::new(state.unchecked_into(), bindings, scope))
    }
}

impl ObjectRuntime for CloudflareObject {
    fn object_name(&self) -> Option<String> {
        self.0.scope.name.clone()
    }

    fn load_state(&self) -> Result<Option<Vec<u8>>> {
        let state = self.0.scope.kv.get(&self.0.scope.state_key).or_error(ErrorKind::Storage)?;
        if state.is_undefined() {
            return Ok(None);
        }
        let bytes = state.dyn_into::<Uint8Array>();
        Ok(Some(
            bytes
                .map_err(|_| ErrorKind::Format.with_message("stored state is not bytes"))?
                .to_vec(),
        ))
    }

    fn save_state(&self, state: &[u8]) -> Result<()> {
        self.0
            .scope
            .kv
            .put(&self.0.scope.state_key, &Uint8Array::new_from_slice(state))
            .or_error(ErrorKind::Storage)
    }

    /// This and `delete_all` return promises, but on SQLite they have taken effect by then.
    fn set_alarm(&self, at: Timestamp) -> Result<()> {
        let date = Date::new(&(at.as_millis() as f64).into());
        self.0.scope.storage.set_alarm(date, Object::new()).map(drop).or_error(ErrorKind::Storage)
    }

    fn delete_all(&self) -> Result<()> {
        self.0.scope.storage.delete_all().map(drop).or_error(ErrorKind::Storage)
    }

    fn get_database_size(&self) -> Result<u64> {
        let size =
            Reflect::get(&self.0.scope.sql, &"databaseSize".into()).or_error(ErrorKind::Storage)?;
        Ok(size.as_f64().unwrap_or_default() as u64)
    }

    fn execute_sql(
        &self,
        statement: &str,
        parameters: &[SqlValue<Uint8Array>],
    ) -> Result<Vec<Vec<SqlValue<Uint8Array>>>> {
        let parameters = parameters.iter().map(export_sql_value).collect();
        let rows = js::execute_sql(&self.0.scope.sql, statement, &parameters)
            .or_error(ErrorKind::Storage)?;
        let import_row =
            |row: JsValue| row.unchecked_into::<Array>().iter().map(import_sql_value).collect();
        Ok(rows.iter().map(import_row).collect())
    }
}

fn export_sql_value(value: &SqlValue<Uint8Array>) -> JsValue {
    match value {
        SqlValue::Null => JsValue::NULL,
        SqlValue::Integer(number) => (*number as f64).into(),
        SqlValue::Text(text) => text.into(),
        SqlValue::Blob(bytes) => bytes.into(),
    }
}

fn import_sql_value(value: JsValue) -> SqlValue<Uint8Array> {
    if let Some(text) = value.as_string() {
        SqlValue::Text(text)
    } else if let Some(number) = value.as_f64() {
        SqlValue::Integer(number as u64)
    } else if let Some(buffer) = value.dyn_ref::<ArrayBuffer>() {
        SqlValue::Blob(Uint8Array::new(buffer))
    } else {
        SqlValue::Null
    }
}
