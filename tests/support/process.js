// Runs the project's commands as a user's shell would.
import { spawn } from "node:child_process";
import { once } from "node:events";
import { mkdtempSync, rmSync } from "node:fs";
import { createServer } from "node:net";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { waitUntil } from "./client.js";
import { ROOT } from "./environment.js";

function spawnShell(command, { cwd = ROOT, env } = {}) {
  const child = spawn("bash", ["-c", command], { cwd, env: { ...process.env, ...env }, detached: true });
  const result = { output: "", stdout: "", pid: child.pid };
  for (const stream of [child.stdout, child.stderr]) {
    stream.on("data", (chunk) => {
      result.output += chunk;
      if (stream === child.stdout) result.stdout += chunk;
    });
  }
  result.ended = once(child, "close").then(([code]) => Object.assign(result, { code }));
  return result;
}

/** Runs a command until it exits. Returns its `code`, its `stdout`, and all its `output`. */
export const runCommand = (command, options) => spawnShell(command, options).ended;

/** Runs a server for the test `t`, and waits until it prints `ready`. `interrupt` is Ctrl-C. */
export async function startServer(t, command, ready, options) {
  const server = spawnShell(command, options);
  const sendSignal = (signal) => {
    if (server.code === undefined) process.kill(-server.pid, signal);
    return server.ended;
  };
  server.interrupt = () => sendSignal("SIGINT");
  t.after(() => sendSignal("SIGKILL"));
  await waitUntil(() => ready.test(server.output) || server.code !== undefined, command, 200_000);
  if (server.code !== undefined) throw new Error(`${command} exited:\n${server.output}`);
  return server;
}

export async function findFreePort() {
  const server = createServer().listen(0, "127.0.0.1");
  await once(server, "listening");
  const { port } = server.address();
  await once(server.close(), "close");
  return port;
}

export function createTempDirectory(t) {
  const directory = mkdtempSync(join(tmpdir(), "bawaba-"));
  t.after(() => rmSync(directory, { recursive: true, force: true }));
  return directory;
}
