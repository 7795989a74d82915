// The kinds of traffic. Each round has tenants of its own, and stays inside the limits of its policy.
import { hash } from "node:crypto";
import { getJwtSettings, signJwt } from "./jwt.js";
import { getDocument } from "./origin.js";

/** @typedef {import("./load.js").Call} Call */

/**
 * @typedef {object} Round
 * @property {Call[]} prepare sent first, and not timed
 * @property {Call[][]} timed batches, each sent after a pause if there are several
 * @property {number} [connections] 32 unless given
 */

/**
 * Shapes with one deployment run in the same processes, and share their warm-up.
 * @typedef {object} Deployment
 * @property {import("./workers.js").StartOptions["editPolicy"]} [editPolicy] implies that only Bawaba runs
 * @property {Record<string, unknown>} [extraVars]
 * @property {{ createCalls: () => Call[], maxDuration?: number, describe?: (sentCount: number) => string }} [population]
 *   the state to create first; `describe` returns a suffix for the shapes' names
 */

/**
 * @typedef {object} Shape
 * @property {string} name
 * @property {() => Round | Promise<Round>} createRound
 * @property {boolean} [bawabaOnly] whether only Bawaba has the feature
 * @property {Deployment} [deployment]
 */

export const [ADMIN_TOKEN, PAGE_ORIGIN] = ["bench", "https://app.example.com"];
const [KB, MIB] = [1000, 1 << 20];
let serial = 0;

/** @type {<T>(count: number, createItem: (index: number) => T) => T[]} */
export const createArray = (count, createItem) => Array.from({ length: count }, (_, index) => createItem(index));

/** New tokens. Adjacent tokens belong to different stores. */
export function createInstallTokens(count = 36, perStore = 4) {
  const stores = createArray(count / perStore, () => ++serial);
  return createArray(count, (index) => `${stores[index % stores.length]}.${index}`);
}

export const createMerchantTokens = (count = 9) => createArray(count, () => `${++serial}.`);

/**
 * Tenants do not call in a fixed order, so the calls are shuffled, the same way for every Worker.
 * @type {(tokens: string[], callsPerToken: number, call: (token: string, callIndex: number) => Call) => Call[]}
 */
const buildCalls = (tokens, callsPerToken, call) =>
  createArray(callsPerToken, (callIndex) => tokens.map((token) => call(token, callIndex)))
    .flat()
    .map((call, index) => ({ call, sortKey: hash("md5", `${index}`, "buffer").readUInt32BE() }))
    .sort((a, b) => a.sortKey - b.sortKey)
    .map(({ call }) => call);

/** @typedef {{ path?: string, size?: number, responseSize?: number, status?: number, headers?: object }} Options */

/** @type {(token: string, options?: Options) => Call} */
export const buildRead = (token, { path = "/v1/orders", responseSize = 200, status = 200, headers } = {}) => ({
  method: "GET",
  path: `${path}?${responseSize}`,
  headers: { authorization: `Bearer ${token}`, ...headers },
  status,
});

/** @type {(token: string, key: unknown, options?: Options) => Call} */
export const buildWrite = (token, key, { size = KB, responseSize = KB, status = 201, ...rest } = {}) => {
  const call = buildRead(token, { responseSize, status, ...rest });
  const writeHeaders = { "content-type": "application/json", "idempotency-key": `order-${key}` };
  return { ...call, method: "POST", headers: { ...call.headers, ...writeHeaders }, body: getDocument(size) };
};

/** @type {(tokens: string[], callsPerToken: number, options?: Options) => Round} */
const buildReadRound = (tokens, callsPerToken, options) => ({
  prepare: buildCalls(tokens, 1, (token) => buildRead(token)),
  timed: [buildCalls(tokens, callsPerToken, (token) => buildRead(token, options))],
});

/** @type {(tokens: string[], callsPerToken: number, options?: Options) => Round} */
const buildWriteRound = (tokens, callsPerToken, options) => ({
  prepare: buildCalls(tokens, 1, (token) => buildWrite(token, "first")),
  timed: [buildCalls(tokens, callsPerToken, (token, callIndex) => buildWrite(token, callIndex, options))],
});

