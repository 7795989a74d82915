//! A caller's credential.

use sha2::{Digest, Sha256};

use crate::{
    config::{Config, IdentityPolicy},
    http::{Headers, is_printable_ascii, is_visible_ascii},
    identity::Id,
    rejection::Rejection,
};

/// It has no `Debug` or `Serialize`, so it cannot reach a log or storage.
pub struct Token {
    /// The header's value as it was sent.
    header_value: String,
    /// Where the part after the scheme starts. 0 if there is no scheme.
    secret_offset: usize,
    /// The `vary_headers` that were sent, by their names in the policy.
    vary_headers: Vec<(String, String)>,
}

/// Stands for a token and its `vary_headers` wherever they are cached.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TokenHash(pub [u8; 32]);

impl Token {
    pub fn read(policy: &IdentityPolicy, headers: &Headers) -> Result<Self, Rejection> {
        let value = headers.get(&policy.header).unwrap_or_default();
        let (scheme, secret) = match value.split_once([' ', '\t']) {
            Some((scheme, secret)) if policy.uses_authorization_header() => {
                (scheme, secret.trim_start())
            }
            _ => ("", value),
        };
        let is_listed = |listed: &String| listed.eq_ignore_ascii_case(scheme);
        let is_accepted_scheme = policy.schemes.is_empty() || policy.schemes.iter().any(is_listed);
        let is_bare_scheme = scheme.is_empty() && secret.eq_ignore_ascii_case("bearer");
        if secret.is_empty() || is_bare_scheme || !is_accepted_scheme {
            let scheme =
                policy.schemes.first().map(|scheme| format!(": {scheme}")).unwrap_or_default();
            let message = format!("A token is required in the {}{scheme} header", policy.header);
            return Err(Self::to_rejection(policy, &message));
        }
        // Other schemes, such as Digest, have parameters with spaces between them.
        let is_single_word = scheme.is_empty() || scheme.eq_ignore_ascii_case("bearer");
        let is_valid =
            if is_single_word { is_visible_ascii(secret) } else { is_printable_ascii(secret) };
        if !is_valid || !is_printable_ascii(scheme) {
            return Err(Self::to_rejection(
                policy,
                "The token must be one run of visible ASCII characters",
            ));
        }
        Ok(Self {
            header_value: value.to_owned(),
            secret_offset: value.len() - secret.len(),
            ..Self::without_credential(policy, headers)
        })
    }

    /// Only the `vary_headers`, for a caller that the `identify` function has identified.
    pub(super) fn without_credential(policy: &IdentityPolicy, headers: &Headers) -> Self {
        let vary_headers = (policy.vary_headers.iter())
            .filter_map(|name| Some((name.clone(), headers.get(name)?.to_owned())));
        Self { header_value: String::new(), secret_offset: 0, vary_headers: vary_headers.collect() }
    }

    /// A 401 with the challenge that suits `policy`.
    pub fn to_rejection(policy: &IdentityPolicy, message: &str) -> Rejection {
        let challenge = if !policy.uses_authorization_header() {
            format!("ApiKey header=\"{}\"", policy.header)
        } else if policy.schemes.is_empty() {
            "Bearer".to_owned()
        } else {
            policy.schemes.join(", ")
        };
        Rejection::Unauthorized { message: message.to_owned(), challenge }
    }

    /// The credential without its scheme.
    pub(super) fn secret(&self) -> &str {
        self.header_value.split_at(self.secret_offset).1
    }

    /// Adds the credential and the `vary_headers` to a lookup's headers.
    pub fn add_to_headers(&self, policy: &IdentityPolicy, headers: &mut Headers) {
        headers.append(&policy.header, &self.header_value);
        self.vary_headers.iter().for_each(|(name, value)| headers.append(name, value));
    }

    /// The ID of a credential that has no `key_id`. It is stored, so it must never change.
    pub(super) fn to_default_key_id(&self) -> Id {
        self.to_id(self.scheme())
    }

    /// The ID of a token that is its own store, whatever its scheme. It must never change either.
    pub(super) fn to_store_id(&self, policy: &IdentityPolicy) -> Id {
        self.to_id(if policy.uses_authorization_header() { "bearer" } else { "" })
    }

    fn to_id(&self, scheme: &str) -> Id {
        Id::from_token_hash(&self.hash_credential(scheme, Sha256::new()).finalize().into())
    }

    fn scheme(&self) -> &str {
        self.header_value.split_at(self.secret_offset).0.trim_end()
    }

    /// The scope of this credential's records. It is stored, so it must never change.
    pub fn get_record_scope(&self, key_id: &Id) -> String {
        if self.vary_headers.is_empty() {
            return key_id.to_string();
        }
        let hash = self.hash_vary_headers(Sha256::new()).finalize();
        format!("{key_id}/{}", Id::from_hash("vary", &hash.into()))
    }

    fn hash_credential(&self, scheme: &str, hasher: Sha256) -> Sha256 {
        hasher
            .chain_update(scheme.to_ascii_lowercase())
            .chain_update(" ")
            .chain_update(self.secret())
    }

    /// Independent of the order and the letter case of the names in the policy.
    fn hash_vary_headers(&self, hasher: Sha256) -> Sha256 {
        let lines = self
            .vary_headers
            .iter()
            .map(|(name, value)| format!("\n{}:{value}", name.to_lowercase()));
        let mut lines: Vec<_> = lines.collect();
        lines.sort_unstable();
        hasher.chain_update(lines.concat())
    }
}

/// Salted with the configuration, so that a deploy that changes it ignores the location's cache.
pub struct TokenHasher(Sha256);

impl TokenHasher {
    pub fn new(config: &Config) -> Self {
        Self(Sha256::new_with_prefix(format!("{:?} {:?}\n", config.origin, config.policy.identity)))
    }

    pub fn hash_token(&self, token: &Token) -> TokenHash {
        let hasher = token.hash_credential(token.scheme(), self.0.clone());
        TokenHash(token.hash_vary_headers(hasher).finalize().into())
    }
}

/// The token in the value of an `Authorization` header, if its scheme is Bearer.
pub fn parse_bearer_token(authorization: &str) -> Option<&str> {
    let (scheme, token) = authorization.split_once([' ', '\t'])?;
    scheme.eq_ignore_ascii_case("bearer").then(|| token.trim_ascii_start())
}
