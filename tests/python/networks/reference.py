"""tiny-cuda-nn's mathematics in float64 PyTorch, sharing no code with Smalt.

Derivatives come from autograd. Configs must spell names as tiny-cuda-nn's documentation does.
"""

import itertools
import math
from dataclasses import dataclass

import numpy as np
import torch
from torch.nn import functional

PRIMES = (1958374283, 2654435761, 805459861, 3674653429, 2097192037, 1434869437, 2165219737)
U32 = 0xFFFFFFFF

ACTIVATIONS = {
    "None": lambda x: x,
    "ReLU": torch.relu,
    "LeakyReLU": lambda x: functional.leaky_relu(x, 0.01),
    "Exponential": torch.exp,
    "Sigmoid": torch.sigmoid,
    "Tanh": torch.tanh,
    "Sine": torch.sin,
    "SiLU": functional.silu,
    "Softplus": lambda x: functional.softplus(x, beta=10, threshold=500),
    "Squareplus": lambda x: (10 * x + torch.sqrt(100 * x * x + 4)) / 20,
}


def up(value, multiple):
    return -(-value // multiple) * multiple


def rounded(x, precision):
    """`x` as that type holds it, with the derivative of `x` itself."""
    return x + (x.detach().to(getattr(torch, precision)).double() - x.detach())


def pcg32(draw, seed=1337):
    """Output number `draw` of the generator."""
    modulus, multiplier = 1 << 64, 6364136223846793005
    state = ((3 + seed) * multiplier + 3) % modulus
    power = pow(multiplier, draw, modulus * (multiplier - 1))
    state = (power * state + 3 * ((power - 1) // (multiplier - 1))) % modulus
    word, turn = ((state >> 18 ^ state) >> 27) & U32, state >> 59
    return (word >> turn | word << (32 - turn)) & U32


@dataclass
class Encoding:
    width: int
    features: object  # (x, params, padded width) -> features
    n_params: int = 0
    alignment: int = 1


def encoding(config, dims):
    kind = config.get("otype", "OneBlob")
    if kind.endswith("Grid"):
        return _grid(config, dims)
    if kind == "Composite":
        return _composite(config, dims)
    if kind == "NRC":
        nested = [
            {"otype": "TriangleWave", "n_dims_to_encode": 3} | _only(config, "n_frequencies"),
            {"otype": "OneBlob", "n_dims_to_encode": 5, "n_bins": config.get("n_bins", 4)},
            {"otype": "Identity"},
        ]
        return _composite({"nested": nested}, dims)
    function = {
        "Identity": lambda x, c: x * c.get("scale", 1) + c.get("offset", 0),
        "Empty": lambda x, c: x[:, :0],
        "Frequency": _frequency,
        "TriangleWave": _triangle_wave,
        "OneBlob": _one_blob,
        "SphericalHarmonics": _harmonics,
    }[kind]

    def features(x, _params, width):
        values = function(x, config).flatten(1)
        pad = width - values.shape[1]
        return functional.pad(values, (pad, 0) if function is _harmonics else (0, pad), value=1)

    return Encoding(function(torch.zeros(1, dims).double(), config).numel(), features)


def _only(config, key):
    return {key: config[key]} if key in config else {}


def _frequency(x, config):
    angle = x[..., None] * math.pi * 2.0 ** torch.arange(config.get("n_frequencies", 12)).double()
    return torch.stack([angle.sin(), angle.cos()], -1)


def _triangle_wave(x, config):
    k = torch.arange(config.get("n_frequencies", 12)).double()
    v = x[..., None] * 2 ** (k - 1) + k / 4
    return 4 * (v - v.floor() - 0.5).abs() - 1


def _one_blob(x, config):
    n = config.get("n_bins", 16)
    distance = torch.arange(n + 1).double() / n - x[..., None]
    u = (n * torch.stack([distance - 1, distance, distance + 1])).clamp(-1, 1)
    return (15 / 16 * (u - 2 * u**3 / 3 + u**5 / 5)).sum(0).diff(dim=-1)


def _harmonics(unit_cube, config):
    x, y, z = (2 * unit_cube - 1).unbind(1)
    columns = []
    for band in range(config.get("degree", 4)):
        for signed in range(-band, band + 1):
            m = abs(signed)
            legendre = np.polynomial.Legendre.basis(band).convert(kind=np.polynomial.Polynomial)
            radial = sum(float(c) * z**p for p, c in enumerate(legendre.deriv(m).coef))
            around = sum(
                math.comb(m, p) * (-1) ** (p // 2) * x ** (m - p) * y**p
                for p in range(signed < 0, m + 1, 2)
            )
            norm = (2 * band + 1) / (4 * math.pi) / math.perm(band + m, 2 * m) * (2 if m else 1)
            columns.append((-1) ** m * math.sqrt(norm) * radial * around)
    return torch.stack(columns, 1)


def _hash(name, corner):
    dims = corner.shape[1]
    if name == "Rng":
        draws = np.zeros(len(corner), np.uint64)
        for d in range(dims):
            draws ^= corner[:, d] << np.uint64(d * (64 // dims))
        return np.array([pcg32(int(draw)) for draw in draws], np.uint64)
    key = np.zeros(len(corner), np.uint64)
    primes = {"CoherentPrime": (1, *PRIMES[1:]), "ReversedPrime": PRIMES[::-1]}.get(name, PRIMES)
    for d in range(dims):
        if name == "BaseConvert":
            key = (key + corner[:, d]) * np.uint64(2531011)
        else:
            key ^= corner[:, d] * np.uint64(primes[d])
    return key & np.uint64(U32)


def _entries(config, kind, corner, resolution, size):
    index, stride = np.zeros(len(corner), np.uint64), 1
    old_rule = config.get("indexing") == "1.x"
    for d, cells in enumerate(resolution):
        if old_rule and stride > size:
            break
        index += corner[:, d] * np.uint64(stride & U32)
        stride = stride * cells & U32 if old_rule else stride * cells
    if kind == "Hash" and stride > size:
        index = _hash(config.get("hash", "CoherentPrime"), corner)
    return torch.from_numpy(((index & np.uint64(U32)) % np.uint64(size)).astype(np.int64))


def _scales(config, dims):
    """For each level and axis."""
    if "level_resolutions" in config:
        return [np.broadcast_to(each, dims) - 1.0 for each in config["level_resolutions"]]
    base, f32 = config.get("base_resolution", 16), np.float32
    log_growth = f32(math.log2(f32(config.get("per_level_scale", 2))))
    return [
        np.full(dims, float(f32(2.0 ** float(f32(i) * log_growth)) * f32(base) - 1))
        for i in range(config.get("n_levels", 16))
    ]


def _grid(config, dims):
    """`max_level` is a key here, and a member in Smalt."""
    kind = config.get("type", config["otype"].removesuffix("Grid") or "Hash")
    scales, width = _scales(config, dims), config.get("n_features_per_level", 2)
    count, resolutions = len(scales), [[math.ceil(s) + 1 for s in level] for level in scales]
    tile = math.prod(resolutions[0])
    cap = {"Hash": 2 ** config.get("log2_hashmap_size", 19), "Tiled": tile, "Dense": 2**32}
    sizes = [min(up(min(math.prod(each), 2**31 - 1), 8), cap[kind]) for each in resolutions]
    low, high = (torch.tensor(end).float().double() for end in config.get("input_bounds", (0, 1)))
    interpolation = config.get("interpolation", "Linear")

    def level(number, x, table):
        scale = rounded(torch.from_numpy(scales[number]) / (high - low), "float32")
        position = rounded(
            (rounded(x - low, "float32") if low.any() else x) * scale + 0.5, "float32"
        )
        t = position - position.detach().floor()
        t = t * t * (3 - 2 * t) if interpolation == "Smoothstep" else t
        lower = position.detach().floor().clamp(-(2**31), 2**31 - 1).long()

        def read(offset):
            corner = ((lower + offset) & U32).numpy().astype(np.uint64)
            return table[_entries(config, kind, corner, resolutions[number], len(table))]

        if interpolation == "Nearest":
            return read(0) + 0 * t.sum(1, keepdim=True)
        value = 0
        for bits in map(torch.tensor, itertools.product((0, 1), repeat=dims)):
            weight = math.prod(torch.where(bits == 1, t, 1 - t).unbind(1))[:, None]
            entry = read(bits)
            value = value + weight * (entry.detach() if stochastic else entry)
        if stochastic:
            draws = [pcg32(row + number * len(x)) >> 9 for row in range(len(x))]
            drawn = read((torch.tensor(draws)[:, None] * 2.0**-23 < t).long())
            value = value + (drawn - drawn.detach())
        return value

    def features(x, params, padded):
        tables = params.reshape(-1, width).split(sizes)
        values = torch.cat([level(number, x, table) for number, table in enumerate(tables)], 1)
        used = torch.arange(count * width) < config.get("max_level", count) * width
        return functional.pad(values * used, (0, padded - count * width))

    stochastic = config.get("stochastic_interpolation", False)
    return Encoding(count * width, features, sum(sizes) * width, width)


def _composite(config, dims):
    remainder = dims - sum(entry.get("n_dims_to_encode", 0) for entry in config["nested"])
    parts, inputs, position = [], [], 0
    for entry in config["nested"]:
        position = entry.get("dims_to_encode_begin", position)
        count = entry.get("n_dims_to_encode", remainder)
        if count:
            parts.append(encoding(entry, count))
            inputs.append(slice(position, position + count))
        position += count
    alignment = math.lcm(*(part.alignment for part in parts))
    combine = {"Sum": sum, "Product": math.prod}.get(config.get("reduction"))
    starts = [0]
    for part, following in itertools.pairwise(parts):
        starts.append(up(starts[-1] + part.width, following.alignment))

    def features(x, params, padded):
        widths = [padded] * len(parts) if combine else np.diff([*starts, padded]).tolist()
        own = params.split([part.n_params for part in parts])
        blocks = [
            part.features(x[:, columns], table, width)
            for part, columns, table, width in zip(parts, inputs, own, widths, strict=True)
        ]
        return combine(blocks) if combine else torch.cat(blocks, 1)

    width = up(parts[0].width, alignment) if combine else starts[-1] + parts[-1].width
    return Encoding(width, features, sum(part.n_params for part in parts), alignment)


class Network:
    """An encoding, then an MLP if there is a config for one.

    Weights and activations are rounded to `precision` as they enter a product, if it is given.
    """

    def __init__(self, inputs, outputs, encoding_config, network_config, precision=None):
        self.encoding = encoding(encoding_config, inputs)
        self.config, self.precision = network_config, precision or "float64"
        self.outputs, self.shapes = outputs or self.encoding.width, []
        if network_config is not None:
            hidden, padded = network_config["n_neurons"], up(self.encoding.width, 16)
            if not isinstance(hidden, list):
                hidden = [hidden] * network_config["n_hidden_layers"]
            self.skips = network_config.get("skip_connections", [])
            pairs = enumerate(itertools.pairwise([padded, *hidden, up(outputs, 16)]))
            self.shapes = [(rows, below + padded * (i in self.skips)) for i, (below, rows) in pairs]
        biases = self.shapes if network_config and network_config.get("use_biases") else []
        self.sizes = [rows * columns for rows, columns in self.shapes] + [b[0] for b in biases]
        self.n_params = sum(self.sizes) + self.encoding.n_params

    def __call__(self, x, params, watch=None):
        """`watch` is shown each hidden layer's sums."""
        *pieces, table = params.split([*self.sizes, self.encoding.n_params])
        features = self.encoding.features(
            x, table, self.shapes[0][1] if self.shapes else self.outputs
        )
        x = features
        for layer, shape in enumerate(self.shapes):
            hidden = layer + 1 < len(self.shapes)
            frequency = self.config.get("sine_frequency", 1) if hidden else 1
            if layer in self.skips:
                x = torch.cat([x, features], 1)
            weights = rounded(frequency * pieces[layer], self.precision)
            x = rounded(x, self.precision) @ weights.view(shape).T
            if len(pieces) > len(self.shapes):
                x = x + frequency * pieces[len(self.shapes) + layer]
            if hidden:
                if watch is not None:
                    watch(x.detach())
                x = ACTIVATIONS[self.config.get("activation", "ReLU")](x)
            else:
                x = ACTIVATIONS[self.config.get("output_activation", "None")](x)
        return x[:, : self.outputs]


def loss(name, p, t):
    """The mean loss. Denominators are constants."""
    d, fixed = p - t, p.detach()
    if name == "RelativeL2Luminance":
        colour = fixed[:, :3] + (fixed[:, 3:6] if p.shape[1] >= 6 else 0)
        fixed = colour @ torch.tensor([[0.299], [0.587], [0.114]], dtype=p.dtype)
    return {
        "L2": lambda: d**2,
        "RelativeL2": lambda: d**2 / (fixed**2 + 0.01),
        "RelativeL2Luminance": lambda: d**2 / (fixed**2 + 0.01),
        "L1": d.abs,
        "RelativeL1": lambda: d.abs() / (fixed.abs() + 0.01),
        "MAPE": lambda: d.abs() / (t.abs() + 0.01),
        "SMAPE": lambda: d.abs() / ((fixed.abs() + t.abs()) / 2 + 0.01),
        "CrossEntropy": lambda: -t * p.log(),
        "Variance": lambda: t**2 / p - t**2,
        "Huber": lambda: torch.nn.functional.smooth_l1_loss(p, t, reduction="none", beta=0.1) / 5,
    }[name]().mean()
