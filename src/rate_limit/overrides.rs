//! An operator's changes to the limits of one store or install.
//!
//! These types are stored. Changing one needs a new version in `storage::versions`.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::{Check, Window};
use crate::{collections::CollectByInsertion, identity::Id, time::Timestamp};

/// The most layers of one field, which bounds the row of state.
pub const MAX_LAYERS: usize = 8;

/// The field that blocks a caller. No rule can have this name.
pub const BLOCKED_FIELD: &str = "(blocked)";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Overrides {
    /// By rule name or [`BLOCKED_FIELD`]. The last layer that has not expired applies.
    pub fields: BTreeMap<String, Vec<OverrideLayer>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct OverrideLayer {
    /// `None` suspends the layers below.
    pub value: Option<OverrideValue>,
    pub expires_at: Timestamp,
    pub reason: Option<String>,
}

/// A limit. It keeps its window, so that it means the same rate after the rule's window changes.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct OverrideValue {
    pub limit: u64,
    pub window: Option<Window>,
}

impl OverrideValue {
    pub fn scale_to(self, window: Option<Window>) -> u64 {
        let (Some(from), Some(to)) = (self.window, window) else { return self.limit };
        let scaled = u128::from(self.limit) * u128::from(to.nominal_length().as_secs());
        let limit = scaled.div_ceil(from.nominal_length().as_secs().into());
        limit.try_into().unwrap_or(u64::MAX)
    }
}

impl OverrideLayer {
    pub fn permanent(value: Option<OverrideValue>) -> Self {
        Self { value, expires_at: Timestamp::NEVER, reason: None }
    }
}

impl Overrides {
    pub fn get_layer(&self, field: &str, now: Timestamp) -> Option<&OverrideLayer> {
        self.fields.get(field)?.iter().rfind(|layer| now < layer.expires_at)
    }

    pub fn get_value(&self, field: &str, now: Timestamp) -> Option<OverrideValue> {
        self.get_layer(field, now)?.value
    }

    pub fn get_limit(&self, check: &Check, now: Timestamp) -> Option<u64> {
        if check.ignores_overrides {
            return None;
        }
        Some(self.get_value(&check.name, now)?.scale_to(check.meter.window()))
    }

    pub fn is_blocked(&self, now: Timestamp) -> bool {
        self.get_value(BLOCKED_FIELD, now).is_some()
    }

    /// Puts `layer` on top. The layers that outlast it return when it expires.
    pub fn set(&mut self, field: &str, layer: OverrideLayer, now: Timestamp) {
        let layers = self.fields.entry(field.to_owned()).or_default();
        layers.retain(|older| older.expires_at > layer.expires_at);
        layers.push(layer);
        self.prune(now);
    }

    pub fn has_too_many_layers(&self) -> bool {
        self.fields.values().any(|layers| layers.len() > MAX_LAYERS)
    }

    /// Each field that has a value now, with the layer that gives it.
    pub fn get_current(&self, now: Timestamp) -> Self {
        let fields = self.fields.keys().filter_map(|field| {
            let layer = self.get_layer(field, now).filter(|layer| layer.value.is_some())?;
            Some((field.clone(), vec![layer.clone()]))
        });
        Self { fields: fields.collect_by_insertion() }
    }

    /// An `ETag` that changes with each edit, and when a layer expires.
    pub fn get_entity_tag(&self, now: Timestamp) -> String {
        let mut current = self.clone();
        current.prune(now);
        let hash = Sha256::digest(postcard::to_allocvec(&current).unwrap_or_default());
        format!("\"{}\"", Id::from_hash("overrides", &hash.into()))
    }

    /// The next instant at which a layer expires.
    pub fn get_next_change(&self, now: Timestamp) -> Timestamp {
        let expiries = self.fields.values().flatten().map(|layer| layer.expires_at);
        expiries.filter(|expires_at| now < *expires_at).min().unwrap_or(Timestamp::NEVER)
    }

    /// When the last layer expires.
    pub fn expires_at(&self) -> Timestamp {
        self.fields.values().flatten().map(|layer| layer.expires_at).max().unwrap_or_default()
    }

    pub fn prune(&mut self, now: Timestamp) {
        self.fields.retain(|_, layers| {
            layers.retain(|layer| now < layer.expires_at);
            layers.iter().any(|layer| layer.value.is_some())
        });
    }
}
