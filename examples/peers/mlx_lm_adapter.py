"""The rotary encoding that the models of mlx-lm build from their configs."""

from importlib.metadata import version
from pathlib import Path

import mlx.core as mx
from mlx_lm.models.rope_utils import initialize_rope

from conformance.protocol.case import Reply, Request
from conformance.targets.target import Target
from mlx_backend.kernels.dtypes import from_numpy, to_numpy

SCALINGS = ["linear", "llama3", "yarn", "longrope", "dynamic", "proportional"]


class Rope(Target):
    name = "mlx-lm"
    version = f"mlx-lm {version('mlx-lm')}"
    declarations = Path(__file__).with_name("mlx_lm.toml")
    # In bfloat16 it rounds each product, which no precision declares.
    supports = {  # noqa: RUF012
        "Rotary": ["float32", "pairing", "offset-per-row", *SCALINGS]
    }

    def run(self, request: Request) -> Reply:
        config, scaling = (
            request["settings"]["config"],
            request["settings"]["config"]["rope_scaling"],
        )
        x, offset = request["arguments"]["x"], request["arguments"]["offset"]
        longest = config.get("max_position_embeddings")
        if scaling and "original_max_position_embeddings" in scaling:
            longest = int(scaling["factor"] * scaling["original_max_position_embeddings"])
        adjacent = request["settings"]["pairing"] == "adjacent"
        rope = initialize_rope(config["head_dim"], config["rope_theta"], adjacent, scaling, longest)
        batch = from_numpy(x if x.ndim > 2 else x[None])
        turned = rope(batch, offset=mx.array(offset) if offset.ndim else offset.item())
        return {"results": {"0": to_numpy(turned).reshape(x.shape)}}


target = Rope()
