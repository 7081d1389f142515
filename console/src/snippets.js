// Code snippets that make one call from the command line, Python and curl.
import { BASE_URL, buildCallMessage, encodePath } from "./api.js";
import { buildFormFields } from "./fields.js";
import { migrateFormData } from "./form-data.js";
import { formatPath, readForm } from "./form-values.js";
import { escapeInvisible, formatJson, isObject, parseJsonStrict } from "./json.js";
import { buildSample } from "./samples.js";

const RANDOM_ID_COMMAND = `"$(od -An -N16 -tx1 /dev/urandom | tr -d ' \\n')"`;

export const quoteForShell = (text) =>
  /^[\w.:/-]+$/.test(text) ? text : `'${escapeInvisible(text).replaceAll("'", `'\\''`)}'`;

// Python does not join a pair of surrogate escapes, as JSON does.
const escapeForPython = (character) => `\\U${character.codePointAt().toString(16).padStart(8, "0")}`;

function toPythonLiteral(value) {
  if (Array.isArray(value)) return `[${value.map(toPythonLiteral).join(", ")}]`;
  if (isObject(value))
    return `{${Object.entries(value)
      .filter(([, item]) => item !== undefined)
      .map(([key, item]) => `${toPythonLiteral(key)}: ${toPythonLiteral(item)}`)
      .join(", ")}}`;
  const json = escapeInvisible(JSON.stringify(value), escapeForPython);
  return { true: "True", false: "False", null: "None" }[json] ?? json;
}

const hasText = (input) => (typeof input === "string" ? input !== "" : Object.values(input ?? {}).some(hasText));

/**
 * Returns `{ value, isFromForm, placeholders }`: the arguments in the form's `draft`, with samples for the required
 * ones that are empty. `placeholders` lists the generated values. Throws if the draft has invalid input.
 */
export async function readSnippetArguments(schema, draft) {
  if (draft?.json != null) return { value: parseJsonStrict(draft.json), isFromForm: true, placeholders: [] };
  const fields = buildFormFields(schema);
  const formData = migrateFormData(draft?.fields, fields, draft?.formData);
  const placeholders = [];
  const getSample = (field, path) => buildSample(field, path, (leafPath) => placeholders.push(formatPath(leafPath)));
  const isFromForm = hasText(formData);
  const { value, violations = [] } = isFromForm
    ? await readForm(fields, formData, getSample)
    : { value: getSample(fields, []) };
  if (violations.length) throw new Error(`${formatPath(violations[0].path)}: ${violations[0].description}`);
  return { value: fields.isWrapper ? value.value : value, isFromForm, placeholders };
}

export function buildSnippets(tool, values, { isAnonymous }) {
  const url = BASE_URL.slice(0, -1);
  // The shell generates the message id, because the agent returns the earlier task for an id that it has seen.
  const body = JSON.stringify({ message: { messageId: "", ...buildCallMessage(tool, values) } });
  const idOffset = body.indexOf('""') + 1;
  return {
    cli: `printf %s ${quoteForShell(formatJson(values))} | depute call ${quoteForShell(tool.name)} --input - --url ${quoteForShell(url)}`,
    python: [
      "from depute import SyncNetwork",
      "",
      `arguments = ${toPythonLiteral(values)}`,
      `with SyncNetwork(${toPythonLiteral(url)}) as network:`,
      `    print(network.call(${toPythonLiteral(tool.name)}, arguments))`,
    ].join("\n"),
    curl: [
      `message_id=${RANDOM_ID_COMMAND}\n` +
        `printf %s ${quoteForShell(body.slice(0, idOffset))}"$message_id"${quoteForShell(body.slice(idOffset))} |` +
        `\n  curl -sS --json @- ${quoteForShell(url + encodePath`/agents/${tool.agent}/message:send`)}`,
      ...(isAnonymous ? [] : ['-H "Authorization: Bearer $DEPUTE_TOKEN"']),
      "-H 'A2A-Version: 1.0'",
    ].join(" \\\n  "),
  };
}
