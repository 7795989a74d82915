//! Verifies a JSON Web Token. The cryptography is the runtime's.

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    Token,
    claims::{derive_key_id, hash_permissions},
    jwks::{Jwk, KeySetCache, KeySetLocation},
};
use crate::{
    body::MemoryAccount,
    config::{Config, JwtPolicy},
    error::Error,
    forwarding::ClientInfo,
    gateway_error::GatewayError,
    http::JsonDocument,
    identity::Identity,
    platform::WorkerRuntime,
    time::{Duration, Timestamp},
};

/// A token is used as soon as it is issued, possibly by a clock that is ahead of this one.
const NOT_BEFORE_LEEWAY: Duration = Duration::from_secs(5);

/// A 2048-bit modulus in base64url.
const MIN_RSA_MODULUS_LENGTH: usize = 342;

/// The length of an ES256 or Ed25519 signature.
const CURVE_SIGNATURE_BYTES: usize = 64;

/// A token in the compact form, not yet verified.
pub struct Jwt<'a> {
    header: Header,
    /// The header and the payload, as they were signed.
    signed_text: &'a str,
    payload: &'a str,
    signature: &'a str,
}

#[derive(Deserialize)]
struct Header {
    alg: String,
    kid: Option<String>,
    crit: Option<Value>,
}

struct Algorithm {
    key_type: &'static str,
    curve: Option<&'static str>,
    /// For WebCrypto's `importKey` and `verify`.
    parameters: Value,
}

impl Algorithm {
    fn from_name(name: &str) -> Option<Self> {
        let hash = "SHA-256";
        let (key_type, curve, parameters) = match name {
            "RS256" => ("RSA", None, json!({ "name": "RSASSA-PKCS1-v1_5", "hash": hash })),
            "PS256" => ("RSA", None, json!({ "name": "RSA-PSS", "hash": hash, "saltLength": 32 })),
            "ES256" => (
                "EC",
                Some("P-256"),
                json!({ "name": "ECDSA", "namedCurve": "P-256", "hash": hash }),
            ),
            "EdDSA" | "Ed25519" => ("OKP", Some("Ed25519"), json!({ "name": "Ed25519" })),
            "HS256" => ("oct", None, json!({ "name": "HMAC", "hash": hash })),
            _ => return None,
        };
        Some(Self { key_type, curve, parameters })
    }
}

impl<'a> Jwt<'a> {
    /// `None` if `text` is another kind of token.
    pub fn parse(text: &'a str) -> Option<Self> {
        let (signed_text, signature) = text.rsplit_once('.')?;
        let (header, payload) = signed_text.split_once('.')?;
        // An encrypted token (JWE) has a similar header, but five segments.
        if payload.contains('.') {
            return None;
        }
        let header = serde_json::from_slice(&URL_SAFE_NO_PAD.decode(header).ok()?).ok()?;
        Some(Self { header, signed_text, payload, signature })
    }

    fn may_be_signed_by(&self, key: &Jwk, algorithm: &Algorithm) -> bool {
        let Header { alg, kid, .. } = &self.header;
        key.kty == algorithm.key_type
            && key.crv.as_deref() == algorithm.curve
            && (kid.is_none() || key.kid == *kid)
            && key.alg.as_ref().is_none_or(|key_alg| key_alg == alg || key.kty == "OKP")
            && key.usage.as_deref().is_none_or(|usage| usage == "sig")
            && key.n.as_ref().is_none_or(|modulus| modulus.len() >= MIN_RSA_MODULUS_LENGTH)
    }

