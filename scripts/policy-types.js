// Writes the policy's JSON Schema and TypeScript type to dist/. src/config/schema.rs generates the schema.
import { readFileSync, writeFileSync } from "node:fs";
import { compile } from "json-schema-to-typescript";

const schemaText = readFileSync("src/config/policy.schema.json", "utf8");
const declarations = await compile(JSON.parse(schemaText), "Policy", {
  bannerComment: "// Generated from policy.schema.json.",
  // An object that is declared `as const` has readonly arrays.
  readonly: true,
  undefinedOptionalProperties: true,
});
writeFileSync("dist/policy.schema.json", schemaText);
writeFileSync("dist/policy.d.ts", declarations);