/** @type {(tokens: string[], callsPerToken: number, firstOptions?: Options, repeatOptions?: Options) => Round} */
const buildRepeatRound = (tokens, callsPerToken, firstOptions, repeatOptions = firstOptions) => ({
  prepare: buildCalls(tokens, 2, (token, callIndex) => buildWrite(token, callIndex, firstOptions)),
  timed: [buildCalls(tokens, callsPerToken, (token, callIndex) => buildWrite(token, callIndex % 2, repeatOptions))],
});

/** @returns {Round} */
function buildRejectionRound() {
  const tokens = createInstallTokens(12);
  const timed = [buildCalls(tokens, 600, (token) => buildRead(token, { status: 429 }))];
  return { prepare: buildCalls(tokens, 120, (token) => buildRead(token)), timed };
}

/**
 * A batch has one install of each store. Each is called again before its object can be evicted.
 * @returns {Round}
 */
function buildSparseReadRound() {
  const prepare = createInstallTokens(4 * 36).map((token) => buildRead(token));
  return { prepare, timed: createArray(4, (batch) => prepare.slice(batch * 36).slice(0, 36)), connections: 1 };
}

/** @returns {Shape[]} */
function buildManyInstallsShapes() {
  const [stores, storesPerRound] = [createArray(1250, () => ++serial), 250];
  const createCalls = () => stores.flatMap((store) => createArray(4, (install) => buildRead(`${store}.${install}`)));
  let readCount = 0;
  // The oldest stores come first, whose objects have been evicted. A new token makes every Worker look it up.
  const buildIdleRead = () => buildRead(`${stores[readCount % stores.length]}.0.${readCount++}`);
  // The peer sets an alarm for the end of each object's window. Thousands of them would run during the timed reads.
  const extraVars = { PEER_WINDOW_MS: 3_600_000 };
  return withDeployment({ population: { createCalls }, extraVars }, [
    { name: "Reads beside 5,000 installs", createRound: () => buildReadRound(createInstallTokens(), 118) },
    {
      name: "Reads of 5,000 idle installs",
      createRound: () => ({ prepare: [], timed: [createArray(storesPerRound, buildIdleRead)] }),
    },
  ]);
}

/**
 * A policy whose only limits are `rules`. It identifies no installs, since they would need a limit of their own.
 * @type {(policy: any, rules: object) => object}
 */
function replaceLimits(policy, rules) {
  const { install: _install, install_id: _installId, ...identity } = policy.identity;
  return { ...policy, identity, limits: { rules } };
}

/** @type {(name: string, ruleCount: number) => Shape} */
function buildRulesShape(name, ruleCount) {
  const rules = Object.fromEntries(createArray(ruleCount, (index) => [`rule-${index}`, { requests: 600 + index }]));
  return {
    name,
    createRound: () => buildReadRound(createInstallTokens(), 118),
    deployment: { editPolicy: (policy) => replaceLimits(policy, rules) },
  };
}

/** @returns {Shape[]} */
function buildIdentityShapes() {
  /** @type {Deployment["editPolicy"]} */
  const editPolicy = (policy, origin) => ({ ...policy, identity: { ...policy.identity, jwt: getJwtSettings(origin) } });
  /** @returns {Promise<Round>} */
  const buildNewJwtRound = async () => {
    const tokens = createInstallTokens();
    const signAll = async (/** @type {string[]} */ tokens) =>
      (await Promise.all(tokens.map(signJwt))).map((jwt) => buildRead(jwt));
    const prepare = await signAll(tokens);
    return { prepare, timed: [await signAll(createArray(60, () => tokens).flat())] };
  };
  return withDeployment({ editPolicy }, [
    { name: "Reads with a cached lookup", createRound: () => buildReadRound(createInstallTokens(), 118) },
    {
      name: "Reads with a cached JWT",
      createRound: async () => buildReadRound(await Promise.all(createInstallTokens().map(signJwt)), 118),
    },
    { name: "Reads with a new JWT each", createRound: buildNewJwtRound },
  ]);
}

