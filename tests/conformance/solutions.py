"""Bodies for the starters of `refopt exercise`, which use only what each starter says."""

import textwrap

ADAM = """
beta1, beta2 = betas
m = beta1 * state["exp_avg"] + (1 - beta1) * g
v = beta2 * state["exp_avg_sq"] + (1 - beta2) * g**2
state["exp_avg"], state["exp_avg_sq"] = m, v
m_hat, v_hat = m / (1 - beta1**t), v / (1 - beta2**t)
return x - lr * m_hat / (np.sqrt(v_hat) + eps)
"""

SOLUTIONS = {
    "Adam": ADAM,
    "AdamW": "x = (1 - lr * weight_decay) * x" + ADAM,
    "SGD": """
b = state["velocity"] = momentum * state["velocity"] + g
return x - lr * b
""",
    "RMSprop": """
s = state["square_avg"] = alpha * state["square_avg"] + (1 - alpha) * g**2
return x - lr * g / (np.sqrt(s) + eps)
""",
    "Muon": """
x = (1 - lr * weight_decay) * x
m = state["velocity"] = momentum * state["velocity"] + (1 - momentum) * g
d = momentum * m + (1 - momentum) * g
if x.ndim < 2:
    return x - lr * d
o = d.reshape(len(d), -1) / max(np.sqrt(np.sum(d**2)), 1e-7)
for _ in range(ns_steps):
    A = o @ o.T
    o = 3.4445 * o + (-4.775 * A + 2.0315 * A @ A) @ o
return x - lr * np.sqrt(max(1, o.shape[0] / o.shape[1])) * o.reshape(x.shape)
""",
    "RiemannianAdam": """
beta1, beta2 = betas
r = manifold.riemannian_gradient(x, g)
m = beta1 * state["exp_avg"] + (1 - beta1) * r
v = beta2 * state["exp_avg_sq"] + (1 - beta2) * manifold.squared_lengths(x, r)
y = manifold.retract(x, -lr * (m / (1 - beta1**t)) / (np.sqrt(v / (1 - beta2**t)) + eps))
state["exp_avg"], state["exp_avg_sq"] = manifold.transport(x, y, m), v
return y
""",
    "Twiddle": """
beta1, beta2 = betas
w, G = (a.reshape(-1, 2) @ np.array([1, 1j]) for a in (x, g))
u = w / abs(w)
a = (G * u.conj()).imag
m = state["exp_avg"] = beta1 * state["exp_avg"] + (1 - beta1) * a
v = state["exp_avg_sq"] = beta2 * state["exp_avg_sq"] + (1 - beta2) * a**2
w = u * np.exp(-1j * lr * (m / (1 - beta1**t)) / (np.sqrt(v / (1 - beta2**t)) + eps))
return np.stack([w.real, w.imag], axis=-1).reshape(x.shape)
""",
}

# This fits any starter, since it passes on whatever the function is given.
BY_THE_REFERENCE = """
settings = {{k: v for k, v in locals().items() if k not in ("x", "g", "state", "t", "lr")}}
import refopt
rule = refopt.{rule}(learning_rate=lr, **settings)
blank = rule.blank_state(x.shape)
arrays = {{key: np.asarray(state[key], x.dtype) for key in blank.arrays()}}
x, new = rule.step(x, g, type(blank)(step=t - 1, **arrays))
state.update(new.arrays())
return x
"""


def filled_in(starter, body):
    """The starter with this body in place of its last line."""
    return starter[: starter.rindex("    raise ")] + textwrap.indent(body.strip(), "    ") + "\n"
