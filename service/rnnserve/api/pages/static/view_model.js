// The view of a model's description.
import { chooseVersion } from "./actions.js";
import { byId, element, on, option, setValue, term, whenChanged } from "./dom.js";
import { takesTokens } from "./model.js";
import { currentBench, currentModel } from "./state.js";

on(byId("version"), "change", () => chooseVersion(currentBench(), byId("version").value));

export function drawModel(bench) {
  if (!bench) return;
  // The listing has today's versions, which an older version's own description may not.
  drawDescription(bench.model, currentModel().versions);
  if (!bench.running) setValue(byId("version"), bench.model.version ?? ""); // a choice may have failed
}

const drawDescription = whenChanged((model, versions) => {
  document.title = `${model.name} · rnnserve`;
  byId("name").textContent = model.name;
  byId("description").textContent = model.description ?? "";

  byId("versions").hidden = !versions;
  byId("version").replaceChildren(...(versions ?? []).map((version) => option(version, version)));
  byId("version").value = model.version ?? "";

  byId("outline").textContent = outline(model);
  const chips = model.layers.map((layer) => {
    return element("li", {}, `${layer.type} `, element("small", {}, `${layer.input_size} → ${layer.output_size}`));
  });
  byId("layers").replaceChildren(...chips);

  const known = Object.entries(facts(model)).filter(([, value]) => value);
  byId("facts").replaceChildren(...known.map(([name, value]) => term(name, value)));
  byId("assumed").hidden = !model.assumptions.length;
  byId("assumptions").replaceChildren(...model.assumptions.map((sentence) => element("li", {}, sentence)));
});

function outline({ layers, window: steps, horizon, distribution }) {
  const parts = [
    layers.length ? `${layers.length} layer${layers.length > 1 ? "s" : ""}` : "its own graph",
    steps && `a window of ${steps}`,
    horizon && `a horizon of ${horizon}`,
    distribution && `a ${distribution} distribution`,
  ];
  return parts.filter(Boolean).join(" · ");
}

function facts(model) {
  return {
    input: takesTokens(model) ? `${model.vocabulary_size} kinds of token` : `${model.input_size} a step`,
    output: `${model.output_size} a ${model.pooled ? "sequence" : "step"}`,
    "runs on": `${model.device}, ${model.kernels}, ${model.precision}`,
    streams: model.streamable ? "yes" : "no",
    fingerprint: model.fingerprint,
  };
}
