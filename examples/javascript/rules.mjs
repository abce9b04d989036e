// The equations of docs/reference, for one coordinate.
//
// `moments` names the state that the settings call for. `step` takes the settings, the coordinate
// x, its gradient g (after weight decay), its moments s, the rate and the step count t. It updates
// s and returns the new x.

const SGD = {
  settings: ["momentum", "dampening", "nesterov"],
  moments: ({ momentum }) => (momentum ? ["velocity"] : []),
  step({ momentum, dampening, nesterov }, x, g, s, lr, t) {
    if (!momentum) return x - lr * g;
    const weight = t === 1 ? 1 : 1 - dampening;
    s.velocity = momentum * s.velocity + weight * g;
    const d = nesterov ? g + momentum * s.velocity : s.velocity;
    return x - lr * d;
  },
};

const RMSprop = {
  settings: ["alpha", "eps", "momentum", "centered"],
  moments: ({ momentum, centered }) => [
    "square_avg",
    ...(centered ? ["grad_avg"] : []),
    ...(momentum ? ["velocity"] : []),
  ],
  step({ alpha, eps, momentum, centered }, x, g, s, lr) {
    s.square_avg = alpha * s.square_avg + (1 - alpha) * g * g;
    let w = s.square_avg;
    if (centered) {
      s.grad_avg = alpha * s.grad_avg + (1 - alpha) * g;
      // Rounding can take the variance of a steady gradient below zero.
      w = Math.max(w - s.grad_avg ** 2, 0);
    }
    let d = g / (Math.sqrt(w) + eps);
    if (momentum) {
      s.velocity = momentum * s.velocity + d;
      d = s.velocity;
    }
    return x - lr * d;
  },
};

const Adam = {
  settings: ["betas", "eps", "amsgrad", "lr_decay"],
  moments: ({ amsgrad }) => ["exp_avg", "exp_avg_sq", ...(amsgrad ? ["max_exp_avg_sq"] : [])],
  step({ betas: [beta1, beta2], eps, amsgrad, lr_decay }, x, g, s, rate, t) {
    const lr = rate / (1 + (t - 1) * lr_decay);
    s.exp_avg = beta1 * s.exp_avg + (1 - beta1) * g;
    s.exp_avg_sq = beta2 * s.exp_avg_sq + (1 - beta2) * g * g;
    if (amsgrad) s.max_exp_avg_sq = Math.max(s.max_exp_avg_sq, s.exp_avg_sq);
    const mHat = s.exp_avg / (1 - beta1 ** t);
    const vHat = (amsgrad ? s.max_exp_avg_sq : s.exp_avg_sq) / (1 - beta2 ** t);
    return x - (lr * mHat) / (Math.sqrt(vHat) + eps);
  },
};

export const RULES = { SGD, RMSprop, Adam };

// Arithmetic is in float64, as all of JavaScript's is. A Float32Array rounds when it is stored to.
export function update(rule, settings, parameter, gradient, state, lr) {
  const names = rule.moments(settings);
  state.step += 1;
  parameter.data.forEach((x, i) => {
    const g = gradient.data[i] + settings.weight_decay * x;
    const s = Object.fromEntries(names.map((name) => [name, state[name].data[i]]));
    parameter.data[i] = rule.step(settings, x, g, s, lr, state.step);
    for (const name of names) state[name].data[i] = s[name];
  });
}
