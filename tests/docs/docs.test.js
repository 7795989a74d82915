// The documentation's examples. commands.test.js and package.test.js run the README's.
import assert from "node:assert/strict";
import { existsSync, writeFileSync } from "node:fs";
import { dirname, join } from "node:path";
import { test } from "node:test";
import { parse, stringify } from "smol-toml";
import { runCli } from "../../cli/commands.js";
import { getCodeBlocks, PAGES, readPage } from "../support/docs.js";
import { ADMIN_TOKEN, createEnvironment, ROOT, readToml } from "../support/environment.js";
import { createTempDirectory, runCommand } from "../support/process.js";

const isTable = (value) => typeof value === "object" && !Array.isArray(value);

function mergeTables(base, added) {
  const inner = Object.entries(added).map(([name, value]) => [
    name,
    isTable(value) ? mergeTables(base?.[name], value) : value,
  ]);
  return { ...base, ...Object.fromEntries(inner) };
}

test("every policy example loads, on top of the smallest policy", (t) => {
  const [smallest] = getCodeBlocks("docs/policy.md", "toml");
  const { name, main, compatibility_date, durable_objects, migrations } = readToml("wrangler.toml");
  const base = mergeTables(
    {
      name,
      main: join(ROOT, main),
      compatibility_date,
      durable_objects,
      migrations,
      vars: { ORIGIN_URL: "https://origin.example.com" },
    },
    parse(smallest),
  );
  const file = join(createTempDirectory(t), "example.toml");
  for (const example of [...PAGES, "CHANGELOG.md"].flatMap((page) => getCodeBlocks(page, "toml"))) {
    const added = parse(example);
    const merged = mergeTables(base, added);
    // `per_token` cannot be combined with the base's `look_up`.
    if (added.vars?.POLICY?.identity?.per_token) merged.vars.POLICY.identity = added.vars.POLICY.identity;
    writeFileSync(file, stringify(merged));
    const lines = [];
    runCli(["check", file], { log: (line) => lines.push(line), error: (line) => lines.push(line) });
    assert.deepEqual(lines, [`${file} is valid.`], `${lines.join("\n")}\n${example}`);
  }
});

test("the policy reference names every field", () => {
  const fields = readPage("src/config/file.rs").match(/(?<=^ {4}pub )\w+(?=:)/gm);
  const documentedNames = readPage("docs/policy.md").match(/(?<=^\| )`[^|]+|(?<=^## ).*/gm);
  const words = new Set(documentedNames.join(" ").split(/\W+/));
  assert.deepEqual(
    fields.filter((field) => !words.has(field)),
    [],
  );
});

test("the policy reference's commands run", async () => {
  const { code, output } = await runCommand(
    `set -e\n${getCodeBlocks("docs/policy.md", "sh")[0].replaceAll("npx bawaba", "node cli/bawaba.js")}`,
  );
  assert.equal(code, 0, output);
  assert.match(output, /is valid.*product-images/s);
});

test("the operator's commands all succeed", async (t) => {
  const environment = await createEnvironment(t, {
    policy: (policy) => Object.assign(policy.idempotency, { at_most_once: true }),
  });
  await environment
    .createInstall({ store: 42, install: 7, keyId: "key_3f" })
    .postOrder("order-1", { origin: (response) => response.destroy() });
  const script = getCodeBlocks("docs/operating.md", "sh")
    .join("")
    .replace("https://api.example.com", environment.url)
    // An expiry must be after the test's clock.
    .replaceAll('"2027-', '"2041-');
  const { code, output } = await runCommand(`set -e\n${script.replaceAll("curl", "curl -sS --fail-with-body")}`, {
    env: { ADMIN_TOKEN },
  });
  assert.equal(code, 0, output);
  assert.match(output, /"ok":true.*"limit":1200.*"limit":300.*"outcome_unknown".*"erased":true/s);
});

test("every link between pages resolves", () => {
  const getAnchors = (page) =>
    readPage(page)
      .match(/(?<=^#+ ).*/gm)
      .map((title) => title.toLowerCase().replaceAll(" ", "-"));
  for (const page of [...PAGES, "CHANGELOG.md"]) {
    for (const [link, path, anchor] of readPage(page).matchAll(/\]\((?!https:)([^)#]*)(?:#([^)]+))?\)/g)) {
      const target = path ? join(dirname(page), path) : page;
      assert.ok(existsSync(join(ROOT, target)) && (!anchor || getAnchors(target).includes(anchor)), `${page}: ${link}`);
    }
  }
});