/**
 * One store with a rule per item. A request to /v1/fill meets further rules, and so creates `countersPerItem` counters.
 * @param {number} itemCount
 * @param {number} countersPerItem
 * @param {Record<string, number>} usedItemCounts by shape name, how many items the timed reads are spread over
 * @returns {Shape[]}
 */
function buildCounterShapes(itemCount, countersPerItem, usedItemCounts) {
  const rule = { per: "header.x-item", window: "day", requests: 1_000_000 };
  const fillRules = createArray(countersPerItem - 1, (index) => [
    `fill-${index}`,
    { ...rule, routes: ["GET /v1/fill"] },
  ]);
  const rules = { item: rule, ...Object.fromEntries(fillRules) };
  const tokens = createInstallTokens(20, 20);
  /** @type {(item: number, path?: string) => Call} */
  const buildItemRead = (item, path) =>
    buildRead(tokens[item % tokens.length], { path, headers: { "x-item": `${item}` } });
  let createdItemCount = 0;
  const population = {
    createCalls: () => createArray(itemCount, (item) => buildItemRead(item, "/v1/fill")),
    maxDuration: 20_000,
    describe(/** @type {number} */ sentCount) {
      createdItemCount = sentCount;
      return ` (${(sentCount * countersPerItem).toLocaleString("en")} live)`;
    },
  };
  const shapes = Object.entries(usedItemCounts).map(([name, usedItemCount]) => ({
    name,
    createRound() {
      const buildTimedRead = (/** @type {number} */ index) =>
        buildItemRead(index % Math.min(usedItemCount, createdItemCount));
      return { prepare: [], timed: [createArray(5000, buildTimedRead)] };
    },
  }));
  return withDeployment({ population, editPolicy: (policy) => replaceLimits(policy, rules) }, shapes);
}

/** @returns {Round} */
function buildUnkeyedUploadRound() {
  const { prepare, timed } = buildReadRound(createInstallTokens(8, 1), 6);
  const uploads = timed[0].map((call) => ({ ...call, method: "PUT", body: getDocument(10 * MIB) }));
  return withTwoConnections({ prepare, timed: [uploads] });
}

/** @returns {Round} */
function buildDuplicateRound() {
  const tokens = createInstallTokens();
  const repeatFourTimes = (/** @type {Call} */ call) => createArray(4, () => call);
  const calls = buildCalls(tokens, 25, (token, callIndex) =>
    buildWrite(token, callIndex, { headers: { "x-delay": "2" } }),
  );
  return { ...buildWriteRound(tokens, 0), timed: [calls.flatMap(repeatFourTimes)] };
}

/** @returns {Round} */
function buildOverrideRound() {
  /** @type {(store: string, callIndex: number) => Call} */
  const call = (store, callIndex) => ({
    ...buildRead(ADMIN_TOKEN),
    path: `/_gateway/stores/${store}/limits`,
    ...(callIndex % 2 === 0 && { method: "PUT", body: `{"requests_per_minute":${callIndex + 1}}` }),
  });
  const stores = createMerchantTokens(36);
  return { prepare: buildCalls(stores, 1, call), timed: [buildCalls(stores, 60, call)] };
}

/** @type {(round: Round) => Round} */
const withTwoConnections = (round) => ({ ...round, connections: 2 });

/** @type {(deployment: Deployment, shapes: Shape[]) => Shape[]} */
const withDeployment = (deployment, shapes) => shapes.map((shape) => ({ ...shape, deployment }));

/** @type {Shape[]} */
export const MAIN = [
  { name: "Reads", createRound: () => buildReadRound(createInstallTokens(), 118) },
  {
    name: "Chunked reads",
    createRound: () => buildReadRound(createInstallTokens(), 118, { headers: { "x-chunks": "1" } }),
  },
  { name: "First writes, 1 KB", createRound: () => buildWriteRound(createInstallTokens(), 60) },
  { name: "Replays", createRound: () => buildRepeatRound(createInstallTokens(), 100) },
  { name: "Rejections", createRound: buildRejectionRound },
  { name: "Sparse reads", createRound: buildSparseReadRound },
];

