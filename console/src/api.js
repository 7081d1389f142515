// The broker's API. The token is sent in a header, never in a cookie, which prevents cross-site request forgery.
import { parseJson } from "./json.js";

export const DELEGATION_EXTENSION_URI = "urn:depute:delegation:v1";
export const TERMINAL_STATES = ["completed", "failed", "canceled", "rejected"];
export const BASE_URL = new URL(".", location.href).href;
export const TOKEN_STORAGE_KEY = "depute.token";

export const getAgentName = (taskId) => taskId.slice(0, taskId.lastIndexOf("."));
export const isOpen = ({ state }) => !TERMINAL_STATES.includes(state);
export const getTaskInfo = (task) => task.metadata?.[DELEGATION_EXTENSION_URI] ?? {};
export const encodePath = (strings, ...values) => String.raw(strings, ...values.map(encodeURIComponent));

export async function requestJson(url, body, { token = localStorage.getItem(TOKEN_STORAGE_KEY), signal } = {}) {
  const headers = { "a2a-version": "1.0", "content-type": "application/json" };
  if (token) headers.authorization = `Bearer ${token}`;
  const options = { method: body ? "POST" : "GET", body: JSON.stringify(body), headers, credentials: "omit", signal };
  const throwNoResponse = () => {
    throw new Error("No response from the broker.");
  };
  const response = await fetch(BASE_URL + url, options).catch(throwNoResponse);
  const isJson = response.headers.get("content-type")?.includes("json");
  const responseBody = isJson ? parseJson(await response.text().catch(throwNoResponse)) : {};
  if (response.ok) return responseBody;
  const error = new Error(responseBody.error?.message ?? `The broker returned HTTP ${response.status}.`);
  error.status = response.status;
  error.violations = responseBody.error?.details?.flatMap((detail) => detail.fieldViolations ?? []) ?? [];
  if (error.status === 401 && token === localStorage.getItem(TOKEN_STORAGE_KEY))
    dispatchEvent(new CustomEvent("unauthorized", { detail: error }));
  throw error;
}

/** Returns the content of the large file with the content address `blobName`, which belongs to the task `taskId`. */
export async function fetchTaskFile(taskId, blobName) {
  const token = localStorage.getItem(TOKEN_STORAGE_KEY);
  const url = BASE_URL + encodePath`agents/${getAgentName(taskId)}/blobs/${taskId}/${blobName}`;
  const response = await fetch(url, {
    headers: token ? { authorization: `Bearer ${token}` } : {},
    credentials: "omit",
  });
  if (response.ok) return response.blob();
  const body = await response.json().catch(() => ({}));
  throw new Error(body.error?.message ?? `The broker returned HTTP ${response.status}.`);
}

export const generateId = () => crypto.getRandomValues(new BigUint64Array(2)).join("-");

/** The message that calls a skill. A skill without a schema takes its `message` as text. */
export function buildCallMessage(tool, values, callOptions) {
  const inputMode = tool.input_mode;
  const unknownKey = inputMode ? undefined : Object.keys(values).find((key) => key !== "message");
  if (unknownKey !== undefined) throw new Error(`Unknown argument "${unknownKey}". This skill takes only "message".`);
  const part = !inputMode
    ? { text: values.message ?? "" }
    : inputMode === "text/plain"
      ? { text: JSON.stringify(values) }
      : { data: values };
  return {
    role: "ROLE_USER",
    parts: [part],
    metadata: { skillId: tool.skill, [DELEGATION_EXTENSION_URI]: callOptions },
  };
}

export function sendMessage(agent, message, { wait = false, signal } = {}) {
  const body = { message: { messageId: generateId(), ...message }, configuration: { returnImmediately: !wait } };
  return requestJson(encodePath`agents/${agent}/message:send`, body, { signal });
}

/** 32-bit FNV-1a. Web Crypto's digests are missing on plain HTTP. */
function hashText(text) {
  let hash = 0x811c9dc5;
  for (let index = 0; index < text.length; index++) hash = Math.imul(hash ^ text.charCodeAt(index), 0x01000193);
  return hash >>> 0;
}

/**
 * Sends the same content with the same message id until a response confirms it, also across a reload, so that the
 * agent deduplicates a retry. A hash collision is harmless, because the agent compares the content too.
 */
async function sendIdempotently(agent, message) {
  const storageKey = `depute.message-id.${hashText(JSON.stringify([agent, message]))}`;
  const messageId = sessionStorage.getItem(storageKey) ?? generateId();
  sessionStorage.setItem(storageKey, messageId);
  const response = await sendMessage(agent, { ...message, messageId }).catch((error) => {
    if (!error.status || error.status >= 500)
      error.message += " The request may have arrived. A retry with the same values reuses its message id.";
    throw error;
  });
  if (!response.task && !response.message) throw new Error("The response has neither a task nor a message. Retry.");
  sessionStorage.removeItem(storageKey);
  return response;
}

export async function startTask(tool, values) {
  const { task, message } = await sendIdempotently(tool.agent, buildCallMessage(tool, values));
  return task?.id ?? message.taskId;
}

export const getTaskUrl = (id) => encodePath`agents/${getAgentName(id)}/tasks/${id}`;

export const postTaskAction = (id, action, body = {}) => requestJson(`${getTaskUrl(id)}:${action}`, body);

export function sendAnswer(wait, value) {
  const parts = [typeof value === "string" ? { text: value } : { data: value }];
  // A parent forwards only answers to questions, so a message about an external authorization goes to its own task.
  const taskId = wait.kind === "question" ? wait.top : wait.taskId;
  const metadata = { [DELEGATION_EXTENSION_URI]: { answers: wait.id } };
  return sendIdempotently(getAgentName(taskId), { role: "ROLE_USER", taskId, parts, metadata });
}

const isFallbackPart = (part) => part.metadata?.[DELEGATION_EXTENSION_URI]?.retells;

function isTextOfData(text, data) {
  try {
    return text === data || JSON.stringify(parseJson(text)) === JSON.stringify(data);
  } catch {
    return false;
  }
}

/** The parts of a result, with streamed text joined, and without text that only repeats a data part. */
export function getResultParts(task) {
  const groups = task.artifacts?.map((artifact) => artifact.parts.filter((part) => !isFallbackPart(part))) ?? [];
  if (!groups.length && task.status.state === "TASK_STATE_COMPLETED") groups.push(task.status.message?.parts ?? []);
  return groups.flatMap((parts) => {
    if (parts.length && parts.every((part) => "text" in part))
      return [{ text: parts.map((part) => part.text).join("") }];
    const repeatsData = (text) => parts.some((part) => "data" in part && isTextOfData(text, part.data));
    return parts.filter((part) => !("text" in part && (!part.text.trim() || repeatsData(part.text))));
  });
}
