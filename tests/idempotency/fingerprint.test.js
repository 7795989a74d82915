// Which requests are the same request, and which callers share a record.
import assert from "node:assert/strict";
import { randomBytes } from "node:crypto";
import { test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { readPage } from "../support/docs.js";
import { assertRejection, createEnvironment, createSharedEnvironment, isReplay } from "../support/environment.js";
import { respondWith, sendJson } from "../support/origin.js";
import { KIB, readPersistedBytes, STARTER } from "../support/scenarios.js";

const starter = await createSharedEnvironment({ toml: STARTER });
const shipped = await createSharedEnvironment();

/** The request options of a form. `fields` holds each part's Content-Disposition parameters and content. */
function encodeForm(boundary, fields, contentType = `multipart/form-data; boundary=${boundary}`) {
  const parts = fields.flatMap(([parameters, content]) => [
    `--${boundary}\r\nContent-Disposition: form-data; ${parameters}\r\n\r\n`,
    content,
    "\r\n",
  ]);
  const body = Buffer.concat([...parts, `--${boundary}--\r\n`].map((part) => Buffer.from(part)));
  return { body, headers: { "content-type": contentType } };
}

const FIELDS = [
  ['name="amount"', "10"],
  ['name="file"; filename="a.txt"', "content"],
];

test("by default, a key is bound to its query", async () => {
  for (const [first, second] of [
    ["?amount=10", "?amount=9999"],
    ["?amount=10", ""],
    ["", "?amount=10"],
    ["?amount=10", "?amount=10&amount=9999"],
    ["?a=1&b=2", "?a=1%26b=2"],
    ["?to=Ann", "?to=ann"],
  ]) {
    const caller = starter.createMerchant();
    await caller.post(`/v1/payouts${first}`, { key: "k" });
    assertRejection(await caller.post(`/v1/payouts${second}`, { key: "k" }), 422, "idempotency_key_reuse");
    assert.ok(isReplay(await caller.post(`/v1/payouts${first}`, { key: "k" })), first);
    assert.equal(caller.seen.length, 1);
  }
});

test("by default, a form that is sent with a new boundary replays, and the origin gets it unchanged", async () => {
  const largeFields = [...FIELDS, ['name="image"; filename="a.bin"', randomBytes(700 * KIB)]];
  for (const fields of [FIELDS, largeFields]) {
    const [caller, form] = [starter.createMerchant(), encodeForm("first", fields)];
    const first = await caller.postOrder("k", form);
    for (const [boundary, contentType] of [
      ["other"],
      ["0123456789".padStart(70, "-")],
      ["with space:1", 'multipart/form-data; boundary="with space:1"'],
      ["MixedCase", "Multipart/Form-Data;charset=utf-8;BOUNDARY=MixedCase"],
      ["leading", "multipart/form-data; boundary=leading; charset=utf-8"],
    ]) {
      const retry = await caller.postOrder("k", encodeForm(boundary, fields, contentType));
      assert.deepEqual([retry.status, isReplay(retry), retry.text], [201, true, first.text], boundary);
    }
    assert.equal(caller.seen.length, 1);
    assert.ok(caller.seen[0].body.equals(form.body));
    assert.equal(caller.seen[0].headers["content-type"], form.headers["content-type"]);
  }
});

test("a form replays when its boundaries are split across chunks", async () => {
  const caller = starter.createMerchant();
  await caller.postOrder("k", encodeForm("first", FIELDS));
  const { body, headers } = encodeForm("a-second-boundary", FIELDS);
  const call = caller.open("POST", "/v1/orders", { key: "k", headers });
  for (let offset = 0; offset < body.length; offset += 7) {
    call.request.write(body.subarray(offset, offset + 7));
    // The delay is the input: a slow client, whose writes are not coalesced.
    await sleep(3);
  }
  call.request.end();
  const retry = await call.done;
  assert.deepEqual([retry.status, isReplay(retry)], [201, true]);
});

test("forms that differ in more than their boundary are different requests", async () => {
  const encodeNote = (boundary, content) => encodeForm(boundary, [['name="note"', content]]);
  const mergedContent = `10Content-Disposition: form-data; ${FIELDS[1][0]}\r\n\r\ncontent`;
  for (const [first, second] of [
    [encodeForm("one", FIELDS), encodeForm("two", [['name="amount"', "99"], FIELDS[1]])],
    [encodeForm("one", FIELDS), encodeForm("two", [FIELDS[0], ['name="file"; filename="b.txt"', "content"]])],
    [encodeForm("one", FIELDS), encodeForm("two", FIELDS.toReversed())],
    [encodeForm("one", FIELDS), encodeForm("two", [['name="amount"', mergedContent]])],
    [encodeNote("10", "pay 10"), encodeNote("99", "pay 99")],
    [encodeNote("one", "a --one b"), encodeNote("two", "a --two b")],
    [encodeForm("one", FIELDS, "text/plain; boundary=one"), encodeForm("two", FIELDS, "text/plain; boundary=two")],
    [encodeForm("one", FIELDS, "multipart/form-data"), encodeForm("two", FIELDS, "multipart/form-data")],
  ]) {
    const caller = starter.createMerchant();
    assert.equal((await caller.postOrder("k", first)).status, 201);
    assertRejection(await caller.postOrder("k", second), 422, "idempotency_key_reuse");
  }
});

test("the shipped policy compares a form byte for byte, and ignores the query", async () => {
  const caller = shipped.createMerchant();
  await caller.postOrder("k", encodeForm("one", FIELDS));
  assertRejection(await caller.postOrder("k", encodeForm("two", FIELDS)), 422, "idempotency_key_reuse");
  assert.ok(isReplay(await caller.post("/v1/orders?other", { key: "k", ...encodeForm("one", FIELDS) })));
});

test("each combination of vary_headers values has its own lookup and its own record", async (t) => {
  const environment = await createEnvironment(t, {
    toml: STARTER,
    policy: ({ identity }) => Object.assign(identity, { vary_headers: ["Stripe-Account", "X-Region"] }),
  });
  const caller = environment.createMerchant();
  const combinations = [
    [undefined, undefined],
    ["acct_1", undefined],
    ["acct_2", undefined],
    ["ACCT_1", undefined],
    [undefined, "acct_1"],
    ["a", "bc"],
    ["ab", "c"],
    ["a/b", "c"],
    ["a", "b/c"],
  ];
  const sendAll = async () => {
    const responses = [];
    for (const [account, region] of combinations) {
      responses.push(await caller.postOrder("k", { headers: { "stripe-account": account, "x-region": region } }));
    }
    return responses;
  };
  const [firsts, retries] = [await sendAll(), await sendAll()];
  for (const [index, first] of firsts.entries()) {
    assert.deepEqual([first.status, isReplay(first)], [201, false], first.text);
    assert.deepEqual([isReplay(retries[index]), retries[index].text], [true, first.text]);
  }
  for (const requests of [caller.lookups, caller.seen]) {
    assert.deepEqual(
      requests.map(({ headers }) => [headers["stripe-account"], headers["x-region"]]),
      combinations,
    );
  }
});

test("under the shipped policy, X-DZ-Store selects the store, and one store's rejection spares the others", async () => {
  const caller = shipped.createCaller((response) => {
    const store = response.req.headers["x-dz-store"] ?? "default";
    if (store === "foreign") sendJson(response, 403, { error: { code: "forbidden" } });
    else sendJson(response, 200, { data: { key_id: "shared", store_id: store } });
  });
  const statuses = [];
  for (const store of ["north", "foreign", "south", undefined]) {
    statuses.push((await caller.postOrder("k", { headers: { "x-dz-store": store } })).status);
  }
  assert.deepEqual(statuses, [201, 403, 201, 201]);
  assert.deepEqual(
    caller.seen.map(({ headers }) => headers["x-gateway-store"]),
    ["north", "south", "default"],
  );
});

test("in the starter, two tokens with the same lookup response never share a record", async () => {
  const identity = { data: { key_id: "user_1", store_id: "one-user" } };
  const [writer, reader] = [starter.createCaller(identity), starter.createCaller(identity)];
  await writer.postOrder("k", { origin: respondWith(201, "client_secret") });
  const denied = await reader.postOrder("k", { origin: respondWith(403, "read-only") });
  assert.deepEqual([denied.status, denied.text, isReplay(denied)], [403, "read-only", false]);
  const retry = await writer.postOrder("k");
  assert.deepEqual([retry.text, isReplay(retry)], ["client_secret", true]);
});

test("without key_id, records outlive a restart, and the token is in no file, log or gateway header", async (t) => {
  const environment = await createEnvironment(t, { policy: ({ identity }) => delete identity.key_id });
  for (const app of [null, { install_id: 7 }]) {
    const identity = { data: { store_id: 1, app } };
    const [caller, other] = [environment.createCaller(identity), environment.createCaller(identity)];
    const first = await caller.postOrder("k", { origin: respondWith(201, "recorded-body") });
    assert.equal(first.status, 201, first.text);
    const { authorization, ...otherHeaders } = caller.seen[0].headers;
    assert.doesNotMatch(JSON.stringify(otherHeaders), /secret-token/);
    const persisted = await readPersistedBytes(environment);
    assert.deepEqual([persisted.includes("recorded-body"), persisted.includes("secret-token")], [true, false]);
    assert.deepEqual([isReplay(await caller.postOrder("k")), isReplay(await other.postOrder("k"))], [true, false]);
  }
});

test("the starter and the origin guide say that key_id never identifies a user", () => {
  for (const page of [STARTER, "docs/origin.md"]) {
    assert.ok(/never[\s/*]+a[\s/*]+user/i.test(readPage(page)), `${page} lacks "never a user"`);
  }
});
