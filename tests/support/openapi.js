// Validates each admin API call against docs/openapi.json.
import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { Ajv2020 } from "ajv/dist/2020.js";

const spec = JSON.parse(readFileSync(new URL("../../docs/openapi.json", import.meta.url)));
const ajv = new Ajv2020({ strictSchema: false }).addSchema(spec, "spec");

const resolveParameter = (parameter) => spec.components.parameters[parameter.$ref?.split("/").pop()] ?? parameter;

export const OPERATIONS = Object.entries(spec.paths).flatMap(([template, { parameters = [], ...methods }]) =>
  Object.entries(methods).map(([method, operation]) => ({
    ...operation,
    method: method.toUpperCase(),
    template,
    parameters: [...parameters, ...(operation.parameters ?? [])].map(resolveParameter),
  })),
);

export const findOperation = (method, path) =>
  OPERATIONS.find(
    (operation) =>
      operation.method === method && new RegExp(`^${operation.template.replace(/{\w+}/g, "[^/]+")}$`).test(path),
  );

const matchesSchema = ({ schema }, value) => ajv.validate(`spec${schema.$ref}`, value);

/** Returns the operation's id and the status, as the file lists it. */
export function assertMatchesOpenApi(method, path, body, response) {
  const [pathname, query] = path.split("?");
  const operation = findOperation(method, pathname) ?? assert.fail(`${method} ${path}`);
  const { operationId, requestBody, responses, parameters } = operation;
  const status = response.status in responses ? response.status : "default";
  const { content } = spec.components.responses[responses[status].$ref.split("/").pop()];
  const [mediaType] = response.headers["content-type"].split(";");
  assert.ok(
    matchesSchema(content[mediaType], mediaType === "text/csv" ? response.text : response.json),
    `${response.text}: ${ajv.errorsText()}`,
  );
  for (const name of status === 200 ? new URLSearchParams(query).keys() : []) {
    assert.ok(
      parameters.some((parameter) => parameter.name === name),
      `${operationId} lacks the parameter ${name}`,
    );
  }
  if (requestBody) assert.equal(matchesSchema(requestBody.content["application/json"], body ?? null), status !== 400);
  return `${operationId} ${status}`;
}
