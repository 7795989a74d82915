//! The validated `identity` table.

use super::{ConfigError, error::ensure, file};
use crate::{
    http::{FieldPath, Url, is_token, is_visible_ascii},
    identity::IdentityFields,
};

#[derive(Debug)]
pub struct IdentityPolicy {
    /// The header that holds the credential.
    pub header: String,
    /// The `Authorization` schemes that are credentials. Empty means all.
    pub schemes: Vec<String>,
    pub vary_headers: Vec<String>,
    /// The first that accepts a token's form identifies it.
    pub sources: Vec<IdentitySource>,
}

#[derive(Debug)]
pub enum IdentitySource {
    /// Asks the origin at `path`.
    Lookup {
        path: String,
        fields: IdentityFields,
    },
    Jwt(JwtPolicy),
    /// Each token is its own store.
    PerToken,
    /// The library's `identify` function. It needs no token, and is never beside another source.
    Callback(IdentityFields),
}

#[derive(Debug)]
pub struct JwtPolicy {
    pub jwks_url: Option<String>,
    pub issuer: String,
    pub audience: String,
    pub fields: IdentityFields,
}

/// RFC 7518 requires an HS256 key to be as long as the hash.
const MIN_JWT_SECRET_BYTES: usize = 32;

impl IdentitySource {
    pub fn fields(&self) -> Option<&IdentityFields> {
        match self {
            Self::Lookup { fields, .. }
            | Self::Callback(fields)
            | Self::Jwt(JwtPolicy { fields, .. }) => Some(fields),
            Self::PerToken => None,
        }
    }
}

impl IdentityPolicy {
    pub(super) fn from_file(
        file: file::Identity,
        limits: &file::Limits,
        has_identify: bool,
    ) -> Result<Self, ConfigError> {
        let header = file.header.as_ref().map_or("Authorization", |name| &name.0).to_owned();
        let sources = parse_sources(&file, limits, has_identify)?;
        let vary_headers = file.vary_headers.into_iter().map(|name| name.0).collect();
        let policy = Self { header, schemes: file.schemes, vary_headers, sources };

        let problem = "must be names of schemes alone, like [\"Bearer\"]";
        ensure(policy.schemes.iter().all(|scheme| is_token(scheme)), "identity.schemes", problem)?;
        ensure(
            policy.schemes.is_empty() || policy.uses_authorization_header(),
            "identity.schemes",
            "applies only to the Authorization header; remove it or `header`",
        )?;
        Ok(policy)
    }

    pub fn uses_authorization_header(&self) -> bool {
        self.header.eq_ignore_ascii_case("authorization")
    }

    pub fn lookup_path(&self) -> Option<&str> {
        self.sources.iter().find_map(|source| match source {
            IdentitySource::Lookup { path, .. } => Some(path.as_str()),
            _ => None,
        })
    }

    pub fn jwks_url(&self) -> Option<&str> {
        match self.sources.first()? {
            IdentitySource::Jwt(jwt) => jwt.jwks_url.as_deref(),
            _ => None,
        }
    }

    /// The fields of what `identify` returns, if that function is the source.
    pub fn callback_fields(&self) -> Option<&IdentityFields> {
        match self.sources.first() {
            Some(IdentitySource::Callback(fields)) => Some(fields),
            _ => None,
        }
    }

    /// Whether some source can give an identity the field that `is_set` tests for.
    pub fn has_field(&self, is_set: impl Fn(&IdentityFields) -> bool) -> bool {
        self.sources.iter().filter_map(IdentitySource::fields).any(is_set)
    }

    pub(super) fn validate_jwt_secret(&self, secret: Option<&str>) -> Result<(), ConfigError> {
        let Some(IdentitySource::Jwt(jwt)) = self.sources.first() else { return Ok(()) };
        let problem = match secret {
            None if jwt.jwks_url.is_none() => {
                "is not set; set it, or identity.jwt.jwks_url".to_owned()
            }
            Some(secret) if secret.len() < MIN_JWT_SECRET_BYTES => {
                format!("must have at least {MIN_JWT_SECRET_BYTES} bytes")
            }
            _ => return Ok(()),
        };
        Err(ConfigError::new("JWT_SECRET", problem))
    }
}

impl IdentitySource {
    /// How this source identifies a token, for `bawaba explain`.
    pub(super) fn describe(&self) -> String {
        match self {
            Self::Lookup { path, .. } => format!("is looked up at {path}"),
            Self::Jwt(jwt) => format!("is verified as a JWT from {}", jwt.issuer),
            Self::Callback(_) => "is identified by the `identify` function".to_owned(),
            Self::PerToken => "is its own store".to_owned(),
        }
    }
}

