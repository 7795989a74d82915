// Prints Markdown tables, a row at a time.

/** @param {(string | number)[]} cells */
export function printRow(...cells) {
  const formatCell = (/** @type {string | number} */ cell) =>
    typeof cell === "number" ? cell.toLocaleString("en", { maximumSignificantDigits: 3 }) : cell;
  console.log(`| ${cells.map(formatCell).join(" | ")} |`);
}

/** @type {(caption: string, titles: string[]) => void} */
export function printHeader(caption, titles) {
  console.log(`\n${caption}\n\n| ${titles.join(" | ")} |\n|${"---|".repeat(titles.length)}`);
}

/** @type {(value: number, reference: number | undefined) => string} */
export const formatRatio = (value, reference) => (reference ? (value / reference).toFixed(2) : "");

/** @param {import("./workers.js").Delays} delays */
export const describeDelays = ({ workerCall, objectCall, commit }) =>
  `Emulated: ${workerCall} ms from the Worker to an object, ${objectCall} ms between objects, ${commit} ms a commit.`;
