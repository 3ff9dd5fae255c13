"""tiny-cuda-nn's optimizers in float64 NumPy, sharing no code with Smalt."""

import numpy as np


class Optimizer:
    """`matrix` gives each parameter's matrix number, or -1 for an encoding's."""

    def __init__(self, config, weights, matrix):
        self.config, self.matrix, self.steps = config, matrix, 0
        self.kind = config.get("otype", "Adam")
        self.m, self.v, self.k = np.zeros((3, len(weights)))
        self.factor, self.history, self.kept = 1.0, [], None
        if self.kind == "Composite":
            ends = np.cumsum([0] + [entry["n_params_to_optimize"] for entry in config["nested"]])
            self.parts = [
                (part, Optimizer(entry, weights[part], matrix[part]))
                for entry, part in zip(config["nested"], map(slice, ends, ends[1:]), strict=True)
            ]
        elif self.kind not in ("Adam", "SGD", "Novograd"):
            self.nested = Optimizer(config.get("nested", {}), weights, matrix)

    def step(self, w, g, factor=1.0):
        """Updates `w` in place."""
        getattr(self, f"_{self.kind.lower()}")(w, g, factor)
        self.steps += 1

    def inference(self, w):
        if self.kind == "Composite":
            w = w.copy()
            for part, optimizer in self.parts:
                w[part] = optimizer.inference(w[part])
            return w
        if self.kind in ("ExponentialDecay", "Batched"):
            return self.nested.inference(w)
        return w if self.kept is None else self.kept

    def _get(self, key, default):
        value = self.config.get(key, default)
        return float(np.float32(value)) if isinstance(value, float) else value

    def _decay(self, w, rate):
        relative, absolute = self._get("relative_decay", 0), self._get("absolute_decay", 0)
        return (1 - rate * relative) * w - np.copysign(rate * absolute, w)

    def _sgd(self, w, g, factor):
        w -= factor * self._get("learning_rate", 1e-3) * (g + self._get("l2_reg", 1e-8) * w)

    def _adam(self, w, g, factor):
        get, dense = self._get, self.matrix >= 0
        b1, b2 = get("beta1", 0.9), get("beta2", 0.999)
        sparse_moves = (g != 0) | (not get("skip_zero_grad_non_matrix_params", True))
        on = np.where(
            dense,
            get("optimize_matrix_params", True),
            sparse_moves & get("optimize_non_matrix_params", True),
        )
        g = g + np.where(dense, get("l2_reg", 1e-8), get("non_matrix_l2_reg", 0)) * w
        if limit := get("gradient_clipping_magnitude", 0):
            g = g.clip(-limit, limit)
        self.m[on] = b1 * self.m[on] + (1 - b1) * g[on]
        self.v[on] = b2 * self.v[on] + (1 - b2) * g[on] ** 2
        self.k[on] += 1
        rate = factor * get("learning_rate", 1e-3)
        rate *= np.sqrt(1 - b2 ** self.k[on]) / (1 - b1 ** self.k[on])
        rate *= np.where(dense[on], 1, get("non_matrix_learning_rate_factor", 1))
        effective = rate / (np.sqrt(self.v[on]) + get("epsilon", 1e-8))
        if get("adabound", False):
            progress = (1 - b2) * (self.steps + 1)
            effective = effective.clip(0.1 - 0.1 / (progress + 1), 0.1 + 0.1 / progress)
        w[on] = self._decay(w[on], rate) - effective * self.m[on]
        if limit := get("clipping_magnitude", 0):
            w[on] = w[on].clip(-limit, limit)

    def _novograd(self, w, g, factor):
        b1, b2 = (self._get("beta1", 0.9), self._get("beta2", 0.999)) if self.steps else (0, 0)
        for number in np.unique(self.matrix):
            own = self.matrix == number
            self.v[own] = b2 * self.v[own] + (1 - b2) * np.sum(g[own] ** 2)
        self.m = b1 * self.m + (1 - b1) * g / (np.sqrt(self.v) + self._get("epsilon", 1e-8))
        rate = factor * self._get("learning_rate", 1e-3)
        w[:] = self._decay(w, rate) - rate * self.m

    def _exponentialdecay(self, w, g, factor):
        start, end = self._get("decay_start", 10_000), self._get("decay_end", 10_000_000)
        if start <= self.steps <= end and (self.steps - start) % self.config["decay_interval"] == 0:
            self.factor *= self._get("decay_base", 0.1)
        self.nested.step(w, g, factor * self.factor)

    def _ema(self, w, g, factor):
        self.nested.step(w, g, factor)
        a, s = self._get("decay", 0.99), self.steps + 1
        old = 0 if self.kept is None else self.kept
        self.kept = (old * a * (1 - a ** (s - 1)) + self.nested.inference(w) * (1 - a)) / (1 - a**s)

    def _average(self, w, g, factor):
        count = self._get("n_samples", 128)
        self.history = self.history or [w.copy()] * count
        self.nested.step(w, g, factor)
        self.history.append(w.copy())
        self.kept = np.sum(self.history[-count:], 0) / count

    def _batched(self, w, g, factor):
        self.history.append(g)
        if len(self.history) == self._get("batch_size_multiplier", 16):
            self.nested.step(w, np.mean(self.history, 0), factor)
            self.history = []

    def _lookahead(self, w, g, factor):
        if self.steps % self._get("n_steps", 16) == 0:
            alpha = self._get("alpha", 0.5)
            self.kept = (1 - alpha) * (w if self.kept is None else self.kept) + alpha * w
            w[:] = self.kept
        self.nested.step(w, g, factor)

    def _composite(self, w, g, factor):
        for part, optimizer in self.parts:
            optimizer.step(w[part], g[part], factor)
