// The adder on @a2a-js/sdk at its fastest: the in-memory store, one event per task, and node:http instead of Express.

import { createServer } from "node:http";
import { parseArgs } from "node:util";

import { AgentCard, TaskState } from "@a2a-js/sdk";
import {
  AgentEvent,
  DefaultRequestHandler,
  InMemoryTaskStore,
  JsonRpcTransportHandler,
  ServerCallContext,
} from "@a2a-js/sdk/server";

const executor = {
  async execute({ taskId, contextId, userMessage }, eventBus) {
    const { a, b } = userMessage.parts[0].content.value;
    const artifact = { artifactId: "sum", parts: [{ content: { $case: "data", value: a + b } }] };
    const status = { state: TaskState.TASK_STATE_COMPLETED };
    eventBus.publish(AgentEvent.task({ id: taskId, contextId, status, artifacts: [artifact], history: [] }));
    eventBus.finished();
  },
  async cancelTask() {}, // an addition completes before it can be canceled
};

const card = AgentCard.fromJSON({ name: "adder", capabilities: {} });
const transport = new JsonRpcTransportHandler(new DefaultRequestHandler(card, new InMemoryTaskStore(), executor));
const { port } = parseArgs({ options: { port: { type: "string" } } }).values;

createServer((request, response) => {
  const chunks = [];
  request.on("data", (chunk) => chunks.push(chunk));
  request.on("end", async () => {
    const context = new ServerCallContext({ requestedVersion: request.headers["a2a-version"] });
    const result = request.method === "POST" ? await transport.handle(Buffer.concat(chunks).toString(), context) : {};
    response.setHeader("content-type", "application/json").end(JSON.stringify(result));
  });
}).listen(Number(port), "127.0.0.1");
