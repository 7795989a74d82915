import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { send } from "../support/client.js";
import { assertRejection, createEnvironment, ROOT, readToml } from "../support/environment.js";
import { respondWith } from "../support/origin.js";

for (const [fieldPath, options] of [
  ["ORIGIN_URL", { vars: { ORIGIN_URL: undefined } }],
  ["POLICY", { vars: { POLICY: undefined } }],
  ["POLICY.limits.install.requests", { policy: ({ limits }) => Object.assign(limits.install, { requests: 0 }) }],
  ["POLICY.identity.plan", { policy: ({ identity }) => delete identity.plan }],
  [
    "POLICY.identity.jwt.plan",
    {
      policy: ({ identity }) =>
        Object.assign(identity, {
          jwt: {
            issuer: "https://issuer.test",
            audience: "api",
            jwks_url: "https://issuer.test/keys",
            store_id: "org",
          },
        }),
    },
  ],
  ["POLICY.identity.lookup", { policy: ({ identity }) => Object.assign(identity, { lookup: "/me" }) }],
]) {
  test(`an invalid ${fieldPath} gives an error that names it, and forwards nothing`, async (t) => {
    const environment = await createEnvironment(t, options);
    const expectedMessage = new RegExp(`misconfigured: ${fieldPath}: `);
    assertRejection(await environment.createInstall().get(), 500, "server_error", expectedMessage);
    assertRejection(await environment.createAnonymousCaller().get("/v1/ping"), 500, "server_error", expectedMessage);
    assert.deepEqual([environment.origin.seen, environment.origin.lookups], [[], []]);
  });
}

test("ORIGIN_URL may carry a path, and ORIGIN_SECRET goes on every call to it", async (t) => {
  const environment = await createEnvironment(t, { originPath: "/shop/", vars: { ORIGIN_SECRET: "between-us\n" } });
  const app = environment.createInstall();
  const origin = respondWith(302, "", { location: `${environment.origin.url}/shop/v1/orders/1?a=b` });
  const response = await app.get("/api/v1/orders?x=1", { origin, headers: { "x-gateway-secret": "a guess" } });
  assert.equal(response.headers.location, `${environment.url}/api/v1/orders/1?a=b`);
  assert.deepEqual(
    [...app.lookups, ...app.seen].map(({ url, headers }) => [url, headers["x-gateway-secret"]]),
    [
      ["/shop/v1/whoami", "between-us"],
      ["/shop/v1/orders?x=1", "between-us"],
    ],
  );
});

test("the lookup has a User-Agent, without which common firewalls reject it", async (t) => {
  const app = (await createEnvironment(t)).createInstall();
  await app.get();
  assert.match(app.lookups[0].headers["user-agent"], /^bawaba\/\d/);
});

test("with ADMIN_TOKEN unset or empty, all of /_gateway/ responds 404", async (t) => {
  for (const ADMIN_TOKEN of [undefined, "", " "]) {
    const environment = await createEnvironment(t, { vars: { ADMIN_TOKEN } });
    for (const path of ["", "/", "/health", "/stores/1/limits"]) {
      const response = await send(environment.url, `/_gateway${path}`, { headers: { authorization: "Bearer " } });
      assertRejection(response, 404, "not_found");
    }
  }
});

test("an address that names a host responds only there", async (t) => {
  const environment = await createEnvironment(t, {
    policy: ({ addresses }) => Object.assign(addresses[0], { host: "api.example.com" }),
  });
  const getStatus = async (host, path) => (await environment.createInstall().get(path, { headers: { host } })).status;
  assert.equal(await getStatus("API.example.com:8443", "/v1/x"), 200);
  assert.equal(await getStatus("shop.example.com", "/v1/x"), 404);
  assert.equal(await getStatus("shop.example.com", "/api/v1/x"), 200);
});

test("the production configuration holds no token, and the bundle no test clock or route", () => {
  assert.deepEqual(Object.keys(readToml("wrangler.toml").vars), ["ORIGIN_URL", "POLICY"]);
  for (const file of ["dist/worker.js", "dist/bawaba_bg.wasm"]) {
    assert.doesNotMatch(readFileSync(join(ROOT, file), "latin1"), /__test|frozenAt|demo-app|\/v1\/whoami|enterprise/);
  }
});
