import { env, exports } from "cloudflare:workers";
import { resetGateway } from "bawaba/testing";
import { sign } from "hono/jwt";
import { beforeEach, expect, test, vi } from "vitest";

// A stopped clock keeps each test within one window. It is in the future, so that no alarm is due.
vi.setSystemTime("2040-01-02T00:00:00Z");
beforeEach(resetGateway);

const send = (path: string, init?: RequestInit) => exports.default.fetch(`https://notes.example.com${path}`, init);

async function createClient(team: string, plan = "free") {
  const Authorization = `Bearer ${await sign({ team, key: `${team}-1`, plan }, env.SIGNING_SECRET, "HS256")}`;
  return {
    listNotes: () => send("/notes", { headers: { Authorization } }),
    addNote: (key: string, text: string) =>
      send("/notes", {
        method: "POST",
        headers: { Authorization, "Idempotency-Key": key },
        body: JSON.stringify({ text }),
      }),
  };
}

test("only the health check is public", async () => {
  expect((await send("/health")).status).toBe(200);
  expect((await send("/notes")).status).toBe(401);
  const forged = await send("/notes", { headers: { Authorization: "Bearer forged" } });
  expect(await forged.json()).toEqual({ error: "The API key is not valid" });
});

test("a retried write adds one note", async () => {
  const client = await createClient("retry");
  const [first, second] = [await client.addNote("note-1", "milk"), await client.addNote("note-1", "milk")];
  expect([first.status, second.status, second.headers.get("Idempotency-Replay")]).toEqual([201, 201, "1"]);
  expect(await (await client.listNotes()).json()).toEqual({ notes: [{ id: 1, text: "milk" }] });
});

test.for([1, 2])("the free plan has 10 requests a minute in each test (%i)", async () => {
  const client = await createClient("busy");
  const statuses = [];
  for (let index = 0; index < 12; index++) statuses.push((await client.listNotes()).status);
  expect(statuses).toEqual([...Array(10).fill(200), 429, 429]);
});

test("resetGateway deletes records and the counts of a burst, and keeps the app's storage", async () => {
  const client = await createClient("reset", "pro");
  await client.addNote("note-1", "milk");
  await Promise.all(Array.from({ length: 30 }, client.listNotes));
  await resetGateway();
  // The burst's background tasks would have written their counts by then.
  await scheduler.wait(1500);
  const response = await client.addNote("note-1", "milk");
  expect(response.headers.get("X-RateLimit-Remaining")).toBe("599");
  expect(await response.json()).toEqual({ id: 2, text: "milk" });
});

test("an operator can raise a team's limit", async () => {
  const override = await send("/_gateway/stores/raised/limits", {
    method: "PUT",
    headers: { Authorization: "Bearer admin-token" },
    body: JSON.stringify({ requests_per_minute: 50 }),
  });
  expect(override.status).toBe(200);
  const response = await (await createClient("raised")).listNotes();
  expect(response.headers.get("X-RateLimit-Limit")).toBe("50");
});
