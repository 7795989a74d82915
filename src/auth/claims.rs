//! What a JWT's claims say of its credential. Both hashes are stored with records.

use std::collections::BTreeSet;

use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::{http::JsonDocument, identity::Id};

const CLIENT_CLAIMS: [&str; 4] = ["client_id", "azp", "appid", "cid"];
const SCOPE_CLAIMS: [&str; 2] = ["scope", "scp"];
/// A claim at any depth holds permissions if its name contains one of these, which covers
/// `cognito:groups`, `realm_access.roles`, `role_ids` and `https://example.com/scopes`.
const PERMISSION_TERMS: [&str; 8] =
    ["role", "group", "perm", "scope", "entitlement", "authorities", "privilege", "admin"];
/// Those of OAuth, Entra ID, Clerk, Directus and RFC 9396 that have no such term.
const PERMISSION_CLAIMS: [&str; 7] =
    ["scp", "wids", "rol", "per", "fpm", "app_access", "authorization_details"];

/// The issuer, subject, client and scope, so that a refreshed token keeps its records. It must
/// never change. `None` if the token names neither a subject nor a client.
pub fn derive_key_id(claims: &JsonDocument) -> Option<Id> {
    let get_first = |names: &[&str]| names.iter().find_map(|name| claims.get_member(name));
    let is_absent = |claim: &Option<Value>| claim.as_ref().is_none_or(|value| value == "");
    let (subject, mut client) = (claims.get_member("sub"), get_first(&CLIENT_CLAIMS));
    if is_absent(&subject) && is_absent(&client) {
        // A service token of Cloudflare Access has an empty subject, and its client's ID here.
        client = Some(claims.get_member("common_name").filter(|name| name != "")?);
    }
    let mut scopes: Vec<String> = match get_first(&SCOPE_CLAIMS) {
        Some(Value::String(text)) => text.split_whitespace().map(str::to_owned).collect(),
        Some(Value::Array(items)) => items
            .iter()
            .map(|item| item.as_str().map_or_else(|| item.to_string(), str::to_owned))
            .collect(),
        other => other.iter().map(Value::to_string).collect(),
    };
    scopes.sort_unstable();
    let credential = json!([claims.get_member("iss"), subject, client, scopes]);
    Some(Id::from_hash("jwt", &Sha256::digest(credential.to_string()).into()))
}

/// A hash of the user, scopes, roles, groups and permissions, in any order. Claims that cannot all
/// be decoded are hashed whole, so that a difference is never missed.
pub fn hash_permissions(payload: &[u8], user_id: Option<&Id>) -> Id {
    let mut hasher = Sha256::new_with_prefix(user_id.map_or("", Id::as_str));
    match serde_json::from_slice(payload) {
        Ok(claims) => {
            let mut permissions = BTreeSet::new();
            collect_permissions("", &claims, false, &mut permissions);
            hasher.update(json!(permissions).to_string());
        }
        Err(_) => hasher.update(payload),
    }
    Id::from_hash("permissions", &hasher.finalize().into())
}

/// Adds a line for each value under `path` that is a permission, or for all if `is_permission`.
fn collect_permissions(
    path: &str,
    value: &Value,
    is_permission: bool,
    lines: &mut BTreeSet<String>,
) {
    match value {
        Value::Object(members) => {
            for (name, member) in members {
                // A key can be a permission by itself, as in `roles: { admin: {} }`.
                lines.extend(is_permission.then(|| format!("{path}/{name}")));
                let is_permission = is_permission || is_permission_claim(name);
                let is_scope = SCOPE_CLAIMS.contains(&name.as_str());
                let path = format!("{path}/{}", if is_scope { "scope" } else { name });
                match member.as_str().filter(|_| is_scope) {
                    Some(scopes) => lines
                        .extend(scopes.split_whitespace().map(|scope| format!("{path}={scope:?}"))),
                    None => collect_permissions(&path, member, is_permission, lines),
                }
            }
        }
        // An object is kept whole, since its other members may say where its role applies.
        Value::Array(elements) => {
            for element in elements {
                let mut element_lines = BTreeSet::new();
                collect_permissions(path, element, is_permission, &mut element_lines);
                if element.is_object() && !element_lines.is_empty() {
                    collect_permissions(path, element, true, &mut element_lines);
                    lines.insert(json!(element_lines).to_string());
                } else {
                    lines.extend(element_lines);
                }
            }
        }
        Value::Null => {}
        scalar => lines.extend(is_permission.then(|| format!("{path}={scalar}"))),
    }
}

fn is_permission_claim(name: &str) -> bool {
    let name = name.to_ascii_lowercase();
    PERMISSION_TERMS.iter().any(|term| name.contains(term)) || PERMISSION_CLAIMS.contains(&&*name)
}
