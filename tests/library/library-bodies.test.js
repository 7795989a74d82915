// The Hono middleware with a request body that was read before it: tests/library/body-worker.js.
import assert from "node:assert/strict";
import { randomUUID } from "node:crypto";
import { readFileSync } from "node:fs";
import { describe, test } from "node:test";
import { send, waitUntil } from "../support/client.js";
import { isReplay } from "../support/environment.js";
import { HONO_VERSIONS } from "./hono-versions.js";
import { startLibraryWorker } from "./start.js";

const { url, logs } = await startLibraryWorker("body-worker.js");
const getRunCount = async () => (await send(url, "/runs")).json;

const FILE_BYTES = [0, 0xff, 13, 10, 45, 45, 0xfe];
const NOTE = "شاي\n+&= \u{fffd}";

/** Its preamble and its header names are not what a serializer would write. */
function createMultipart({ note = NOTE, fileName = "شاي.png", fileBytes = FILE_BYTES, boundary = "First-1" } = {}) {
  const body = Buffer.concat([
    Buffer.from(`preamble\r\n--${boundary}\r\ncontent-disposition: form-data; name="note"\r\n\r\n${note}\r\n`),
    Buffer.from(`--${boundary}\r\ncontent-disposition: form-data; name="file"; filename="${fileName}"\r\n`),
    Buffer.from("content-type: image/png\r\n\r\n"),
    Buffer.from(fileBytes),
    Buffer.from(`\r\n--${boundary}--\r\n`),
  ]);
  return { type: `multipart/form-data; boundary="${boundary}"`, body };
}
const createUrlencoded = (note) => ({
  type: "application/x-www-form-urlencoded",
  body: `note=${encodeURIComponent(note)}&tag=a`,
});
const createJson = (note) => ({ type: "application/json", body: JSON.stringify({ note }, null, 2) });

const FORM_READERS = ["formData", "parseBody", "validator.form"];
const FORMATS = {
  multipart: {
    request: createMultipart(),
    otherRequests: [{ note: NOTE.replace("\n", "\r\n") }, { fileName: "c" }, { fileBytes: [0xfe] }].map(
      createMultipart,
    ),
    parsers: FORM_READERS,
    expectedFields: [
      ["note", NOTE],
      ["file", { name: "شاي.png", type: "image/png", bytes: FILE_BYTES }],
    ],
  },
  urlencoded: {
    request: createUrlencoded(NOTE),
    otherRequests: [createUrlencoded("other")],
    parsers: FORM_READERS,
    expectedFields: [
      ["note", NOTE],
      ["tag", "a"],
    ],
  },
  json: {
    request: createJson(NOTE),
    otherRequests: [createJson("other")],
    parsers: ["json", "validator.json"],
    expectedFields: [["note", NOTE]],
  },
};

/** Parses a body with Node's own parsers, and returns its fields as the Worker serializes them. */
async function parseFields(body, type) {
  const response = new Response(Buffer.from(body), { headers: { "content-type": type } });
  if (type === "application/json") return Object.entries(await response.json());
  const serializeFile = async (file) => ({ name: file.name, type: file.type, bytes: [...(await file.bytes())] });
  const fields = [...(await response.formData())];
  return Promise.all(fields.map(async ([name, value]) => [name, value.name ? await serializeFile(value) : value]));
}

test("the oldest Hono under test is the oldest in the peer range", () => {
  const { peerDependencies, devDependencies } = JSON.parse(
    readFileSync(new URL("../../package.json", import.meta.url)),
  );
  assert.equal(devDependencies["hono-4.0"], peerDependencies.hono.replace(">=", "npm:hono@"));
});

