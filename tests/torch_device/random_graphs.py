"""Random programs of pointwise operators, views and reductions."""

import random

import torch
import torch.nn.functional as F

_SIZES = [1, 2, 3, 4, 6, 8, 12, 40]
_MOST_ELEMENTS = 4000
_UNARY = [
    torch.tanh,
    torch.sin,
    torch.sigmoid,
    torch.neg,
    torch.abs,
    F.gelu,
    F.silu,
    lambda x: x * 0.75 + 0.5,
    lambda x: 1 - x,
    lambda x: (x * x + 1).rsqrt(),
    lambda x: x.clamp(-0.6, 0.9),
    lambda x: x.contiguous(),
    lambda x: x + torch.arange(x.numel(), device=x.device).view(x.shape) % 3,
]
_BINARY = [
    torch.add,
    torch.sub,
    lambda x, y: x * y.tanh(),
    lambda x, y: x / (y * y + 1),
    lambda x, y: torch.where(x > 0.25, y, x),
    lambda x, y: torch.lerp(x, y, 0.3),
]


class RandomGraph:
    """Each step is tried on `inputs` as it is drawn, so that shapes fit."""

    def __init__(self, seed, length):
        self._random = random.Random(seed)
        self._steps = []
        generator = torch.Generator().manual_seed(seed)
        shape = self._random.choices(_SIZES[1:-1], k=2)
        shape.insert(self._random.randrange(3), self._random.choice(_SIZES))
        self.inputs = [
            torch.randn(shape, generator=generator),
            torch.randn(shape[::-1], generator=generator).permute(2, 1, 0),
            torch.randn(2 * shape[-1] + 1, generator=generator)[1::2],
        ]
        values, unused = list(self.inputs), set()
        while len(self._steps) < length:
            kind = self._random.choice([self._pointwise] * 3 + [self._view] * 2 + [self._reduction])
            first = max(0, len(values) - 1 - int(self._random.expovariate(0.7)))
            function, *others = kind(values[first], values)
            result = function(*(values[k] for k in (first, *others)))
            if 0 < result.numel() <= _MOST_ELEMENTS and 0 < result.dim() <= 5:
                self._steps.append((function, (first, *others)))
                unused = unused - {first, *others} | {len(values)}
                values.append(result)
        self._outputs = sorted(unused)

    def __call__(self, *inputs):
        values = list(inputs)
        for function, arguments in self._steps:
            values.append(function(*(values[k] for k in arguments)))
        # Copies, since PyTorch takes outputs that are views out of a compiled graph.
        return [values[k] * 2 for k in self._outputs]

    def _pointwise(self, x, values):
        def fits(y):
            return all(
                a == b or 1 in (a, b) for a, b in zip(x.shape[::-1], y.shape[::-1], strict=False)
            )

        if self._random.random() < 0.4:
            return (self._random.choice(_UNARY),)
        other = self._random.choice([k for k, y in enumerate(values) if fits(y)])
        return self._random.choice(_BINARY), other

    def _view(self, x, values):
        choose = self._random.choice
        dim = self._random.randrange(x.dim())
        size = x.size(dim)
        order = self._random.sample(range(x.dim()), x.dim())
        factor = choose([k for k in range(1, x.numel() + 1) if x.numel() % k == 0])
        start, step, index = self._random.randrange(size), choose([1, 1, 2]), choose([0, -1])
        alike = choose([k for k, y in enumerate(values) if y.shape == x.shape])
        return choose(
            [
                (lambda x: x.permute(order),),
                (lambda x: x.reshape(factor, -1),),
                (lambda x: x.flatten(dim),),
                (lambda x: x.unflatten(dim, (2 - size % 2, -1)),),
                (lambda x: x.unsqueeze(dim).expand(*x.shape[:dim], 3, *x.shape[dim:]),),
                (lambda x: x[(slice(None),) * dim + (slice(start, None, step),)],),
                (lambda x: x.select(dim, index),),
                (lambda x: x.diagonal(0, 0, -1) if x.dim() > 1 else x,),
                (lambda x: torch.cat(x.chunk(2, dim)[::-1], dim),),
                (lambda x, y: torch.stack([x, y], dim), alike),
            ]
        )

    def _reduction(self, x, _values):
        dims = self._random.sample(range(x.dim()), self._random.randint(1, min(2, x.dim())))
        keep = self._random.random() < 0.6
        functions = [
            lambda x: x.sum(dims, keepdim=keep) / 4,
            lambda x: x.mean(dims, keepdim=keep),
            lambda x: x.amax(dims, keepdim=keep),
            lambda x: x.var(dims, correction=0, keepdim=keep),
            lambda x: x - x.mean(dims, keepdim=True),
            lambda x: x.softmax(dims[0]),
            lambda x: x.logsumexp(dims, keepdim=keep),
            lambda x: F.layer_norm(x, x.shape[-1:], eps=0.1),
        ]
        return (self._random.choice(functions),)
