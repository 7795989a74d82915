//! The operator's tokens: `ADMIN_TOKEN`, and the named ones in `ADMIN_TOKENS`.

use serde::Serialize;
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use crate::{
    auth::parse_bearer_token,
    config::{Variables, trim_variable},
    error::ErrorKind,
    gateway_error::GatewayError,
    http::{Headers, is_token, is_visible_ascii},
    rejection::Rejection,
};

/// The name of `ADMIN_TOKEN` in the audit log.
const DEFAULT_TOKEN_NAME: &str = "admin";
const MIN_TOKEN_LENGTH: usize = 24;
const MAX_NAME_LENGTH: usize = 64;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Access {
    Read,
    Write,
}

pub struct AdminToken {
    pub name: String,
    pub access: Access,
    /// Held and compared as a hash, so that the time taken reveals nothing, not even its length.
    hash: [u8; 32],
}

#[derive(Default)]
pub struct AdminTokens {
    tokens: Vec<AdminToken>,
    /// For the health check. A malformed entry is skipped, so that it locks nobody else out.
    pub warnings: Vec<String>,
}

impl AdminTokens {
    /// `ADMIN_TOKENS` is `NAME:read:TOKEN` or `NAME:write:TOKEN`, with commas or whitespace between
    /// entries. A name may repeat, which is how its token is rotated.
    pub fn parse(variables: &Variables) -> Self {
        let mut parsed = Self::default();
        if let Some(token) = trim_variable(variables.admin_token.as_deref()) {
            parsed.add_token(DEFAULT_TOKEN_NAME, Access::Write, token);
        }
        let list =
            variables.admin_tokens.as_deref().unwrap_or_default().trim_start_matches('\u{feff}');
        let entries = list.split(|character: char| character == ',' || character.is_whitespace());
        for (index, entry) in entries.filter(|entry| !entry.is_empty()).enumerate() {
            match parse_entry(entry) {
                Some((name, access, token)) => parsed.add_token(name, access, token),
                None => parsed.warnings.push(format!(
                    "entry {} of ADMIN_TOKENS is ignored; write it as NAME:read:TOKEN or NAME:write:TOKEN",
                    index + 1
                )),
            }
        }
        parsed
    }

    fn add_token(&mut self, name: &str, access: Access, token: &str) {
        if token.len() < MIN_TOKEN_LENGTH {
            self.warnings.push(format!(
                "the admin token named {name} is short enough to be guessed; use at least {MIN_TOKEN_LENGTH} random characters"
            ));
        }
        self.tokens.push(AdminToken {
            name: name.to_owned(),
            access,
            hash: Sha256::digest(token).into(),
        });
    }

    /// Fails if there is no token at all, which closes all of `/_gateway/`.
    pub fn ensure_enabled(&self) -> Result<(), GatewayError> {
        match (self.tokens.is_empty(), self.warnings.first()) {
            (false, _) => Ok(()),
            (true, None) => Err(Rejection::UNKNOWN_PATH.into()),
            (true, Some(warning)) => Err(ErrorKind::Config.with_message(warning).into()),
        }
    }

    /// A token that is listed twice has the lesser access.
    pub fn authenticate(&self, headers: &Headers) -> Result<&AdminToken, Rejection> {
        let offered = trim_variable(headers.get("authorization").and_then(parse_bearer_token));
        let offered_hash: [u8; 32] = Sha256::digest(offered.unwrap_or_default()).into();
        let matching = self.tokens.iter().filter(|token| token.hash.ct_eq(&offered_hash).into());
        matching.min_by_key(|token| token.access).ok_or_else(|| Rejection::Unauthorized {
            message: "The admin token is missing or wrong".into(),
            challenge: "Bearer".into(),
        })
    }
}

fn parse_entry(entry: &str) -> Option<(&str, Access, &str)> {
    let (name, rest) = entry.split_once(':')?;
    let (access, token) = rest.split_once(':')?;
    let access = match access.to_ascii_lowercase().as_str() {
        "read" => Access::Read,
        "write" => Access::Write,
        _ => return None,
    };
    let is_valid_name = name.len() <= MAX_NAME_LENGTH && is_token(&name.replace('@', "-"));
    (is_valid_name && is_visible_ascii(token)).then_some((name, access, token))
}
