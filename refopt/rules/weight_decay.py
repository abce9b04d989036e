"""Weight decay pulls a parameter toward zero. Every rule applies it first, in one of two ways."""

from refopt.arrays import Array


def decay(
    x: Array, g: Array, lr: float | Array, strength: float, decoupled: bool
) -> tuple[Array, Array]:
    """The parameter and the gradient after weight decay.

    `strength` is the rule's `weight_decay`, and lr the rate of this step, after any `lr_decay`.

    coupled (L2):  g ← g + strength · x          the rule then rescales it with the gradient
    decoupled:     x ← (1 − lr · strength) · x   the rule never sees it

    Loshchilov and Hutter (2019), "Decoupled Weight Decay Regularization".
    """
    if not strength:
        return x, g
    if decoupled:
        return (1 - lr * strength) * x, g
    return x, g + strength * x
