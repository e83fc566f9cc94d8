// The page at /. Users' names and data reach it only as text nodes.
import { describeFormat, exampleText, readInput } from "./input.js";
import { startLive } from "./live.js";
import { element, showResult } from "./result.js";

const $ = (id) => document.getElementById(id);
let key = sessionStorage.getItem("rnnserve-key"), models = [], model, request, turn = 0;

const path = () => `v1/models/${encodeURIComponent(model.name)}`;

async function call(url, body) {
  const headers = key ? { Authorization: `Bearer ${key}` } : {};
  const options = body ? { method: "POST", body: JSON.stringify(body) } : {};
  const reply = await fetch(url, { headers, ...options }).catch((error) => {
    throw new Error(`The server did not answer: ${error.message}`);
  });
  if (reply.ok) return reply;
  const problem = await reply.json().catch(() => ({}));
  throw Object.assign(new Error(problem.error ?? `The reply had status ${reply.status}.`), problem);
}

async function start() {
  try {
    ({ models } = await (await call("v1/models")).json());
  } catch (error) {
    $("login").hidden = !key && error.code !== "unauthorized";
    $("trouble").textContent = key || $("login").hidden ? error.message : "";
    return $("key").focus();
  }
  if (key) sessionStorage.setItem("rnnserve-key", key);
  $("trouble").textContent = models.length ? "" : "This server has no model loaded.";
  $("login").hidden = true;
  $("app").hidden = false;
  $("models").replaceChildren(...models.map((each) => {
    const doubts = each.assumptions.length ? ` · ${each.assumptions.length} assumed` : "";
    const link = element("a", each.name, element("small", `${each.device} · ${each.kernels}${doubts}`));
    link.href = `#${new URLSearchParams({ model: each.name })}`;
    return element("li", link);
  }));
  startLive($("live"), async () => (await call("metrics")).text());
  select();
}

function select() {
  const name = new URLSearchParams(location.hash.slice(1)).get("model");
  model = models.find((each) => each.name === name) ?? models[0];
  if (!model) return;
  models.forEach((each, at) => { $("models").children[at].firstChild.ariaCurrent = each === model ? "page" : null; });
  $("model").hidden = false;
  $("name").textContent = model.name;
  $("layers").replaceChildren(...model.layers.map((layer) =>
    element("li", `${layer.type} `, element("small", `${layer.input_size} → ${layer.output_size}`))));
  const takesTokens = model.input_kind === "token";
  const facts = {
    input: takesTokens ? `${model.vocabulary_size} kinds of token` : `${model.input_size} a step`,
    output: `${model.output_size} a ${model.pooled ? "sequence" : "step"}`,
    device: model.device, kernels: model.kernels, streams: model.streamable ? "yes" : "no",
    versions: model.versions?.join(", "), fingerprint: model.fingerprint,
  };
  $("facts").replaceChildren(...Object.entries(facts).filter(([, value]) => value)
    .map(([term, value]) => element("div", element("dt", term), element("dd", value))));
  $("assumed").hidden = !model.assumptions.length;
  $("assumptions").replaceChildren(...model.assumptions.map((sentence) => element("li", sentence)));
  $("format").textContent = describeFormat(model);

  $("generation").hidden = !model.generates;
  $("steps").value = !model.generates || !model.streamable ? 0 : takesTokens ? 400 : 52;
  $("window").value = model.window ?? (model.streamable ? "" : model.max_steps ?? "");
  $("temperature").parentElement.hidden = !takesTokens;
  $("data").value = "";
  runExample();
}

let madeUp = null; // the text of the last example, if it was no real data
const runExample = () => run(async () => {
  const reply = await call(`${path()}/example`), text = exampleText(model, await reply.json());
  madeUp = reply.headers.get("Rnnserve-Example") === "made-up" ? text : null;
  return text;
});

// `getText` gives the input. An answer is dropped if another run has begun meanwhile.
async function run(getText = () => $("data").value) {
  const own = ++turn;
  $("status").textContent = "running…";
  $("error").textContent = "";
  $("code").hidden = true; // until there is a request for this input
  showResult($("result"));
  try {
    const text = await getText();
    if (own !== turn) return;
    const input = readInput(model, $("data").value = text);
    request = input.request;
    if (+$("steps").value) {
      request.generate ??= { steps: +$("steps").value, window: $("window").value ? +$("window").value : undefined };
      if (model.input_kind === "token") request.generate.temperature ??= +$("temperature").value;
    }
    showSnippet();
    const started = performance.now(), reply = await (await call(`${path()}/infer`, request)).json();
    if (own !== turn) return;
    $("status").textContent = `in ${Math.ceil(performance.now() - started)} ms${text === madeUp ? ", for made-up input" : ""}`;
    showResult($("result"), model, input, reply);
  } catch (error) {
    if (own !== turn) return;
    $("status").textContent = "";
    $("error").textContent = error.message;
  }
}

function showSnippet() {
  $("code").hidden = false;
  const root = new URL(".", location).href, shell = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  const python = (value) => JSON.stringify(value).replace(/"(\\.|[^"\\])*"|null|true|false/g, (word) =>
    ({ null: "None", true: "True", false: "False" })[word] ?? word);
  const { sequences, return_states, ...options } = request;
  $("snippet").textContent = document.querySelector("[name=language]:checked").value === "curl"
    ? `curl ${shell(`${root}${path()}/infer`)}${key ? ' -H "Authorization: Bearer $RNNSERVE_API_KEY"' : ""} -d ${shell(JSON.stringify(request))}`
    : [
      "import rnnserve\n",
      `client = rnnserve.Client(${python(root)})${key ? "  # with RNNSERVE_API_KEY set" : ""}`,
      `result = client.run(${[python(model.name), python(sequences),
        ...Object.entries(options).map(([name, value]) => `${name}=${python(value)}`)].join(", ")})`,
      `print(result.${request.generate ? "generated" : model.labels ? "labels" : "outputs"}[0])`,
    ].join("\n");
  $("copy").textContent = "Copy";
}

function on(target, type, handler) {
  target.addEventListener(type, (event) => {
    event.preventDefault();
    handler(event);
  });
}

const open = (file) => file && run(() => file.text());

on($("login"), "submit", () => { key = $("key").value.trim(); start(); });
on($("request"), "submit", () => run());
on($("example"), "click", runExample);
on($("choose"), "click", () => $("file").click());
on($("file"), "change", () => { open($("file").files[0]); $("file").value = ""; });
on($("code"), "change", showSnippet);
on($("copy"), "click", () => {
  getSelection().selectAllChildren($("snippet"));
  $("copy").textContent = document.execCommand("copy") ? "Copied" : "Selected"; // the newer API needs HTTPS
});
on(window, "hashchange", select);
on(window, "dragover", () => document.body.classList.add("dropping"));
on(window, "dragleave", () => document.body.classList.remove("dropping"));
on(window, "drop", (event) => { document.body.classList.remove("dropping"); open(event.dataTransfer.files[0]); });
start();
