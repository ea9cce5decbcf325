// An agent on the openai package. It asks twice, and rewards the share of letters in the replies.
import { readFileSync, writeFileSync } from "node:fs";
import OpenAI from "openai";

const { messages } = JSON.parse(readFileSync(0, "utf8"));
const client = new OpenAI();
const model = process.env.OPENAI_MODEL;

const first = (await client.chat.completions.create({ model, messages })).choices[0].message;
messages.push(first, { role: "user", content: "Again." });
let text = first.content ?? "";
for await (const chunk of await client.chat.completions.create({ model, messages, stream: true })) {
  text += chunk.choices[0]?.delta.content ?? "";
}
writeFileSync(process.env.PITSTOP_REWARD_FILE, String((text.match(/[a-z]/gi) ?? []).length / 16));
