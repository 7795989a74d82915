// Wrangler and esbuild replace invalid bytes without a warning, which would change a policy's routes and messages.
import { isUtf8 } from "node:buffer";
import { readFileSync, statSync } from "node:fs";
import { relative } from "node:path";

/** @param {string | undefined} path ignored unless it names a file */
export function assertUtf8(path) {
  if (!path || !statSync(path, { throwIfNoEntry: false })?.isFile()) return;
  const lines = readFileSync(path, "latin1").split("\n");
  // ASCII that is saved as UTF-16 is valid UTF-8, but every other byte is NUL.
  const index = lines.findIndex((line) => line.includes("\0") || !isUtf8(Buffer.from(line, "latin1")));
  if (index !== -1) throw new Error(`${relative(".", path)}:${index + 1}: is not UTF-8; save the file as UTF-8`);
}
