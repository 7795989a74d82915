// The policies under examples/. other-api.test.js runs mail-api.toml.
import assert from "node:assert/strict";
import { once } from "node:events";
import http from "node:http";
import { after, describe, test } from "node:test";
import { exportJWK, generateKeyPair, SignJWT } from "jose";
import { countStatuses, runConcurrently, runPooled, waitUntil } from "../support/client.js";
import { getCodeBlocks, readPage } from "../support/docs.js";
import {
  assertRejection,
  createSharedEnvironment,
  DAY,
  getRemaining,
  HOUR,
  isReplay,
  MINUTE,
  SECOND,
} from "../support/environment.js";
import { createGate, respondWith, sendJson } from "../support/origin.js";
import { collectStatuses, fromAddress, getLimits } from "../support/rules.js";

let serial = 0;
const countConcurrent = async (count, sendRequest) => countStatuses(await runConcurrently(count, sendRequest));

describe("price-list.toml", async () => {
  const { publicKey, privateKey } = await generateKeyPair("ES256");
  const keys = [{ ...(await exportJWK(publicKey)), kid: "1" }];
  const jwksServer = http.createServer((_, response) => sendJson(response, 200, { keys }));
  await once(jwksServer.listen(0, "127.0.0.1"), "listening");
  after(() => jwksServer.close());
  const environment = await createSharedEnvironment({
    toml: "examples/price-list.toml",
    policy: ({ identity }) =>
      Object.assign(identity.jwt, { jwks_url: `http://127.0.0.1:${jwksServer.address().port}` }),
  });
  const createOrg = (plan, fields) => ({ id: `org-${++serial}`, plan, ...fields });
  const createUser = (org) => environment.createCaller({ key_id: `key-${++serial}`, user_id: `user-${serial}`, org });

  test("the policy reference quotes it exactly", () => {
    const excerpt = getCodeBlocks("docs/policy.md", "toml").find((code) => code.includes("completion-tokens"));
    for (const table of excerpt.split("\n\n")) assert.ok(readPage("examples/price-list.toml").includes(table), table);
  });

  test("free gets 10 requests a second, and pro 100", async () => {
    for (const [plan, limit] of Object.entries({ free: 10, pro: 100 })) {
      const user = createUser(createOrg(plan));
      assert.deepEqual(await countConcurrent(limit + 5, () => user.get("/items")), { 200: limit, 429: 5 });
      await environment.advance(SECOND);
      assert.equal((await user.get("/items")).status, 200);
    }
  });

  test("free gets 1,000 a day, of which a batch costs 10 and one user can spend half", async () => {
    await environment.advanceToNextWindow(DAY);
    const org = createOrg("free");
    for (const user of [createUser(org), createUser(org)]) {
      for (let round = 0; round < 5; round++) {
        assert.deepEqual(await countConcurrent(10, () => user.post("/batch")), { 201: 10 });
        await environment.advance(MINUTE);
      }
      const rejection = await user.get("/items");
      assert.deepEqual([rejection.status, getRemaining(rejection)["per-user"]], [429, 0]);
    }
    assertRejection(await createUser(org).get("/items"), 429, "rate_limited", /daily/);
    await environment.advanceToNextWindow(DAY);
    assert.equal((await createUser(org).get("/items")).status, 200);
  });

  test("pro gets 100,000 a month from its billing day, or its negotiated limit", async () => {
    await environment.setClock(Date.parse("2040-03-14"));
    const standard = await createUser(createOrg("pro", { billing_day: 15 })).post("/batch");
    assert.match(standard.headers.ratelimit, /"monthly";a=99990;w=86400;/);
    assert.equal(getLimits(standard).daily, undefined);

    const user = createUser(createOrg("pro", { billing_day: 15, monthly_limit: 20 }));
    assert.deepEqual(await collectStatuses(3, () => user.post("/batch")), [201, 201, 402]);
    await environment.advance(DAY);
    assert.equal(getRemaining(await user.post("/batch")).monthly, 10);
  });

  test("search has its own limit on each plan", async () => {
    for (const [plan, limit] of Object.entries({ free: 5, pro: 60 })) {
      const user = createUser(createOrg(plan));
      assert.deepEqual(await countConcurrent(limit + 2, () => user.get("/search?q=a")), { 200: limit, 429: 2 });
      assert.equal((await user.get("/items")).status, 200);
    }
  });

  test("reads and writes are limited apart", async () => {
    const user = createUser(createOrg("free"));
    for (let second = 0; second < 6; second++) {
      assert.deepEqual(await countConcurrent(10, () => user.post("/items")), { 201: 10 });
      await environment.advance(SECOND);
    }
    assertRejection(await user.send("DELETE", "/items/1"), 429, "rate_limited", /writes/);
    assert.equal(getRemaining(await user.get("/items")).reads, 299);
  });

  test("a completion costs what the origin reports, and a retried one is billed once", async () => {
    const user = createUser(createOrg("free"));
    const options = { key: "a", origin: respondWith(200, "{}", { "x-tokens-used": "1200" }) };
    await user.post("/completions", options);
    assert.ok(isReplay(await user.post("/completions", options)));
    assert.equal(getRemaining(await user.post("/completions"))["completion-tokens"], 50_000 - 1200 - 1);
  });

  test("an IP address gets 5 logins, with or without a token", async () => {
    const callers = [environment.createAnonymousCaller(), createUser(createOrg("pro"))];
    const counts = await countConcurrent(12, (index) => callers[index % 2].post("/login", fromAddress("192.0.2.1")));
    assert.deepEqual(counts, { 201: 5, 429: 7 });
    assert.equal((await callers[0].post("/login", fromAddress("192.0.2.2"))).status, 201);
  });

  test("an internal token is exempt, and spends nothing", async () => {
    const org = createOrg("free");
    const internal = createUser({ ...org, plan: "internal" });
    assert.deepEqual(await countConcurrent(20, () => internal.get("/search")), { 200: 20 });
    const expected = { "per-second": 9, daily: 999, search: 4, reads: 299, "per-user": 499 };
    assert.deepEqual(getRemaining(await createUser(org).get("/search")), expected);
  });

  test("a JWT needs no lookup, and shares its organisation's limits with API keys", async () => {
    const org = createOrg("pro", { billing_day: 15, monthly_limit: 250_000 });
    const token = await new SignJWT({ iss: "https://auth.example.com/", aud: "api", sub: "user-jwt", org })
      .setProtectedHeader({ alg: "ES256", kid: "1" })
      .setExpirationTime(new Date(environment.now + HOUR))
      .sign(privateKey);
    const jwtUser = Object.assign(environment.createAnonymousCaller(), { token });
    assert.equal(getRemaining(await createUser(org).get("/items")).monthly, 249_999);
    const remaining = getRemaining(await jwtUser.get("/items"));
    assert.deepEqual([remaining.monthly, remaining["per-user"], jwtUser.lookups.length], [249_998, 9999, 0]);
    assertRejection(await environment.createAnonymousCaller().get("/items"), 401, "unauthorized");
  });
});

