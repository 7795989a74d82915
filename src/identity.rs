//! Who a caller is, and how that is read from a JSON document.

use std::{collections::BTreeMap, fmt, rc::Rc};

use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, utf8_percent_encode};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{
    collections::CollectByInsertion,
    error::{ErrorKind, Result},
    http::{FieldPath, JsonDocument},
};

pub const MAX_ID_BYTES: usize = 256;

/// An ID in the form that headers, object names and logs use: visible ASCII, with all else, `%`
/// and `/` percent-encoded. IDs that are joined by `/` therefore never collide.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Id(Rc<str>);

impl Id {
    /// `None` if `text` is empty or longer than [`MAX_ID_BYTES`].
    pub fn encode(text: &str) -> Option<Self> {
        const ESCAPED: &AsciiSet = &CONTROLS.add(b' ').add(b'%').add(b'/');
        let is_valid = (1..=MAX_ID_BYTES).contains(&text.len());
        is_valid.then(|| Self(utf8_percent_encode(text, ESCAPED).to_string().into()))
    }

    /// The text that an encoded ID stands for.
    pub fn decode(encoded: &str) -> String {
        percent_decode_str(encoded).decode_utf8_lossy().into_owned()
    }

    /// An ID for something that has only a hash.
    pub fn from_hash(prefix: &str, hash: &[u8; 32]) -> Self {
        let (truncated, _) = hash.split_at(16);
        Self(format!("{prefix}_{}", hex::encode(truncated)).into())
    }

    pub fn from_token_hash(hash: &[u8; 32]) -> Self {
        Self::from_hash("token", hash)
    }

    /// Whether it has the form of [`Self::from_token_hash`].
    pub fn is_token_hash(&self) -> bool {
        let hash = self.0.strip_prefix("token_");
        hash.is_some_and(|hash| hex::decode_to_slice(hash, &mut [0; 16]).is_ok())
    }

    pub fn to_shared_str(&self) -> Rc<str> {
        self.0.clone()
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for Id {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

/// An install if it has `install_id`, otherwise a merchant key.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Identity {
    pub key_id: Id,
    pub store_id: Id,
    pub install_id: Option<Id>,
    pub user_id: Option<Id>,
    pub plan: Option<String>,
    /// The day on which the store's month starts, from 1 to 31.
    pub billing_day: u8,
    /// The values of rules' `requests_field`s, by field path. `None` means unlimited.
    pub negotiated_limits: BTreeMap<String, Option<u64>>,
    /// Set if tokens with one `key_id` can differ in what they may do, as JWTs can.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub permissions_hash: Option<Id>,
}

/// Where an identity's fields are in a JSON document.
#[derive(Clone, Debug)]
pub struct IdentityFields {
    pub store_id: FieldPath,
    pub key_id: Option<FieldPath>,
    /// A document that has this field is an install's.
    pub install: Option<FieldPath>,
    pub install_id: Option<FieldPath>,
    pub user_id: Option<FieldPath>,
    pub plan: Option<FieldPath>,
    pub billing_day: Option<FieldPath>,
    pub negotiated_limits: Vec<FieldPath>,
}

impl Identity {
    /// A merchant key with no plan.
    pub fn new(store_id: Id, key_id: Id) -> Self {
        Self {
            key_id,
            store_id,
            install_id: None,
            user_id: None,
            plan: None,
            billing_day: 1,
            negotiated_limits: BTreeMap::new(),
            permissions_hash: None,
        }
    }

    /// `default_key_id` applies if `fields` has no `key_id`.
    pub fn from_document(
        document: &JsonDocument,
        fields: &IdentityFields,
        default_key_id: Id,
    ) -> Result<Self> {
        let get_text = |path: &FieldPath| convert_to_text(document.get(path)?);
        let get_id = |path: &FieldPath| {
            get_text(path).and_then(|text| Id::encode(&text)).ok_or_else(|| {
                let message = format!("the identity has no valid ID at {}", path.as_str());
                ErrorKind::Lookup.with_message(message)
            })
        };
        let install_marker = fields.install.as_ref().or(fields.install_id.as_ref());
        let is_install = install_marker.is_some_and(|path| document.contains(path));
        let user_path = fields.user_id.as_ref().filter(|path| {
            document.contains(path) && document.get(path).is_none_or(|value| value != "")
        });
        let billing_day = fields.billing_day.as_ref().and_then(|path| get_text(path)?.parse().ok());
        let negotiated_limits = fields.negotiated_limits.iter().filter_map(|path| {
            let text = get_text(path)?;
            let limit = if text == "unlimited" { None } else { Some(text.parse().ok()?) };
            Some((path.as_str().to_owned(), limit))
        });
        Ok(Self {
            key_id: fields.key_id.as_ref().map_or(Ok(default_key_id), get_id)?,
            store_id: get_id(&fields.store_id)?,
            install_id: fields
                .install_id
                .as_ref()
                .filter(|_| is_install)
                .map(get_id)
                .transpose()?,
            user_id: user_path.map(get_id).transpose()?,
            plan: fields.plan.as_ref().and_then(get_text),
            billing_day: billing_day.filter(|day| (1..=31).contains(day)).unwrap_or(1),
            negotiated_limits: negotiated_limits.collect_by_insertion(),
            permissions_hash: None,
        })
    }

    pub fn caller_name(&self) -> CallerName {
        match &self.install_id {
            Some(install_id) => CallerName::for_install(install_id),
            None => CallerName::for_merchant_key(&self.key_id),
        }
    }
}

/// Identifies an install or a merchant key within its store: `install/7` or `key/key_3f`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct CallerName(pub Rc<str>);

impl CallerName {
    pub fn for_install(install_id: &Id) -> Self {
        Self(["install/", install_id.as_str()].concat().into())
    }

    pub fn for_merchant_key(key_id: &Id) -> Self {
        Self(["key/", key_id.as_str()].concat().into())
    }

    /// The kind, `install` or `key`, and the encoded ID.
    pub fn split(&self) -> (&str, &str) {
        self.0.split_once('/').unwrap_or_default()
    }

    pub fn encoded_install_id(&self) -> Option<&str> {
        self.0.strip_prefix("install/")
    }
}

/// `42`, `42.0` and `"42"` are the same. A number that JSON may have rounded is invalid.
fn convert_to_text(value: Value) -> Option<String> {
    let is_exact = |float: &f64| float.fract() == 0.0 && float.abs() < 2f64.powi(53);
    match value {
        Value::String(text) if text.len() <= MAX_ID_BYTES => Some(text),
        Value::Number(number) if number.is_f64() => {
            number.as_f64().filter(is_exact).map(|whole| (whole as i64).to_string())
        }
        Value::Number(number) => Some(number.to_string()),
        _ => None,
    }
}
