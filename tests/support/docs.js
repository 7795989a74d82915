// Reads the documentation, so that its examples can be run.
import { readdirSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { ROOT } from "./environment.js";

export const PAGES = ["README.md", ...readdirSync(join(ROOT, "docs")).map((name) => `docs/${name}`)].filter((path) =>
  path.endsWith(".md"),
);

export const readPage = (path) => readFileSync(join(ROOT, path), "utf8");

/** The code blocks of one language in a page. */
export const getCodeBlocks = (page, language) =>
  [...readPage(page).matchAll(/^```(\w+)\n(.*?)^```/gms)]
    .filter(([, blockLanguage]) => blockLanguage === language)
    .map(([, , code]) => code);