for (const version of Object.keys(HONO_VERSIONS)) {
  const post = (query, key, { type, body }, method = "POST") =>
    send(url, `/?version=${version}&${query}`, {
      method,
      body,
      headers: { "content-type": type, "idempotency-key": key },
    });

  describe(version, () => {
    for (const [format, { request, otherRequests, parsers, expectedFields }] of Object.entries(FORMATS)) {
      const byteReaders = format === "multipart" ? ["arrayBuffer", "blob"] : ["arrayBuffer", "blob", "text"];
      for (const before of [...parsers, ...byteReaders]) {
        test(`${format} after ${before}: a retry replays, and a different body gets 422`, async () => {
          for (const query of [`before=${before}`, `before=${before}&exact`]) {
            const key = randomUUID();
            const [first, retry] = [await post(query, key, request), await post(query, key, request)];
            assert.deepEqual([first.status, retry.status, isReplay(retry)], [200, 200, true], first.text);
            for (const other of otherRequests) assert.equal((await post(query, key, other)).status, 422);
            if (format !== "multipart") continue;
            const { status } = await post(query, key, createMultipart({ boundary: "Second-22" }));
            assert.equal(status, query.endsWith("exact") ? 422 : 200);
          }
        });

        test(`${format} after ${before}: the handler reads a body that matches its type and length`, async () => {
          const rawParser = `raw.${parsers[0]}`;
          // With or without the gateway, Hono 4.0 derives only JSON and text from a cached arrayBuffer, and
          // only from the one that its validators cache.
          const isCacheUnusable = version === "hono-4.0" && before === "arrayBuffer";
          const readers = isCacheUnusable ? ["arrayBuffer"] : [...parsers, ...byteReaders];
          for (const after of [...readers, rawParser, "raw.arrayBuffer"]) {
            for (const key of [randomUUID(), undefined]) {
              const response = await post(`before=${before}&after=${after}&after=${before}`, key, request);
              assert.equal(response.status, 200, `${after}: ${response.text}`);
              const { values, headers } = response.json;
              assert.equal(headers["content-type"], request.type);
              if ([...parsers, rawParser].includes(after)) {
                assert.deepEqual(values[0], expectedFields, after);
                continue;
              }
              assert.equal(Number(headers["content-length"]), Buffer.from(values[0]).length, after);
              assert.deepEqual(await parseFields(values[0], request.type), expectedFields, after);
            }
          }
        });
      }
    }

    test("a rebuilt form keeps the quotes and backslashes of a file's name", async () => {
      const request = createMultipart({ fileName: String.raw`a \"b\" \\.png` });
      const { json } = await post("before=formData&after=raw.formData", randomUUID(), request);
      assert.equal(json.values[0][1][1].name, String.raw`a "b" \.png`);
    });

    test("a body that cannot be recovered is an error that names the cause, and nothing runs", async () => {
      const latin1Text = { type: "text/plain", body: Buffer.from("café", "latin1") };
      const runCount = await getRunCount();
      for (const [before, request, expectedMessage] of [
        ["raw.text", createJson(NOTE), /^bawaba: .*through c\.req\.raw/],
        ["text", latin1Text, /^bawaba: .*c\.req\.text\(\).*not UTF-8/],
      ]) {
        const { status, text } = await post(`before=${before}`, randomUUID(), request);
        assert.equal(status, 500);
        assert.match(text, expectedMessage);
      }
      assert.equal(await getRunCount(), runCount);
    });

    test("after a read that failed, the handler gets the body if Hono has kept it, and otherwise does not run", async () => {
      const runCount = await getRunCount();
      const response = await post("before=json&after=raw.text", randomUUID(), { type: "application/json", body: "{" });
      if (version !== "hono-4.0") return assert.deepEqual(response.json.values, ["{"]);
      assert.match(response.text, /^bawaba: .*c\.req\.json\(\) failed/);
      assert.equal(await getRunCount(), runCount);
    });

    test("identify may read the body only after an earlier middleware has", async () => {
      const [request, runCount] = [createJson(NOTE), await getRunCount()];
      logs.length = 0;
      assert.equal((await post("identify=text", randomUUID(), request)).status, 502);
      await waitUntil(() => /identify read the request body/.test(logs.join("\n")), "the cause in the log", 5000);
      assert.equal(await getRunCount(), runCount);
      assert.equal((await post("before=text&identify=text", randomUUID(), request)).status, 200);
    });

    test("a GET whose body was read is forwarded", async () => {
      const { json } = await post("before=text&after=text", undefined, { type: "text/plain", body: "query" }, "GET");
      assert.deepEqual(json.values, ["query"]);
    });
  });
}
