// Runs the `bawaba` command in temporary projects.
import assert from "node:assert/strict";
import { mkdirSync, writeFileSync } from "node:fs";
import { dirname, join } from "node:path";
import { runCli } from "../../cli/commands.js";
import { createTempDirectory } from "./process.js";

/** Runs the CLI in this process, so that wrangler is loaded once for the whole file. */
export function runIn(directory, commandLine) {
  const lines = [];
  const addLine = (line) => lines.push(line);
  const previousDirectory = process.cwd();
  process.chdir(directory);
  try {
    const code = runCli(commandLine.split(" ").filter(Boolean), { log: addLine, error: addLine });
    return { code, output: lines.join("\n") };
  } finally {
    process.chdir(previousDirectory);
  }
}

/** Creates a temporary directory that holds `files`, an object of contents by relative path. */
export function createDirectory(t, files) {
  const directory = createTempDirectory(t);
  for (const [path, contents] of Object.entries(files)) {
    mkdirSync(dirname(join(directory, path)), { recursive: true });
    writeFileSync(join(directory, path), contents);
  }
  return directory;
}

export function assertResult({ code, output }, expectedCode, expectedOutput) {
  assert.match(output, expectedOutput);
  assert.equal(code, expectedCode, output);
}

/** `text` in Latin-1, in Windows-1256 with an Arabic word for "café", and in UTF-16, also without a BOM or an accent. */
export function encodeAsNonUtf8(text) {
  return [
    Buffer.from(text, "latin1"),
    Buffer.from(text.replace("café", "\xd4\xc7\xed"), "latin1"),
    Buffer.from(`\u{feff}${text}`, "utf16le"),
    Buffer.from(`\u{feff}${text}`, "utf16le").swap16(),
    Buffer.from(text.replace("café", "tea"), "utf16le"),
  ];
}
