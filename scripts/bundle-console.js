// Writes target/console-page.js, whose default export is the console as one page. The Worker replaces %NONCE%.
import { readFileSync, writeFileSync } from "node:fs";
import { buildSync } from "esbuild";

/** @param {string} path */
function bundleFile(path) {
  return buildSync({ entryPoints: [path], bundle: true, format: "esm", minify: true, write: false }).outputFiles[0]
    .text;
}

const style = ["style.css", "data.css"].map((name) => bundleFile(`src/console/${name}`)).join("");
const script = bundleFile("src/console/main.js");
const [head, body] = readFileSync("src/console/page.html", "utf8").split("</head>");
const page = `${head}<style nonce="%NONCE%">${style}</style><script type="module" nonce="%NONCE%">${script}</script></head>${body}`;
writeFileSync("target/console-page.js", `export default ${JSON.stringify(page)};\n`);
