"""The polynomials of Polar Express, one for each of Muon's iterations.

Each is the odd quintic that comes closest to 1 on the range of singular values that the ones before
it leave, starting from [0.001, 1]. They are stretched by 1 %, so that rounding cannot push a value
to where the next polynomial runs away.

Amsel et al. (2025), "The Polar Express: Optimal Matrix Sign Methods and Their Application to the
Muon Algorithm".
"""

# The matrix is first divided by this multiple of its norm, for the same reason.
POLAR_EXPRESS_MARGIN = 1.01

_POLYNOMIALS = (
    (8.237312490495555, -23.157747414558198, 16.680568411445915),
    (4.082441999064835, -2.893047735332586, 0.5252849256975648),
    (3.9263479922546582, -2.8547468034765298, 0.5318022422894988),
    (3.2982187133085143, -2.424541981026706, 0.48632008358844075),
    (2.2970369434552573, -1.63662558125903, 0.4002628455953627),
    (1.8763805351440397, -1.2347896577722228, 0.35891887501668385),
    (1.8564423485617974, -1.2132449880935525, 0.3568003487825883),
    (1.8749994008682747, -1.2499988017229169, 0.3749994008546422),
)


def polar_express(iteration: int) -> tuple[float, float, float]:
    """a, b and c of an iteration, counted from 0. The last polynomial serves all later ones."""
    return _POLYNOMIALS[min(iteration, len(_POLYNOMIALS) - 1)]
