"""Small calls that between them launch every tuned network kernel of CUDA.

`python every_kernel.py DEVICE CASE...` runs some, and prints their kernels. It avoids PyTorch,
which is slow to start under compute-sanitizer.
"""

import json
import sys
from dataclasses import dataclass, field, replace

import numpy as np

import smalt
from smalt import _core
from smalt._interop import to_device


@dataclass(frozen=True)
class Case:
    kernels: str  # Parts of names that must be among those launched.
    network: dict | None
    precision: str = "float16"
    encoding: dict = field(default_factory=lambda: {"otype": "Identity"})
    inputs: int = 3
    rows: int = 333
    orders: int = 1
    members: int = 1
    size: float = 1  # Of the inputs.
    along_axes: bool = False
    moves_params: bool = False
    mma_sync: bool = False


def mlp(width, depth, **keys):
    return {"n_neurons": width, "n_hidden_layers": depth, "use_biases": True} | keys


def grid(features, **keys):
    sizes = {"n_levels": 5, "log2_hashmap_size": 12, "base_resolution": 5, "per_level_scale": 2}
    return {"otype": "HashGrid", "n_features_per_level": features} | sizes | keys


SMOOTH = {"activation": "Tanh", "skip_connections": [1]}
GRIDS = "GridForward GridInputGradient GridScatter"
MATRIX_CASES = {
    "resident": Case("MlpForward MlpBackward", mlp(41, 2, activation="SiLU"), inputs=27, size=1e6),
    "relayed": Case("MlpBackward<0 MlpBackward<2 RedoStrays", mlp(128, 3), inputs=32, size=1e6),
    "chained": Case("WideChain WideGradient PackScales", mlp(150, 2, **SMOOTH), orders=2),
    "limbs": Case(
        "WideChain WideGradient ActivateOutputJets",
        mlp(130, 2, output_activation="Sigmoid", **SMOOTH),
        "float32",
        orders=3,
    ),
}
CASES = {
    **MATRIX_CASES,
    **{f"{name}-mma": replace(case, mma_sync=True) for name, case in MATRIX_CASES.items()},
    "tiled": Case("WideChain", mlp(300, 2, **SMOOTH), "bfloat16", along_axes=True),
    "wide-strays": Case("ReplacePartials", mlp(520, 2), rows=700, size=1e6),
    "widest-strays": Case("WideGradient", mlp(1100, 1), size=1e6),
    "jets": Case("JetsForward JetsBackward", mlp(21, 3, **SMOOTH), "float32", orders=3),
    "axes": Case("JetsForward JetsBackward", mlp(64, 5, **SMOOTH), along_axes=True),
    "single": Case("JetsForward JetsBackward", mlp(16, 0), "float32", orders=3, members=3),
    "ensemble": Case("JetsForward JetsBackward", mlp(32, 2), inputs=16, members=3),
    "layerwise": Case("Gemm", mlp(21, 1), "float32", orders=2, moves_params=True),
    "blob": Case("Encode", mlp(16, 0), encoding={"otype": "OneBlob", "n_bins": 8}),
    "grid-fed": Case(f"{GRIDS} MlpBackward", mlp(64, 1), encoding=grid(2), rows=70_001),
    **{f"grid{n}": Case(GRIDS, None, "float32", grid(n), orders=3, size=3) for n in (1, 4, 8)},
}


def run(case, device):
    random = np.random.default_rng(0)
    texts = json.dumps(case.encoding), case.network and json.dumps(case.network)
    module = _core.Module(device, case.inputs, case.network and 3, *texts, case.precision)

    def draw(*shape, size=1):
        return to_device((random.random(shape, np.float32) - 0.25) * np.float32(size), device)

    rows, outputs = case.rows, module.n_output_dims
    shape = (module.n_params,) if case.members == 1 else (case.members, module.n_params)
    x, params = draw(rows, case.inputs, size=case.size), draw(*shape, size=0.1)
    y, dy, dx, dparams = draw(rows, outputs), draw(rows, outputs), draw(*x.shape), draw(*shape)
    if case.along_axes:
        results = [y, draw(rows, outputs * case.inputs), draw(rows, outputs * case.inputs)]
        module.derivatives(x, params, results)
        module.derivatives_backward(x, params, results, dx, dparams)
        return
    sizes = [module.tape_bytes(rows, segment) for segment in range(3)]
    tape = [_core.Array.empty(device, (size,), "uint8") for size in sizes if size]
    for order in range(case.orders):
        directions = [(x, params if case.moves_params else None)] * order
        module.forward(x, params, y, directions, tape=[] if order else tape[:1])
        module.backward(x, params, dy, dx, dparams, directions, tape=tape[: order + 2])


if __name__ == "__main__":
    chosen = _core.find_device(sys.argv[1])
    for name in sys.argv[2:]:
        with smalt.settings.override(cuda_mma_sync=CASES[name].mma_sync), smalt.profile() as report:
            run(CASES[name], chosen)
            chosen.synchronize()
        print(name, *sorted({f"{k.name} ({k.variant})" for k in report.kernels}), flush=True)