describe("github-api.toml", async () => {
  const environment = await createSharedEnvironment({ toml: "examples/github-api.toml" });
  const createAccount = (fields) => environment.createCaller({ account: `a${++serial}`, kind: "standard", ...fields });

  test("the primary limit depends on the kind of account", async () => {
    for (const [fields, primary] of [
      [{}, 5000],
      [{ kind: "actions" }, 1000],
      [{ kind: "enterprise-cloud" }, 15_000],
      [{ hourly_limit: 6500 }, 6500],
    ]) {
      const { headers } = await createAccount(fields).get("/user");
      assert.equal(headers["ratelimit-policy"], `"points";q=900;w=60, "primary";q=${primary};w=3600`);
    }
  });

  test("an unauthenticated address gets 60 reads an hour", async () => {
    const readPublicData = () => environment.createAnonymousCaller().get("/meta", fromAddress("192.0.2.1"));
    assert.deepEqual(countStatuses(await runPooled(61, 4, readPublicData)), { 200: 60, 429: 1 });
    await environment.advance(MINUTE);
    assert.equal((await readPublicData()).status, 429);
  });

  test("a write costs 5 points, and 80 a minute may create content", async () => {
    const account = createAccount();
    const responses = await runPooled(81, 8, () => account.post("/repos/octo/hello/issues"));
    assert.deepEqual(countStatuses(responses), { 201: 80, 429: 1 });
    assert.deepEqual(getRemaining(await account.get("/user")), { points: 499, primary: 4919 });
    await environment.advance(MINUTE);
    assert.equal(getRemaining(await account.post("/repos/octo/hello/pulls"))["content-per-hour"], 419);
  });

  test("100 requests may run at once", async () => {
    const [account, origin] = [createAccount(), createGate()];
    const running = countConcurrent(100, () => account.get("/user", { origin }));
    await waitUntil(() => origin.waiting.length === 100);
    assertRejection(await account.get("/user"), 429, "too_many_concurrent");
    origin.release(200);
    assert.deepEqual(await running, { 200: 100 });
  });
});
