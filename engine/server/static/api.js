// Calls the server, and words its failures so that they can be acted on from the page.

import { $ } from "./dom.js";

const UNREACHABLE = "The server cannot be reached. Check that surefoot serve is still running, and run again.";
const DISCONNECTED = "The server closed the connection in mid-reply. Check that it is still running, and run again.";
// The server's advice to a program, and the same advice for this page.
const PAGE_ADVICE = [
  [/set strict to false/, "untick Strict"],
  [/give a dict, JSON text, .*/, "correct it"],
  [/, or raise max_compile_seconds/, ", or start the server with a larger --max-compile-seconds"],
  [/\braise max_tokens\b/, "raise Max tokens"],
];

function serverError(message) {
  return new Error(PAGE_ADVICE.reduce((text, [advice, onPage]) => text.replace(advice, onPage), message));
}

// Awaits a network call. If that fails, the browser's own words give way to `message`. Stop is not a failure.
async function orFail(promise, message) {
  try {
    return await promise;
  } catch (error) {
    throw error.name === "AbortError" ? error : new Error(message);
  }
}

function headersWithKey() {
  const headers = { "Content-Type": "application/json" };
  const key = $("#key").value.trim();
  const [stray] = key.match(/[^ -~]/u) ?? [];
  if (stray) throw new Error(`The API key has the character ${stray}, which no key can hold. Paste the key alone.`);
  return key ? { ...headers, Authorization: `Bearer ${key}` } : headers;
}

// Like fetch, but it sends the API key, and throws if the request is refused.
export async function callApi(path, options = {}) {
  const response = await orFail(fetch(path, { ...options, headers: headersWithKey() }), UNREACHABLE);
  if (response.ok) return response;
  if (response.status === 401) {
    $("#key-field").hidden = false;
    const cause = $("#key").value ? "The API key is wrong." : "This server needs an API key.";
    throw new Error(`${cause} Put the server's key in the API key field.`);
  }
  const body = await response.json().catch(() => null);
  throw serverError(body?.error?.message ?? `The server answered ${response.status}.`);
}

// Yields the JSON of each server-sent event.
export async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let incomplete = "";
  while (true) {
    const { done, value } = await orFail(reader.read(), DISCONNECTED);
    if (done) throw new Error(DISCONNECTED);
    const events = (incomplete + value).split("\n\n");
    incomplete = events.pop();
    for (const event of events) {
      const data = event.slice("data: ".length);
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw serverError(chunk.error.message);
      yield chunk;
    }
  }
}
