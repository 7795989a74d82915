// Wraps a build of the Worker for the upgrade tests: it sets the clock, and captures and relays RPC messages.
import { env } from "cloudflare:workers";

/** POST /__controls assigns to it. The clock is at `frozenAt`, or else `clockOffset` ms ahead of the real one. */
const controls = { ...env.TEST_CONTROLS };

const realNow = Date.now;
Date.now = () => controls.frozenAt ?? realNow() + controls.clockOffset;
const { default: worker, Install, Store } = await import("./worker.js");

export { Install, Store };

/** A version-1 packet is a string with one byte in each code unit, or an array of that string and a body. */
function encodePacket({ message, body }) {
  const text = String.fromCharCode(...Uint8Array.fromHex(message));
  return body === undefined ? text : [text, Uint8Array.fromBase64(body)];
}

function decodePacket(packet) {
  const [text, body] = Array.isArray(packet) ? packet : [packet];
  const bytes = Array.from(text, (unit) => unit.charCodeAt(0).toString(16).padStart(2, "0"));
  return { message: bytes.join(""), body: body?.toBase64() };
}

const capturedCalls = [];

/** Captures each `ask` call through `binding`. With a `stubReply`, the object is not called. */
function captureCalls(binding, stubReply) {
  const getByName = (object) => ({
    async ask(packet) {
      if (stubReply) return encodePacket({ message: stubReply });
      const call = { binding, object, ...decodePacket(packet) };
      capturedCalls.push(call);
      const reply = await env[binding].getByName(object).ask(packet);
      call.reply = decodePacket(reply).message;
      return reply;
    },
  });
  return { getByName };
}

export default {
  async fetch(request, env, ctx) {
    const { pathname } = new URL(request.url);
    if (pathname === "/__calls") return Response.json(capturedCalls.splice(0));
    if (pathname === "/__controls") return Response.json(Object.assign(controls, await request.json()));
    if (pathname === "/__ask") {
      const call = await request.json();
      const reply = await env[call.binding].getByName(call.object).ask(encodePacket(call));
      return Response.json(decodePacket(reply).message);
    }
    if (!env.TEST_CAPTURE) return worker.fetch(request, env, ctx);
    const stubReply = request.headers.get("x-stub-reply");
    const bindings = { INSTALL: captureCalls("INSTALL", stubReply), STORE: captureCalls("STORE", stubReply) };
    return worker.fetch(request, { ...env, ...bindings }, ctx);
  },
};