/** @type {Shape[]} */
const SMALL_BODY_SHAPES = [
  { name: "Merchant reads", createRound: () => buildReadRound(createMerchantTokens(), 450) },
  { name: "Merchant writes", createRound: () => buildWriteRound(createMerchantTokens(), 200) },
  {
    name: "Reads by the alias",
    createRound: () => buildReadRound(createInstallTokens(), 118, { path: "/api/v1/orders" }),
  },
  {
    name: "Reads from a page",
    createRound: () => buildReadRound(createInstallTokens(), 118, { headers: { origin: PAGE_ORIGIN } }),
  },
  {
    name: "Group writes",
    createRound: () => buildWriteRound(createInstallTokens(64, 1), 28, { path: "/v1/store/home-sections" }),
  },
  {
    name: "Reused keys (422)",
    createRound: () => buildRepeatRound(createInstallTokens(), 100, {}, { size: 900, status: 422 }),
  },
  { name: "Waiting duplicates", createRound: buildDuplicateRound, bawabaOnly: true },
  { name: "Overrides API", createRound: buildOverrideRound, bawabaOnly: true },
];

/** @type {Shape[]} */
const MEDIUM_BODY_SHAPES = [
  {
    name: "Streamed writes",
    createRound: () => buildWriteRound(createInstallTokens(), 30, { headers: { "x-chunks": "5" } }),
  },
  { name: "Reads of 100 KB", createRound: () => buildReadRound(createInstallTokens(), 60, { responseSize: 100 * KB }) },
  { name: "Writes of 100 KB", createRound: () => buildWriteRound(createInstallTokens(), 25, { size: 100 * KB }) },
  {
    name: "Writes with 100 KB responses",
    createRound: () => buildWriteRound(createInstallTokens(), 20, { responseSize: 100 * KB }),
  },
  {
    name: "Replays of 100 KB",
    createRound: () => buildRepeatRound(createInstallTokens(), 40, { responseSize: 100 * KB }),
  },
];

/** @type {Shape[]} */
const LARGE_BODY_SHAPES = [
  {
    name: "Reads of 10 MiB",
    createRound: () => withTwoConnections(buildReadRound(createInstallTokens(8, 1), 6, { responseSize: 10 * MIB })),
  },
  {
    name: "Writes of 10 MiB",
    createRound: () => withTwoConnections(buildWriteRound(createInstallTokens(8, 1), 3, { size: 10 * MIB })),
  },
  { name: "Unkeyed uploads of 10 MiB", createRound: buildUnkeyedUploadRound },
  // The peer keeps a response in one row, so it cannot store these.
  {
    name: "Writes with 10 MiB responses",
    createRound: () => withTwoConnections(buildWriteRound(createInstallTokens(8, 1), 2, { responseSize: 10 * MIB })),
    bawabaOnly: true,
  },
  {
    name: "Replays of 10 MiB",
    createRound: () => withTwoConnections(buildRepeatRound(createInstallTokens(4, 1), 8, { responseSize: 10 * MIB })),
    bawabaOnly: true,
  },
];

/** @type {Shape[]} */
export const BREADTH = [
  ...[SMALL_BODY_SHAPES, MEDIUM_BODY_SHAPES, LARGE_BODY_SHAPES].flatMap((shapes) => withDeployment({}, shapes)),
  buildRulesShape("Reads under 1 rule", 1),
  buildRulesShape("Reads under 50 rules", 50),
  ...buildIdentityShapes(),
  ...buildCounterShapes(10, 1, { "Few counters": 10 }),
  ...buildCounterShapes(5000, 20, { "Many counters, 10 in use": 10, "Many counters, a different one each read": 5000 }),
  ...buildManyInstallsShapes(),
];
