// Runs one prompt with speculation on and then off, and colours each token by the source of its draft.

import { callApi, chunksOf } from "./api.js";
import { $, element } from "./dom.js";
import { showFields } from "./fields.js";

// The legend's entry, which is also a CSS class, for each source of draft tokens. Any other source is the target.
const KIND_BY_SOURCE = { grammar: "grammar", suffix: "suffix", ngram: "suffix", prediction: "suffix", model: "drafter" };
let abortController = null;  // of the run in progress

async function showModel() {
  const response = await callApi("v1/models", { signal: abortController?.signal });
  const { data } = await response.json();
  $("#model").textContent = data[0].id;
}

// The form lasts through a reload of this tab, but for the key. A browser may forbid storage; the page works without.
function keepFormAcrossReloads() {
  for (const input of document.querySelectorAll("#request textarea, #request input:not(#key)")) {
    const property = input.type === "checkbox" ? "checked" : "value";
    const name = `surefoot.v1.${input.id}`;
    withStorage((storage) => { input[property] = JSON.parse(storage.getItem(name)) ?? input[property]; });
    input.addEventListener("input", () => withStorage((storage) => storage.setItem(name, JSON.stringify(input[property]))));
  }
}

function withStorage(use) {
  try {
    use(sessionStorage);
  } catch (error) {
    console.warn("The form cannot be kept:", error);
  }
}

function readConstraint() {
  const schema = $("#schema").value.trim();
  if (!schema) return { response_format: { type: "text" } };  // or the server's own constraint would apply
  // As text, since JavaScript would reorder keys that look like numbers, and round long integers.
  return { structured_outputs: { json: schema, strict: $("#strict").checked, return_fields: true } };
}

function readForm() {
  return {
    messages: [{ role: "user", content: $("#prompt").value }],
    temperature: $("#temperature").valueAsNumber,
    seed: $("#seed").valueAsNumber,
    max_tokens: $("#max-tokens").valueAsNumber,
    ...readConstraint(),
    stream: true,
    return_token_sources: true,
  };
}

// Streams a reply into a pane. Returns its text, its tokens a second, its statistics, and its content and fields.
async function generate(pane, request, speculation) {
  const reply = $(`${pane} .reply`);
  const figures = $(`${pane} .figures`);
  // A salt of its own keeps a run from copying an earlier run's reply, or reusing its prompt.
  const salt = crypto.getRandomValues(new Uint32Array(4)).join();
  const body = JSON.stringify({ ...request, speculation, cache_salt: salt });
  figures.textContent = "reading the prompt";
  const response = await callApi("v1/chat/completions", { method: "POST", body, signal: abortController.signal });

  const countsByKind = {};
  let numTokens = 0;
  let firstTokenTime;
  let rate;
  let stats;
  let content = "";
  let fields;
  for await (const chunk of chunksOf(response)) {
    if (chunk.warnings) $("#warnings").replaceChildren(...chunk.warnings.map((text) => element("li", "", text)));
    const [choice] = chunk.choices;
    const now = performance.now();
    const isAtEnd = reply.scrollHeight - reply.scrollTop - reply.clientHeight < 4;
    for (const { text, source } of choice.token_sources) {
      const kind = KIND_BY_SOURCE[source] ?? "target";
      const token = element("span", kind, text);
      token.title = source;
      reply.append(token);
      countsByKind[kind] = (countsByKind[kind] ?? 0) + 1;
      numTokens += 1;
    }
    if (isAtEnd) reply.scrollTop = reply.scrollHeight;  // a reader who has scrolled up is left there
    content += choice.delta.content ?? "";
    fields = choice.finish_reason === "stop" ? choice.fields : null;  // a reply that was cut short cannot be parsed
    firstTokenTime ??= now;
    rate = now > firstTokenTime ? (numTokens - 1) / (now - firstTokenTime) * 1000 : null;
    stats = chunk.speculation;
    figures.textContent = [
      `${numTokens} tokens`,
      rate && `${rate.toFixed(1)} tok/s`,
      stats && `${stats.mean_acceptance_length.toFixed(2)} tokens a pass`,
      choice.finish_reason === "length" && "cut short",
    ].filter(Boolean).join(" · ");
    if (speculation) showCounts(countsByKind);
  }
  return { text: reply.textContent, rate, stats, content, fields };
}

function showCounts(counts) {
  for (const count of document.querySelectorAll("#legend b")) count.textContent = counts[count.dataset.kind] ?? 0;
}

function showChart({ drafted_by_position: drafted, accepted_by_position: accepted }) {
  const columns = drafted.map((total, position) => {
    const column = element("div", "column");
    const track = element("div", "track");
    const bar = element("div", "bar");
    bar.style.height = `${100 * accepted[position] / total}%`;
    track.append(bar);
    column.append(element("span", "share", `${accepted[position]}/${total}`), track, element("span", "", position + 1));
    return column;
  });
  $("#chart").replaceChildren(...(columns.length ? columns : ["Nothing was drafted."]));
}

function setRunning(controller) {
  abortController = controller;
  $("#run").disabled = Boolean(controller);
  $("#stop").disabled = !controller;
}

function clearResults() {
  const results = ".reply, #on .figures, #off .figures, #chart, #verdict, #warnings, #legend b";
  for (const old of document.querySelectorAll(results)) old.replaceChildren();
  for (const part of ["#error", "#values", "#quotes"]) $(part).hidden = true;
}

// On a small screen the results are below the fold. The controls go to the top, so that Stop stays in reach.
function revealResults() {
  const firstLines = $("#on .reply").getBoundingClientRect().top + 100;
  if (firstLines > innerHeight) $(".controls").scrollIntoView({ block: "start" });
}

function showFailure(error) {
  if (error.name === "AbortError") {
    $("#verdict").textContent = "Stopped";
  } else {
    $("#error").textContent = error.message;
    $("#error").hidden = false;
    $("#error").scrollIntoView({ block: "nearest" });
  }
  for (const pane of ["#on", "#off"]) {
    if (!$(`${pane} .reply`).hasChildNodes()) $(`${pane} .figures`).replaceChildren();
  }
}

async function runBoth(event) {
  event.preventDefault();
  clearResults();
  revealResults();
  setRunning(new AbortController());
  try {
    await showModel();
    const request = readForm();
    // One after the other: run together, they would share each step, and neither speed would be its own.
    const on = await generate("#on", request, true);
    showChart(on.stats);
    if (on.fields) showFields(request.messages[0].content, on.content, on.fields);
    const off = await generate("#off", request, false);
    const speed = on.rate && off.rate ? `, ${(on.rate / off.rate).toFixed(2)}× the speed` : "";
    $("#verdict").textContent = (on.text === off.text ? "Same text" : "The texts differ") + speed;
  } catch (error) {
    showFailure(error);
  } finally {
    setRunning(null);
  }
}

keepFormAcrossReloads();
$("#request").addEventListener("submit", runBoth);
$("#stop").addEventListener("click", () => abortController?.abort());
showModel().catch(() => {});  // if the server wants an API key, this reveals the field for one
