// Registers the pure skills as tools for the browser's agent (WebMCP, `document.modelContext`).
import { BASE_URL, buildCallMessage, getResultParts, requestJson, sendMessage } from "./api.js";
import { getTaskHref } from "./components.jsx";

async function callSkill(tool, values, signal) {
  // With `onlyPure` the agent rejects the call if the skill has stopped being pure since its card was read.
  const requestMessage = buildCallMessage(tool, values, { onlyPure: true, picked: true });
  const { task, message } = await sendMessage(tool.agent, requestMessage, { wait: true, signal });
  if (task && task.status.state !== "TASK_STATE_COMPLETED") {
    return { error: task.status.message?.parts[0].text ?? task.status.state, task: BASE_URL + getTaskHref(task.id) };
  }
  const results = (task ? getResultParts(task) : message.parts).map((part) =>
    "data" in part ? part.data : (part.text ?? part),
  );
  return results.length === 1 ? results[0] : results;
}

/** The tools stay registered until `signal` aborts. */
export async function registerSkillTools(signal) {
  if (!document.modelContext) return;
  const { skills } = await requestJson("console/pure-skills", undefined, { signal });
  for (const tool of skills.filter((skill) => skill.input_schema.type === "object")) {
    const toolDefinition = {
      name: tool.name.replace(/[^\w.-]/g, "_").slice(0, 128),
      description: tool.description || tool.name,
      inputSchema: tool.input_schema,
      annotations: { readOnlyHint: true, untrustedContentHint: true },
      // A rejection reaches the browser's agent without its message.
      execute: (values, options) =>
        callSkill(tool, values, options?.signal).catch((error) => ({ error: error.message })),
    };
    document.modelContext
      .registerTool(toolDefinition, { signal })
      .catch((error) => signal.aborted || console.warn(tool.name, error));
  }
}
