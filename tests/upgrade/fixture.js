// Writes and reads the files of a fixture: gzipped databases, captured calls and other JSON.
import { cpSync, globSync, mkdirSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { dirname, join } from "node:path";
import { DatabaseSync } from "node:sqlite";
import { gunzipSync, gzipSync } from "node:zlib";

/** Copies each database under `directory`, with its write-ahead log checkpointed, to the fixture of `release`. */
export function saveStorage(release, directory) {
  const snapshot = join(directory, "snapshot");
  cpSync(join(directory, "storage"), snapshot, { recursive: true });
  rmSync(join(release.fixtureDirectory, "storage"), { recursive: true, force: true });
  for (const path of globSync("**/*.sqlite", { cwd: snapshot })) {
    const database = new DatabaseSync(join(snapshot, path));
    database.exec("PRAGMA wal_checkpoint(TRUNCATE)");
    database.close();
    const outputPath = join(release.fixtureDirectory, "storage", `${path}.gz`);
    mkdirSync(dirname(outputPath), { recursive: true });
    writeFileSync(outputPath, gzipSync(readFileSync(join(snapshot, path)), { level: 9 }));
  }
}

export function extractStorage(release, directory) {
  for (const path of globSync("storage/**/*.gz", { cwd: release.fixtureDirectory })) {
    const outputPath = join(directory, path.replace(/\.gz$/, ""));
    mkdirSync(dirname(outputPath), { recursive: true });
    writeFileSync(outputPath, gunzipSync(readFileSync(join(release.fixtureDirectory, path))));
  }
}

export function writeFixtureJson(release, name, value) {
  writeFileSync(join(release.fixtureDirectory, name), `${JSON.stringify(value, null, 2)}\n`);
}

export const readFixtureJson = (release, name) =>
  JSON.parse(readFileSync(join(release.fixtureDirectory, name), "utf8"));

export function compressCall({ body, ...call }) {
  return { ...call, gzippedBody: body && gzipSync(Buffer.from(body, "base64"), { level: 9 }).toString("base64") };
}

export function decompressCall({ gzippedBody, ...call }) {
  return { ...call, body: gzippedBody && gunzipSync(Buffer.from(gzippedBody, "base64")).toString("base64") };
}