    async fn is_signed_by_any(
        &self,
        runtime: &impl WorkerRuntime,
        keys: &[Jwk],
        algorithm: &Algorithm,
    ) -> Result<bool, Error> {
        let signature = URL_SAFE_NO_PAD.decode(self.signature).unwrap_or_default();
        // WebCrypto throws for an Ed25519 signature of another length, which would give 502.
        if algorithm.curve.is_some() && signature.len() != CURVE_SIGNATURE_BYTES {
            return Ok(false);
        }
        let (parameters, message) = (&algorithm.parameters, self.signed_text.as_bytes());
        for key in keys {
            if runtime.verify_signature(parameters, &json!(key), &signature, message).await? {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

pub struct JwtVerifier<'a> {
    pub config: &'a Config,
    pub policy: &'a JwtPolicy,
    pub key_set: &'a KeySetCache,
    pub memory: &'a MemoryAccount,
    pub client: &'a ClientInfo,
}

impl JwtVerifier<'_> {
    /// Returns the identity, and when the token expires.
    pub async fn verify(
        &self,
        runtime: &impl WorkerRuntime,
        token: &Token,
    ) -> Result<(Identity, Timestamp), GatewayError> {
        let jwt = Jwt::parse(token.secret()).ok_or_else(|| self.reject("is not a JWT"))?;
        let payload = URL_SAFE_NO_PAD.decode(jwt.payload).unwrap_or_default();
        let claims =
            JsonDocument::parse(&payload).ok_or_else(|| self.reject("has a malformed payload"))?;
        // The claims go first, so that a token that is invalid anyway causes no fetch.
        let expires_at =
            self.validate_claims(&claims, runtime.now()).map_err(|problem| self.reject(problem))?;
        self.verify_signature(runtime, &jwt).await?;
        let key_id = derive_key_id(&claims).unwrap_or_else(|| token.to_default_key_id());
        let identity = Identity::from_document(&claims, &self.policy.fields, key_id)
            .map_err(|error| self.reject(&format!("lacks a claim: {error}")))?;
        let permissions_hash = Some(hash_permissions(&payload, identity.user_id.as_ref()));
        Ok((Identity { permissions_hash, ..identity }, expires_at))
    }

    fn validate_claims(
        &self,
        claims: &JsonDocument,
        now: Timestamp,
    ) -> Result<Timestamp, &'static str> {
        if claims.get_member("iss").is_none_or(|issuer| issuer != self.policy.issuer) {
            return Err("is from another issuer");
        }
        let is_for_audience = match claims.get_member("aud") {
            Some(Value::Array(audiences)) => {
                audiences.iter().any(|audience| *audience == self.policy.audience)
            }
            audience => audience.is_some_and(|audience| audience == self.policy.audience),
        };
        if !is_for_audience {
            return Err("is for another audience");
        }
        let to_timestamp =
            |seconds: Value| Some(Timestamp::from_millis((seconds.as_f64()? * 1000.0) as u64));
        let expires_at =
            claims.get_member("exp").and_then(to_timestamp).ok_or("has no valid exp claim")?;
        if expires_at <= now {
            return Err("has expired");
        }
        match claims.get_member("nbf").map(to_timestamp) {
            Some(not_before) if not_before.is_none_or(|at| now + NOT_BEFORE_LEEWAY < at) => {
                Err("is not valid yet")
            }
            _ => Ok(expires_at.min(Timestamp::NEVER)),
        }
    }

    async fn verify_signature(
        &self,
        runtime: &impl WorkerRuntime,
        jwt: &Jwt<'_>,
    ) -> Result<(), GatewayError> {
        let algorithm = Algorithm::from_name(&jwt.header.alg).filter(|_| jwt.header.crit.is_none());
        let algorithm =
            algorithm.ok_or_else(|| self.reject("has an unsupported algorithm or extension"))?;
        let keys = self.find_keys(runtime, jwt, &algorithm, &[]).await?;
        if keys.is_empty() {
            return Err(self.reject("is signed by an unknown key"));
        }
        if jwt.is_signed_by_any(runtime, &keys, &algorithm).await? {
            return Ok(());
        }
        // The issuer may have replaced a key that has no `kid`, or reused its `kid`.
        let new_keys = self.find_keys(runtime, jwt, &algorithm, &keys).await.unwrap_or_default();
        if jwt.is_signed_by_any(runtime, &new_keys, &algorithm).await? {
            return Ok(());
        }
        Err(self.reject("has an invalid signature"))
    }

    /// The keys that may have signed `jwt`, except `excluded_keys`.
    async fn find_keys(
        &self,
        runtime: &impl WorkerRuntime,
        jwt: &Jwt<'_>,
        algorithm: &Algorithm,
        excluded_keys: &[Jwk],
    ) -> Result<Vec<Jwk>, Error> {
        // A secret and a public key never stand in for each other.
        if algorithm.key_type == "oct" {
            let secret = self.config.jwt_secret.iter();
            let keys = secret.map(|secret| Jwk::from_secret(URL_SAFE_NO_PAD.encode(secret)));
            return Ok(keys.filter(|key| !excluded_keys.contains(key)).collect());
        }
        let Some(url) = &self.policy.jwks_url else { return Ok(Vec::new()) };
        let Self { config, memory, client, .. } = *self;
        let location = KeySetLocation { url, config, memory, client };
        let is_candidate =
            |key: &Jwk| jwt.may_be_signed_by(key, algorithm) && !excluded_keys.contains(key);
        self.key_set.find_keys(runtime, location, is_candidate).await
    }

    fn reject(&self, problem: &str) -> GatewayError {
        Token::to_rejection(&self.config.policy.identity, &format!("The token {problem}")).into()
    }
}
