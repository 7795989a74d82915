// Wraps a build of the Worker for the upgrade tests: it sets the clock, and captures and relays RPC messages.
import { env } from "cloudflare:workers";

/**
 * POST /__controls assigns to it. The clock is at `frozenAt`, or else `clockOffset` ms ahead of the real one.
 * A capture also sets `delaysLeaseReturns` and `isDirectoryUnreachable`.
 */
const controls = { ...env.TEST_CONTROLS };

const realNow = Date.now;
Date.now = () => controls.frozenAt ?? realNow() + controls.clockOffset;
const { default: worker, ...classes } = await import("./worker.js");

const instrumentClass = (BaseClass) =>
  class extends BaseClass {
    ask(packet) {
      if (controls.isDirectoryUnreachable && this.ctx.id.name.startsWith("directory/")) {
        throw new Error("injected: the directory is unreachable");
      }
      return super.ask(packet);
    }

    /** Returns the row of state, and the keys and values in the tables `counters` and `callers`, in hex. */
    inspect() {
      const { kv, sql } = this.ctx.storage;
      const tables = [...sql.exec("SELECT name FROM sqlite_master WHERE name IN ('counters', 'callers')").raw()].flat();
      const readRows = (table) => [...sql.exec(`SELECT key, lower(hex(value)) FROM ${table}`).raw()];
      return { state: kv.get("state").toHex(), rows: Object.fromEntries(tables.map((name) => [name, readRows(name)])) };
    }
  };

export class Install extends instrumentClass(classes.Install) {}
export class Store extends instrumentClass(classes.Store) {}

/**
 * A packet is a string, or an array of that string and a body. From version 2 on, the string is `text`.
 * In version 1 it has one byte in each code unit, and `message` is those bytes in hex.
 */
function encodePacket({ message, text = String.fromCharCode(...Uint8Array.fromHex(message)), body }) {
  return body === undefined ? text : [text, Uint8Array.fromBase64(body)];
}

function decodePacket(packet) {
  const [text, body] = Array.isArray(packet) ? packet : [packet];
  if (/^\d+ /.test(text)) return { text, body: body?.toBase64() };
  const bytes = Array.from(text, (unit) => unit.charCodeAt(0).toString(16).padStart(2, "0"));
  return { message: bytes.join(""), body: body?.toBase64() };
}

async function callObject({ binding, object }, packet) {
  const replyPacket = await env[binding].getByName(object).ask(packet);
  const { text, message } = decodePacket(replyPacket);
  return { replyPacket, reply: text ?? message };
}

/** In the order of their replies. */
const capturedCalls = [];

/** Captures each `ask` call through `binding`. */
function captureCalls(binding) {
  const getByName = (object) => ({
    async ask(packet) {
      const call = { binding, object, ...decodePacket(packet) };
      while (controls.delaysLeaseReturns && call.text.startsWith("2 ReturnLease ")) await scheduler.wait(10);
      const { replyPacket, reply } = await callObject(call, packet);
      capturedCalls.push({ ...call, reply });
      return replyPacket;
    },
  });
  return { getByName };
}

/** The Worker keeps its caches and leases only for as long as it gets the same `env` object. */
const capturingEnv = { ...env, INSTALL: captureCalls("INSTALL"), STORE: captureCalls("STORE") };

export default {
  async fetch(request, env, ctx) {
    const { pathname } = new URL(request.url);
    if (pathname === "/__calls") return Response.json(capturedCalls.splice(0));
    if (pathname === "/__controls") return Response.json(Object.assign(controls, await request.json()));
    if (pathname === "/__inspect") {
      const { binding, object } = await request.json();
      return Response.json(await env[binding].getByName(object).inspect());
    }
    if (pathname === "/__ask") {
      const call = await request.json();
      return Response.json((await callObject(call, encodePacket(call))).reply);
    }
    return worker.fetch(request, env.TEST_CAPTURE ? capturingEnv : env, ctx);
  },
};
