// Makes one tool call with each JavaScript client, and prints what each has accumulated.
// Arguments: the server's URL, the model, and the prompt.
import Anthropic from "@anthropic-ai/sdk";
import { createAnthropic } from "@ai-sdk/anthropic";
import { createOpenAI } from "@ai-sdk/openai";
import { createOpenAICompatible } from "@ai-sdk/openai-compatible";
import { ChatAnthropic } from "@langchain/anthropic";
import { ChatOpenAI } from "@langchain/openai";
import { jsonSchema, streamText } from "ai";
import OpenAI from "openai";

const [url, model, prompt] = process.argv.slice(2);
const messages = [{ role: "user", content: prompt }];
const parameters = { type: "object", properties: { city: { type: "string" } } };
const weather = { name: "weather", description: "Looks outside", parameters };
const chatTools = [{ type: "function", function: weather }];
const server = { baseURL: `${url}/v1`, apiKey: "none" };
const openai = new OpenAI({ ...server, maxRetries: 0 });
const anthropic = new Anthropic({ ...server, baseURL: url, maxRetries: 0 });

async function official(stream, final) {
  const events = [];
  for await (const event of stream) if (event.type) events.push(event.type);
  return { events, final: await stream[final]() };
}

async function langchain(Chat, options) {
  const chat = new Chat({ model, apiKey: "none", maxRetries: 0, ...options });
  let message;
  for await (const chunk of await chat.bindTools(chatTools).stream(prompt)) message = message?.concat(chunk) ?? chunk;
  const { type, id, content, tool_calls, response_metadata, usage_metadata } = message;
  return { type, id, content, tool_calls, response_metadata, usage_metadata };
}

async function vercel(model) {
  const tools = { weather: { inputSchema: jsonSchema(parameters) } };
  const result = streamText({ model, prompt, tools, maxOutputTokens: 64, maxRetries: 0 });
  const events = [];
  for await (const part of result.fullStream) events.push(part.type);
  const { id, modelId, timestamp } = await result.response;
  const [content, usage, reason] = await Promise.all([result.content, result.usage, result.finishReason]);
  // Anthropic's replies have no time, so the SDK reads its own clock.
  return { events, id, modelId, content, usage, reason, timestamp: model.provider.includes("anthropic") || timestamp };
}

const clients = {
  "openai chat": official(openai.chat.completions.stream({ model, messages, tools: chatTools }), "finalChatCompletion"),
  "openai responses": official(
    openai.responses.stream({ model, input: messages, tools: [{ type: "function", ...weather }] }),
    "finalResponse",
  ),
  "anthropic messages": official(
    anthropic.messages.stream({ model, messages, max_tokens: 64, tools: [{ name: "weather", input_schema: parameters }] }),
    "finalMessage",
  ),
  "langchain chat": langchain(ChatOpenAI, { configuration: server }),
  "langchain responses": langchain(ChatOpenAI, { configuration: server, useResponsesApi: true }),
  "langchain messages": langchain(ChatAnthropic, { anthropicApiUrl: url, maxTokens: 64 }),
  "vercel compatible": vercel(createOpenAICompatible({ ...server, name: "router" })(model)),
  "vercel chat": vercel(createOpenAI(server).chat(model)),
  "vercel responses": vercel(createOpenAI(server).responses(model)),
  "vercel messages": vercel(createAnthropic(server)(model)),
};
const results = await Promise.all(Object.entries(clients).map(async ([name, result]) => [name, await result]));
console.log(`\n${JSON.stringify(Object.fromEntries(results))}`);
