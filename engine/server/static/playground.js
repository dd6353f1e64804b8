// Whatever comes from the server is set as textContent, so it is never read as HTML.

const KINDS = { grammar: "grammar", suffix: "suffix", ngram: "suffix", prediction: "suffix", model: "drafter" };
const $ = (selector) => document.querySelector(selector);
let running = null;

function element(tag, className, text = "") {
  return Object.assign(document.createElement(tag), { className, textContent: text });
}

async function call(path, options = {}) {
  const headers = { "Content-Type": "application/json" };
  if ($("#key").value) headers.Authorization = `Bearer ${$("#key").value}`;
  const response = await fetch(path, { ...options, headers });
  if (response.status === 401) $("#key-field").hidden = false;
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw new Error(body?.error?.message ?? `The server answered ${response.status}.`);
}

async function showModel() {
  const { data } = await (await call("v1/models")).json();
  $("#model").textContent = data[0].id;
}

async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", read = await reader.read(); !read.done; read = await reader.read()) {
    const events = (rest + read.value).split("\n\n");
    rest = events.pop();
    for (const data of events.map((event) => event.slice("data: ".length))) {
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
  throw new Error("The server closed the connection in mid-reply.");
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

// Returns the reply's text, its rate after the first token, and its acceptance figures.
async function generate(pane, request, speculation) {
  const reply = $(`${pane} .reply`), figures = $(`${pane} .figures`), counts = {};
  // A salt of its own keeps a run from copying an earlier run's reply, or reusing its prompt.
  const body = JSON.stringify({ ...request, speculation, cache_salt: crypto.getRandomValues(new Uint32Array(4)).join() });
  figures.textContent = "reading the prompt";
  const response = await call("v1/chat/completions", { method: "POST", body, signal: running.signal });
  let first, rate, stats, tokens = 0;
  for await (const chunk of chunksOf(response)) {
    const [choice] = chunk.choices, now = performance.now();
    for (const { text, source } of choice.token_sources) {
      const kind = KINDS[source] ?? "target";
      reply.append(Object.assign(element("span", kind, text), { title: source }));
      counts[kind] = (counts[kind] ?? 0) + 1;
      tokens += 1;
    }
    reply.scrollTop = reply.scrollHeight;
    first ??= now;
    rate = now > first ? (tokens - 1) / (now - first) * 1000 : null;
    stats = chunk.speculation;
    figures.textContent = [
      `${tokens} tokens`,
      rate && `${rate.toFixed(1)} tok/s`,
      stats && `${stats.mean_acceptance_length.toFixed(2)} tokens a pass`,
      choice.finish_reason === "length" && "cut short",
    ].filter(Boolean).join(" · ");
    if (speculation) showCounts(counts);
  }
  return { text: reply.textContent, rate, stats };
}

function showCounts(counts) {
  for (const count of document.querySelectorAll("#legend b")) count.textContent = counts[count.dataset.kind] ?? 0;
}

function showChart({ drafted_by_position: drafted, accepted_by_position: accepted }) {
  const columns = drafted.map((total, position) => {
    const column = element("div", "column"), track = element("div", "track"), bar = element("div", "bar");
    bar.style.height = `${100 * accepted[position] / total}%`;
    track.append(bar);
    column.append(element("span", "share", `${accepted[position]}/${total}`), track, element("span", "", position + 1));
    return column;
  });
  $("#chart").replaceChildren(...(columns.length ? columns : ["Nothing was drafted."]));
}

function setRunning(controller) {
  running = controller;
  $("#run").disabled = Boolean(controller);
  $("#stop").disabled = !controller;
}

async function runBoth(event) {
  event.preventDefault();
  for (const old of document.querySelectorAll(".reply, #on .figures, #off .figures, #chart, #verdict, #legend b")) {
    old.replaceChildren();
  }
  $("#error").hidden = true;
  setRunning(new AbortController());
  try {
    await showModel();
    // In turn: together they would share each step, and neither speed would be its own.
    const request = readForm(), on = await generate("#on", request, true);
    showChart(on.stats);
    const off = await generate("#off", request, false);
    const speed = on.rate && off.rate ? `, ${(on.rate / off.rate).toFixed(2)}× the speed` : "";
    $("#verdict").textContent = (on.text === off.text ? "Same text" : "The texts differ") + speed;
  } catch (error) {
    if (error.name === "AbortError") $("#verdict").textContent = "Stopped";
    else Object.assign($("#error"), { textContent: error.message, hidden: false });
    for (const pane of ["#on", "#off"]) if (!$(`${pane} .reply`).hasChildNodes()) $(`${pane} .figures`).replaceChildren();
  } finally {
    setRunning(null);
  }
}

$("#request").addEventListener("submit", runBoth);
$("#stop").addEventListener("click", () => running?.abort());
showModel().catch(() => {});  // if it needs a key, the field for one is now shown
