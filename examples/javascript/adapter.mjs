// The rules of rules.mjs, behind the protocol of docs/protocol.md.
//
//   npm ci --prefix examples/javascript
//   refopt check --exec "node examples/javascript/adapter.mjs"

import { load, mapValues, save, serve } from "./protocol.mjs";
import { RULES, update } from "./rules.mjs";

const FEATURES = [
  "float32",
  "float64",
  "weight_decay",
  "any-rank",
  "any-combination",
  "set-state",
  "read-state",
  "missing-gradient",
  "reload",
  "groups",
  "maximize",
  "empty-tensor",
];

function hello() {
  return {
    name: "JavaScript example",
    device: `Node ${process.version}`,
    supports: mapValues(RULES, (rule) => [...FEATURES, ...rule.settings]),
  };
}

function run({ rule: ruleName, settings, parameters, state: start, steps, groups, maximize }) {
  const rule = RULES[ruleName];
  const groupOf = (name) => groups?.find((group) => group.parameters.includes(name));
  const settingsOf = (name) => ({ ...settings, ...groupOf(name)?.settings });
  const fresh = (parameter, name) => ({
    step: 0,
    ...Object.fromEntries(rule.moments(settingsOf(name)).map((key) => [key, parameter.zeros()])),
  });
  let state = start ?? mapValues(parameters, fresh);
  for (const { learning_rate, reload, gradients } of steps) {
    if (reload) state = load(save(state));
    for (const [name, gradient] of Object.entries(gradients)) {
      const rate = learning_rate * (groupOf(name)?.lr_scale ?? 1);
      const downhill = maximize ? gradient.negated() : gradient;
      update(rule, settingsOf(name), parameters[name], downhill, state[name], rate);
    }
  }
  return { status: "ok", parameters, state, gradients: steps.at(-1).gradients };
}

await serve({ hello, steps: run });
