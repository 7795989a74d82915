//! Reads single fields of a JSON body. The other fields are skipped without being decoded, so a
//! lone surrogate, a huge number or deep nesting in one of them is harmless.

use std::{borrow::Cow, collections::BTreeMap};

use serde::Deserialize;
use serde_bytes::ByteBuf;
use serde_json::{Value, value::RawValue};

/// The location of a value in a JSON document: `data.app.install_id`, `orgs.0.id`, `orgs[0].id` or
/// `https://example.com/org`.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct FieldPath(String);

impl TryFrom<String> for FieldPath {
    type Error = String;
    fn try_from(text: String) -> Result<Self, String> {
        if text.split('.').any(str::is_empty) || text.starts_with(['/', '$']) {
            return Err(format!("{text:?} must be field names joined by dots, like \"data.id\""));
        }
        Ok(Self(text))
    }
}

impl FieldPath {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

pub struct JsonDocument<'a> {
    text: Cow<'a, str>,
}

impl<'a> JsonDocument<'a> {
    /// `None` if `body` is not JSON.
    pub fn parse(body: &'a [u8]) -> Option<Self> {
        let body = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
        let text = String::from_utf8_lossy(body);
        serde_json::from_str::<&RawValue>(&text).ok()?;
        Some(Self { text })
    }

    /// Whether `path` has a value other than null.
    pub fn contains(&self, path: &FieldPath) -> bool {
        find_raw_value(&self.text, &path.0).is_some_and(|raw| raw != "null")
    }

    /// `None` if the value is absent, null or not decodable.
    pub fn get(&self, path: &FieldPath) -> Option<Value> {
        self.get_member(&path.0)
    }

    /// Like [`Self::get`], for a member whose name the code knows.
    pub fn get_member(&self, name: &str) -> Option<Value> {
        let raw = find_raw_value(&self.text, name)?;
        // Distinct invalid byte sequences were replaced by the same character.
        let is_lossy = matches!(self.text, Cow::Owned(_)) && raw.contains('\u{fffd}');
        serde_json::from_str(raw).ok().filter(|value: &Value| !is_lossy && !value.is_null())
    }
}

fn find_raw_value<'a>(json: &'a str, path: &str) -> Option<&'a str> {
    if path.is_empty() {
        return Some(json);
    }
    let path = path.strip_prefix('.').unwrap_or(path);
    if let Ok(elements) = serde_json::from_str::<Vec<&RawValue>>(json) {
        let (index, rest) = match path.strip_prefix('[') {
            Some(bracketed) => bracketed.split_once(']')?,
            None => path.split_at(path.find(['.', '[']).unwrap_or(path.len())),
        };
        return find_raw_value(elements.get(index.parse::<usize>().ok()?)?.get(), rest);
    }
    // A member's name may itself contain dots, so each prefix of the path is a candidate.
    let members: BTreeMap<ByteBuf, &RawValue> = serde_json::from_str(json).ok()?;
    let separators = path.match_indices(['.', '[']).map(|(offset, _)| offset);
    separators.chain([path.len()]).find_map(|name_length| {
        let (name, rest) = path.split_at(name_length);
        find_raw_value(members.get(serde_bytes::Bytes::new(name.as_bytes()))?.get(), rest)
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn get_field(body: &[u8], path: &str) -> Option<Value> {
        JsonDocument::parse(body)?.get(&FieldPath(path.into()))
    }

    #[test]
    fn other_fields_cannot_fail_a_read() {
        let nested = format!("{}{}", "[".repeat(500), "]".repeat(500));
        let start = format!(r#"{{"a":"\ud83d","\ud83d":1e999,"b":{nested},"id":7,"c":""#);
        let body = [start.as_bytes(), b"\xff\"}"].concat();
        assert_eq!(get_field(&body, "id"), Some(json!(7)));
        assert_eq!([get_field(&body, "a"), get_field(&body, "c")], [None, None]);
    }

    #[test]
    fn a_path_reaches_array_elements_and_names_with_dots() {
        let body = br#"{"https://example.com/org":{"ids":[4,{"id":5}]}}"#;
        for (path, expected) in [("ids.0", 4), ("ids[0]", 4), ("ids.1.id", 5), ("ids[1].id", 5)] {
            let path = format!("https://example.com/org.{path}");
            assert_eq!(get_field(body, &path), Some(json!(expected)));
        }
    }
}
