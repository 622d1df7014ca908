// Two tool steps and an answer through the default provider. Arguments: generate or stream.

import { openai } from "@ai-sdk/openai";
import { generateText, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const ran = [];
const noting = (name, shape, result) =>
  tool({ inputSchema: z.object(shape), execute: (input) => (ran.push([name, input]), result) });

const result = await (process.argv[2] === "stream" ? streamText : generateText)({
  model: openai("local"),
  prompt: "Copy the file.",
  tools: {
    read: noting("read", { path: z.string() }, "It was read."),
    write: noting("write", { text: z.string() }, "It was written."),
  },
  stopWhen: stepCountIs(5),
  maxRetries: 0,
});
const text = await result.text;
console.log(JSON.stringify({ text, ran }));
