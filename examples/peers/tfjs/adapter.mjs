// The optimizers of TensorFlow.js, on its CPU backend.
//
//   npm ci --prefix examples/javascript && npm ci --prefix examples/peers/tfjs
//   refopt check --exec "node examples/peers/tfjs/adapter.mjs" --declare examples/peers/tfjs.toml

import tf from "@tensorflow/tfjs-core";
import "@tensorflow/tfjs-backend-cpu";
import { mapValues, serve, Tensor } from "../../javascript/protocol.mjs";

// `moments` has refopt's names for what getWeights() gives, in its order.
const RULES = {
  SGD: {
    settings: ["momentum", "nesterov"],
    make: (s) => (s.momentum ? tf.train.momentum(0, s.momentum, s.nesterov) : tf.train.sgd(0)),
    moments: (s) => (s.momentum ? ["velocity"] : []),
  },
  RMSprop: {
    settings: ["alpha", "eps", "momentum", "centered"],
    make: (s) => tf.train.rmsprop(0, s.alpha, s.momentum, s.eps, s.centered),
    moments: (s) => ["square_avg", "velocity", ...(s.centered ? ["grad_avg"] : [])],
  },
  Adagrad: {
    settings: ["initial_accumulator_value"],
    make: (s) => tf.train.adagrad(0, s.initial_accumulator_value),
    moments: () => ["sum"],
  },
  AdaDelta: {
    settings: ["rho", "eps"],
    make: (s) => tf.train.adadelta(0, s.rho, s.eps),
    moments: () => ["square_avg", "acc_delta"],
  },
  Adam: {
    settings: ["betas", "eps"],
    make: (s) => tf.train.adam(0, ...s.betas, s.eps),
    moments: () => ["exp_avg", "exp_avg_sq"],
  },
  // Its getWeights() is not implemented.
  Adamax: { settings: ["betas", "eps"], make: (s) => tf.train.adamax(0, ...s.betas, s.eps) },
};
const FEATURES = ["float32", "any-rank", "missing-gradient", "empty-tensor"];
const WITH_STATE = ["set-state", "read-state", "reload"];

const theirs = (array) => array && tf.tensor(array.data, array.shape);
const ours = (tensor) => new Tensor(tensor.shape, tensor.dataSync());

function hello() {
  const features = (rule) => [...FEATURES, ...rule.settings, ...(rule.moments ? WITH_STATE : [])];
  const version = `TensorFlow.js ${tf.version_core}`;
  return { name: "TensorFlow.js", version, supports: mapValues(RULES, features) };
}

async function run({ rule, settings, parameters, state, steps }) {
  tf.disposeVariables();
  const variables = mapValues(parameters, (x, name) => tf.variable(theirs(x), true, name));
  const names = Object.keys(parameters);
  const moments = RULES[rule].moments?.(settings);
  const slots = moments?.flatMap((moment) => names.map((name) => [name, moment]));
  let optimizer = RULES[rule].make(settings);
  if (state) {
    const start = ([name, moment]) => theirs(state[name][moment] ?? parameters[name].zeros());
    const tensors = [tf.scalar(state[names[0]].step, "int32"), ...slots.map(start)];
    await optimizer.setWeights(tensors.map((tensor) => ({ tensor })));
  }
  for (const { learning_rate, reload, gradients } of steps) {
    if (reload) {
      const saved = await optimizer.getWeights();
      optimizer = RULES[rule].make(settings);
      await optimizer.setWeights(saved);
    }
    if (optimizer.setLearningRate) optimizer.setLearningRate(learning_rate);
    else optimizer.learningRate = learning_rate;
    optimizer.applyGradients(names.map((name) => ({ name, tensor: theirs(gradients[name]) })));
  }
  const reached = mapValues(parameters, () => ({}));
  const [, ...weights] = slots ? await optimizer.getWeights() : [];
  slots?.forEach(([name, moment], i) => (reached[name][moment] = ours(weights[i].tensor)));
  return { status: "ok", parameters: mapValues(variables, ours), state: reached };
}

await serve({ hello, steps: run });
