//! Whether the policy, the objects, the origin and the key set work. It counts and stores nothing.

use futures_util::future::join4;
use serde::Serialize;

use super::context::{AdminRequest, to_json_response};
use crate::{
    auth::{KeySetLocation, build_lookup_request},
    config::{Config, Placement},
    durable_objects::{messages::Ping, rpc},
    error::{Error, ErrorKind, Result},
    http::StatusCode,
    platform::{ObjectAddress, ObjectClass, Response, WorkerRuntime},
};

#[derive(Serialize)]
struct HealthReport {
    ok: bool,
    policy: ComponentHealth,
    objects: ComponentHealth,
    origin: ComponentHealth,
    #[serde(skip_serializing_if = "Option::is_none")]
    keys: Option<ComponentHealth>,
    /// They do not make the gateway unhealthy.
    warnings: Vec<String>,
}

#[derive(Serialize)]
struct ComponentHealth {
    ok: bool,
    problem: Option<String>,
}

impl From<Result<()>> for ComponentHealth {
    fn from(result: Result<()>) -> Self {
        Self { ok: result.is_ok(), problem: result.err().map(|error| error.message) }
    }
}

pub async fn check_health<R: WorkerRuntime>(
    request: &AdminRequest<'_, R>,
    warnings: &[String],
) -> Response<R> {
    let config = request.gateway.map(|gateway| &*gateway.config).map_err(Error::from);
    let default_placement = Placement::default();
    let placement =
        config.as_ref().map_or(&default_placement, |config| &config.policy.limits.placement);
    let ping = async |class| {
        rpc::call(request.runtime, &ObjectAddress::for_health_check(class, placement), &Ping {})
            .await
    };
    let check_origin = async {
        match &config {
            Ok(config) => check_lookup(request, config).await,
            Err(_) => Err(ErrorKind::Config.with_message("not checked until the policy is valid")),
        }
    };
    let (install, store, origin, keys) = join4(
        ping(ObjectClass::Install),
        ping(ObjectClass::Store),
        check_origin,
        check_keys(request),
    )
    .await;
    let [policy, objects, origin] =
        [config.map(drop), install.and(store), origin].map(ComponentHealth::from);
    let ok = policy.ok && objects.ok && origin.ok && keys.as_ref().is_none_or(|keys| keys.ok);
    let status = if ok { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE };
    Response {
        status,
        ..to_json_response(&HealthReport {
            ok,
            policy,
            objects,
            origin,
            keys,
            warnings: warnings.to_vec(),
        })
    }
}

/// `None` unless the policy has a key set.
async fn check_keys<R: WorkerRuntime>(request: &AdminRequest<'_, R>) -> Option<ComponentHealth> {
    let gateway = request.gateway.ok()?;
    let (config, memory, client) = (&*gateway.config, &gateway.shared_memory, &request.client);
    let location =
        KeySetLocation { url: config.policy.identity.jwks_url()?, config, memory, client };
    Some(location.check_keys(request.runtime).await.into())
}

/// A lookup without a token must be rejected as a caller's would be.
async fn check_lookup<R: WorkerRuntime>(
    request: &AdminRequest<'_, R>,
    config: &Config,
) -> Result<()> {
    let Some(path) = config.policy.identity.lookup_path() else { return Ok(()) };
    let (runtime, timeout) = (request.runtime, config.policy.timing.lookup_timeout);
    let lookup = runtime.fetch_origin(build_lookup_request(config, path, &request.client));
    let response = runtime.with_timeout(timeout, lookup).await.ok_or_else(|| {
        ErrorKind::Lookup
            .with_message(format!("the lookup timed out after {} ms", timeout.as_millis()))
    })??;
    match response.status.as_u16() {
        200..=299 | 400 | 401 | 403 => Ok(()),
        status => Err(ErrorKind::Lookup.with_message(format!(
            "a lookup without a token got {status}, not 401; check identity.look_up and ORIGIN_SECRET"
        ))),
    }
}