fn parse_sources(
    file: &file::Identity,
    limits: &file::Limits,
    has_identify: bool,
) -> Result<Vec<IdentitySource>, ConfigError> {
    let negotiated_limits: Vec<_> =
        limits.rules.values().filter_map(|rule| rule.requests_field.clone()).collect();
    let mut sources = Vec::new();
    if has_identify {
        ensure(
            file.jwt.is_none() && file.look_up.is_none() && !file.per_token,
            "identity",
            "cannot have `look_up`, `jwt` or `per_token` beside the `identify` option; remove one",
        )?;
        sources.push(build_callback_source(negotiated_limits.clone())?);
    }
    if let Some(jwt) = &file.jwt {
        sources.push(parse_jwt(jwt, negotiated_limits.clone())?);
    }
    if let Some(path) = &file.look_up {
        sources.push(parse_lookup(path, file, negotiated_limits)?);
    } else {
        let paths = [
            &file.store_id,
            &file.key_id,
            &file.user_id,
            &file.plan,
            &file.billing_day,
            &file.install,
            &file.install_id,
        ];
        let problem =
            "is needed for the field paths beside it; a JWT's claim paths go under identity.jwt";
        ensure(paths.iter().all(|path| path.is_none()), "identity.look_up", problem)?;
    }
    if file.per_token {
        ensure(
            file.look_up.is_none(),
            "identity.per_token",
            "cannot be used with `look_up`; remove one of them",
        )?;
        sources.push(IdentitySource::PerToken);
    }
    ensure(!sources.is_empty(), "identity", "needs `look_up`, `jwt` or `per_token = true`")?;
    Ok(sources)
}

fn build_callback_source(negotiated_limits: Vec<FieldPath>) -> Result<IdentitySource, ConfigError> {
    let to_path = |name: &str| {
        FieldPath::try_from(name.to_owned())
            .map_err(|problem| ConfigError::new("identify", problem))
    };
    Ok(IdentitySource::Callback(IdentityFields {
        store_id: to_path("storeId")?,
        key_id: Some(to_path("keyId")?),
        install: None,
        install_id: Some(to_path("installId")?),
        user_id: Some(to_path("userId")?),
        plan: Some(to_path("plan")?),
        billing_day: Some(to_path("billingDay")?),
        negotiated_limits,
    }))
}

fn parse_lookup(
    path: &str,
    file: &file::Identity,
    negotiated_limits: Vec<FieldPath>,
) -> Result<IdentitySource, ConfigError> {
    let is_path = path.starts_with('/') && is_visible_ascii(path);
    ensure(is_path, "identity.look_up", "must be a path at the origin, like \"/whoami\"")?;
    ensure(
        file.install_id.is_some() || file.install.is_none(),
        "identity.install",
        "needs `install_id` beside it",
    )?;
    let missing = || ConfigError::in_policy("identity", "missing field `store_id`");
    let fields = IdentityFields {
        store_id: file.store_id.clone().ok_or_else(missing)?,
        key_id: file.key_id.clone(),
        install: file.install.clone(),
        install_id: file.install_id.clone(),
        user_id: file.user_id.clone(),
        plan: file.plan.clone(),
        billing_day: file.billing_day.clone(),
        negotiated_limits,
    };
    Ok(IdentitySource::Lookup { path: path.to_owned(), fields })
}

fn parse_jwt(
    file: &file::Jwt,
    negotiated_limits: Vec<FieldPath>,
) -> Result<IdentitySource, ConfigError> {
    // Whoever can alter the key set in transit can sign any token.
    let is_secure = |text: &str| {
        is_visible_ascii(text)
            && Url::split(text).is_some_and(|url| {
                let is_loopback = matches!(url.hostname(), "localhost" | "127.0.0.1" | "[::1]");
                !url.host.is_empty()
                    && (url.scheme == "https" || (url.scheme == "http" && is_loopback))
            })
    };
    let problem = "must be an https URL, like \"https://auth.example.com/.well-known/jwks.json\"";
    ensure(file.jwks_url.as_deref().is_none_or(is_secure), "identity.jwt.jwks_url", problem)?;
    ensure(
        !file.issuer.is_empty(),
        "identity.jwt.issuer",
        "is empty; set it to the tokens' iss claim",
    )?;
    ensure(
        !file.audience.is_empty(),
        "identity.jwt.audience",
        "is empty; set it to the tokens' aud claim",
    )?;
    Ok(IdentitySource::Jwt(JwtPolicy {
        jwks_url: file.jwks_url.clone(),
        issuer: file.issuer.clone(),
        audience: file.audience.clone(),
        fields: IdentityFields {
            store_id: file.store_id.clone(),
            key_id: file.key_id.clone(),
            install: None,
            install_id: file.install_id.clone(),
            user_id: file.user_id.clone(),
            plan: file.plan.clone(),
            billing_day: file.billing_day.clone(),
            negotiated_limits,
        },
    }))
}
