//! Generates `policy.schema.json` from `file`. It is compiled only into tests, and its output is
//! committed, so that a build of the Worker needs no native build.

use std::borrow::Cow;

use schemars::{
    JsonSchema, Schema, SchemaGenerator, generate::SchemaSettings, json_schema,
    transform::RecursiveTransform,
};
use serde_json::{Value, json};

use super::{
    file,
    values::{
        Count, Dimensions, HeaderName, LimitByPlan, MethodName, PathPrefix, Routes, Seconds,
        Selection, WindowName,
    },
};
use crate::http::FieldPath;

/// Gives an inline schema to a type that has its own parser. A schema may accept more than the
/// parser does, but never less.
macro_rules! impl_json_schema {
    ($name:ident $(<$($bound:ident),+>)?, $schema:tt) => {
        impl $(<$(const $bound: u64),+>)? JsonSchema for $name $(<$($bound),+>)? {
            fn inline_schema() -> bool {
                true
            }
            fn schema_name() -> Cow<'static, str> {
                stringify!($name).into()
            }
            fn json_schema(_: &mut SchemaGenerator) -> Schema {
                json_schema!($schema)
            }
        }
    };
}

impl_json_schema!(Count<MAX, MIN>, { "type": "integer", "minimum": MIN, "maximum": MAX });
impl_json_schema!(Seconds<MAX>, { "type": "integer", "minimum": 1, "maximum": MAX });
impl_json_schema!(LimitByPlan<MAX>, { "anyOf": [
    create_limit_schema(MAX),
    { "type": "object", "minProperties": 1, "additionalProperties": create_limit_schema(MAX) },
] });
impl_json_schema!(WindowName, {
    "type": "string",
    "examples": ["second", "minute", "hour", "day", "month", "15m"],
});
impl_json_schema!(PathPrefix, { "type": "string", "pattern": "^(/|$)" });
impl_json_schema!(HeaderName, { "type": "string", "minLength": 1 });
impl_json_schema!(FieldPath, { "type": "string", "minLength": 1 });
impl_json_schema!(MethodName, { "type": "string", "examples": ["POST", "PUT", "PATCH", "DELETE"] });
impl_json_schema!(Selection, { "type": ["boolean", "array"], "items": { "type": "string" } });
impl_json_schema!(Routes, { "type": ["boolean", "array"], "items": { "type": "string" } });
impl_json_schema!(Dimensions, { "anyOf": [
    create_dimension_schema(),
    { "type": "array", "items": create_dimension_schema() },
] });

fn create_limit_schema(max: u64) -> Value {
    json!({ "anyOf": [{ "type": "integer", "minimum": 1, "maximum": max }, { "const": "unlimited" }] })
}

fn create_dimension_schema() -> Value {
    json!({ "type": "string", "pattern": r"^(store|install|key|user|ip|(path|header)\..+)$" })
}

/// An `Option` field is one that may be omitted, so editors should not suggest `null` for it.
fn remove_null(schema: &mut Schema) {
    if let Some(Value::Array(types)) = schema.get_mut("type") {
        types.retain(|name| name != "null");
        if let [name] = &types.clone()[..] {
            schema.insert("type".into(), name.clone());
        }
    }
    if let Some(Value::Array(variants)) = schema.get_mut("anyOf") {
        variants.retain(|variant| variant["type"] != "null");
    }
    if schema.get("default") == Some(&Value::Null) {
        schema.remove("default");
    }
}

#[test]
fn the_committed_schema_is_up_to_date() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/src/config/policy.schema.json");
    // Strict validators reject the non-standard format `double`.
    let remove_format = |schema: &mut Schema| drop(schema.remove("format"));
    let settings = SchemaSettings::draft07()
        .with_transform(RecursiveTransform(remove_null))
        .with_transform(RecursiveTransform(remove_format));
    let schema = settings.into_generator().into_root_schema_for::<file::Policy>();
    let expected = serde_json::to_string_pretty(&schema).unwrap() + "\n";
    if std::env::var_os("UPDATE_SCHEMA").is_some() {
        std::fs::write(path, &expected).unwrap();
    }
    assert!(
        std::fs::read_to_string(path).is_ok_and(|committed| committed == expected),
        "{path} is stale; regenerate it with `UPDATE_SCHEMA=1 cargo test --lib schema`"
    );
}
