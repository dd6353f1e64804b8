// Runs one prompt with speculation on and then off, and colours each token by the source of its draft.
// Whatever comes from the server is set as textContent, so it is never read as HTML.

// The legend's entry, which is also a CSS class, for each source of draft tokens. Any other source is the target.
const KIND_BY_SOURCE = { grammar: "grammar", suffix: "suffix", ngram: "suffix", prediction: "suffix", model: "drafter" };
const $ = (selector) => document.querySelector(selector);
let abortController = null;  // of the run in progress

function element(tag, className, text = "") {
  return Object.assign(document.createElement(tag), { className, textContent: text });
}

// Like fetch, but it sends the API key, and throws the server's message if the request is refused.
async function callApi(path, options = {}) {
  const headers = { "Content-Type": "application/json" };
  if ($("#key").value) headers.Authorization = `Bearer ${$("#key").value}`;
  const response = await fetch(path, { ...options, headers });
  if (response.status === 401) $("#key-field").hidden = false;
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw new Error(body?.error?.message ?? `The server answered ${response.status}.`);
}

async function showModel() {
  const response = await callApi("v1/models");
  const { data } = await response.json();
  $("#model").textContent = data[0].id;
}

// Yields the JSON of each server-sent event.
async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let incomplete = "";
  while (true) {
    const { done, value } = await reader.read();
    if (done) throw new Error("The server closed the connection in mid-reply.");
    const events = (incomplete + value).split("\n\n");
    incomplete = events.pop();
    for (const event of events) {
      const data = event.slice("data: ".length);
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}

function readForm() {
  const schema = $("#schema").value.trim();
  return {
    messages: [{ role: "user", content: $("#prompt").value }],
    temperature: $("#temperature").valueAsNumber,
    seed: $("#seed").valueAsNumber,
    max_tokens: $("#max-tokens").valueAsNumber,
    // As text, since JavaScript would reorder keys that look like numbers, and round long integers.
    structured_outputs: schema ? { json: schema } : null,
    stream: true,
    return_token_sources: true,
  };
}

// Streams a reply into a pane. Returns its text, its tokens a second after the first, and its speculation statistics.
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
  for await (const chunk of chunksOf(response)) {
    if (chunk.warnings) $("#warnings").replaceChildren(...chunk.warnings.map((text) => element("li", "", text)));
    const [choice] = chunk.choices;
    const now = performance.now();
    for (const { text, source } of choice.token_sources) {
      const kind = KIND_BY_SOURCE[source] ?? "target";
      const token = element("span", kind, text);
      token.title = source;
      reply.append(token);
      countsByKind[kind] = (countsByKind[kind] ?? 0) + 1;
      numTokens += 1;
    }
    reply.scrollTop = reply.scrollHeight;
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
  return { text: reply.textContent, rate, stats };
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
  $("#error").hidden = true;
}

function showFailure(error) {
  if (error.name === "AbortError") {
    $("#verdict").textContent = "Stopped";
  } else {
    $("#error").textContent = error.message;
    $("#error").hidden = false;
  }
  for (const pane of ["#on", "#off"]) {
    if (!$(`${pane} .reply`).hasChildNodes()) $(`${pane} .figures`).replaceChildren();
  }
}

async function runBoth(event) {
  event.preventDefault();
  clearResults();
  setRunning(new AbortController());
  try {
    await showModel();
    const request = readForm();
    // One after the other: run together, they would share each step, and neither speed would be its own.
    const on = await generate("#on", request, true);
    showChart(on.stats);
    const off = await generate("#off", request, false);
    const speed = on.rate && off.rate ? `, ${(on.rate / off.rate).toFixed(2)}× the speed` : "";
    $("#verdict").textContent = (on.text === off.text ? "Same text" : "The texts differ") + speed;
  } catch (error) {
    showFailure(error);
  } finally {
    setRunning(null);
  }
}

$("#request").addEventListener("submit", runBoth);
$("#stop").addEventListener("click", () => abortController?.abort());
showModel().catch(() => {});  // if the server wants an API key, this reveals the field for one
