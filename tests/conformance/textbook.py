"""Rules as a student would write them for `refopt check --target FILE.py`."""

import numpy as np


def sgd(x, g, state, t, lr, momentum, dampening, nesterov, weight_decay):
    g = g + weight_decay * x
    if not momentum:
        return x - lr * g
    state["velocity"] = momentum * state["velocity"] + (1 - dampening if t > 1 else 1) * g
    return x - lr * (g + momentum * state["velocity"] if nesterov else state["velocity"])


def adamw(x, g, state, t, lr, beta1, beta2, eps, weight_decay):
    m = state["m"] = beta1 * state.get("m", 0) + (1 - beta1) * g
    v = state["v"] = beta2 * state.get("v", 0) + (1 - beta2) * g * g
    x *= 1 - lr * weight_decay
    x -= lr * (m / (1 - beta1**t)) / (np.sqrt(v / (1 - beta2**t)) + eps)
    return x


def adagrad_step(x, g, state, lr, eps):
    state["sum"] += g * g
    return x - lr * g / (np.sqrt(state["sum"]) + eps)


def lion(x, g, state, lr, betas):
    direction = np.sign(betas[0] * state["exp_avg"] + (1 - betas[0]) * g)
    state["exp_avg"] = betas[1] * state["exp_avg"] + (1 - betas[1]) * g
    return x - lr * direction


def riemannian_sgd(x, g, lr, manifold):
    return manifold.retract(x, -lr * manifold.riemannian_gradient(x, g))
