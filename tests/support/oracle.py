"""The whole model again, in NumPy and float64, straight from the formulas. It imports nothing of ours.

It has no carry, history, chunks or folded gains: every site recomputes its sources from a list of outputs.
"""

import itertools

import numpy as np
from scipy.special import expit as sigmoid
from scipy.special import log_softmax, softmax


def silu(x):
    return x * sigmoid(x)


def rms(x, eps):
    return x / np.sqrt((x**2).mean(-1, keepdims=True) + eps)


def under(weights, prefix):
    return {path[len(prefix) :]: value for path, value in weights.items() if path.startswith(prefix)}


def swiglu(x, gate, up, down):
    return (silu(x @ gate) * (x @ up)) @ down


def attention_logits(q, k):
    time = q.shape[1]
    logits = np.einsum("bthk,bshk->bhts", q, k) / np.sqrt(q.shape[-1])
    return np.where(np.tril(np.ones((time, time))) > 0, logits, -np.inf)


def attend(q, k, v):
    return np.einsum("bhts,bshv->bthv", softmax(attention_logits(q, k), axis=-1), v).reshape(*q.shape[:2], -1)


def grouped_heads(w, x, model):
    size = model.head_size

    def rope(a):
        angle = np.outer(np.arange(a.shape[1]), model.rope_base ** (-2 * np.arange(size // 2) / size))
        turned = (a[..., : size // 2] + 1j * a[..., size // 2 :]) * np.exp(1j * angle)[:, None]
        return np.concatenate([turned.real, turned.imag], -1)

    q, k, v = ((x @ w[f"{name}.weight"]).reshape(*x.shape[:2], -1, size) for name in ("query", "key", "value"))
    repeats = q.shape[2] // k.shape[2]
    return rope(q), np.repeat(rope(k), repeats, 2), np.repeat(v, repeats, 2)


def latent_heads(w, x, model):
    size, by_head = model.head_size, (*x.shape[:2], model.heads, -1)
    compressed = x @ w["compress.weight"]
    latent = rms(compressed[..., : 4 * size], model.norm_eps) * w["norm.gain"]
    shared = np.repeat(compressed[:, :, None, 4 * size :], model.heads, 2)
    k = np.concatenate([(latent @ w["key.weight"]).reshape(by_head), shared], -1)
    return (x @ w["query.weight"]).reshape(by_head), k, (latent @ w["value.weight"]).reshape(by_head)


def delta_recurrence(q, k, v, g, beta, xp=np):
    state, outputs = xp.zeros((*beta[:, 0].shape, k.shape[-1], v.shape[-1])), []
    for t in range(q.shape[1]):
        state = xp.exp(g[:, t, :, :, None]) * state
        error = v[:, t] - xp.einsum("bhk,bhkv->bhv", k[:, t], state)
        state = state + xp.einsum("bh,bhk,bhv->bhkv", beta[:, t], k[:, t], error)
        outputs.append(xp.einsum("bhk,bhkv->bhv", q[:, t], state))
    return xp.stack(outputs, 1)


def kda(w, x, model):
    by_head = (*x.shape[:2], model.heads, -1)

    def convolved(name):
        projected, taps = x @ w[f"{name}.projection.weight"], w[f"{name}.taps"]
        rows = [sum(taps[3 - lag] * projected[:, t - lag] for lag in range(min(t + 1, 4))) for t in range(x.shape[1])]
        return silu(np.stack(rows, 1)).reshape(by_head)

    q, k, v = map(convolved, ("query", "key", "value"))
    q = q / np.sqrt((q**2).sum(-1, keepdims=True) + 1e-6) / np.sqrt(model.head_size)
    k = k / np.sqrt((k**2).sum(-1, keepdims=True) + 1e-6)
    step = np.logaddexp(0, x @ w["decay_down.weight"] @ w["decay_up.weight"] + w["step_bias"]).reshape(by_head)
    o = delta_recurrence(q, k, v, -np.exp(w["log_rate"])[:, None] * step, sigmoid(x @ w["beta.weight"]))
    gate = sigmoid(x @ w["gate_down.weight"] @ w["gate_up.weight"])
    return ((rms(o, model.norm_eps) * w["norm.gain"]).reshape(gate.shape) * gate) @ w["output.weight"]


def moe(w, x, model):
    scores = sigmoid(x @ w["router.weight"])
    rank = np.argsort(np.argsort(-(scores + w["bias"]), -1), -1)
    picked = scores * (rank < model.kimi.active_experts)
    shares = model.kimi.route_scale * picked / picked.sum(-1, keepdims=True)
    output = swiglu(x, w["shared.gate.weight"], w["shared.up.weight"], w["shared.down.weight"])
    for expert in range(model.kimi.experts):
        output = output + shares[..., [expert]] * swiglu(x, w["gate"][expert], w["up"][expert], w["down"][expert])
    return output


def sublayer(weights, index, x, model):
    w, block, is_dense = under(weights, f"sublayers.{index}."), index // 2, model.backbone == "dense"
    if index % 2:
        is_plain = is_dense or block == 0
        return swiglu(x, w["gate.weight"], w["up.weight"], w["down.weight"]) if is_plain else moe(w, x, model)
    if is_dense or block % 4 == 3 or block == model.blocks - 1:
        return attend(*(grouped_heads if is_dense else latent_heads)(w, x, model)) @ w["output.weight"]
    return kda(w, x, model)


def attnres_sources(outputs, block_size, window=None):
    """`outputs[0]` is the embedding. The rest are summed in groups, of which the last may be partial."""
    blocks = [sum(outputs[start : start + block_size]) for start in range(1, len(outputs), block_size)]
    return [outputs[0], *(blocks[-window:] if window else blocks)]


class Residuals:
    """A method per scheme, from the embedding to the head's input."""

    def __init__(self, weights, settings, sublayers, eps, f):
        self.w, self.settings, self.L, self.eps, self.f = weights, settings, sublayers, eps, f

    def norm(self, index, x):
        return rms(x, self.eps) * self.w[f"norms.{index}.gain"]

    def prenorm(self, h):
        for i in range(self.L):
            h = h + self.f(i, self.norm(i, h))
        return self.norm(self.L, h)

    def postnorm(self, h, a=1.0):
        for i in range(self.L):
            h = self.norm(i, a * h + self.f(i, h))
        return h

    def deepnorm(self, h):
        blocks = self.L / 2
        return self.postnorm(h, (2 * blocks) ** 0.25)

    def rezero(self, h):
        for i in range(self.L):
            h = h + self.w["scales"][i // 2] * self.f(i, h)
        return self.norm(0, h)

    def layerscale(self, h):
        for i in range(self.L):
            h = h + self.w["scales"][i] * self.f(i, self.norm(i, h))
        return self.norm(self.L, h)

    def highway(self, h):
        for i in range(self.L):
            g = sigmoid(self.norm(i, h) @ self.w[f"gates.{i}.weight"] + self.w["biases"][i])
            h = (1 - g) * h + g * self.f(i, self.norm(i, h))
        return self.norm(self.L, h)

    def denseformer(self, y):
        states = [y]
        for block in range(self.L // 2):
            for i in (2 * block, 2 * block + 1):
                y = y + self.f(i, self.norm(i, y))
            states.append(y)
            y = np.tensordot(self.w[f"mixes.{block}"], np.stack(states), 1)
        return self.norm(self.L, y)

    def full(self, embedding):
        return self.block(embedding, size=1)

    def block(self, embedding, size=None):
        size, outputs = size or self.settings["sublayers_per_block"], [embedding]
        for i in range(self.L + 1):
            sources = np.stack(attnres_sources(outputs, size, self.settings.get("window")))
            x = self.norm(i, self._depth_attention(i, sources))
            if i == self.L:
                return x
            outputs.append(self.f(i, x))

    def _depth_attention(self, i, sources):
        kind, heads = self.settings.get("query", "learned"), self.settings.get("heads", 1)
        grouped = sources.reshape(*sources.shape[:-1], heads, -1)
        if kind == "none":
            scores = self.w[f"logits.{i}"][:, None, None, :]
        else:
            keys = rms(sources, self.eps) * self.w["key_gains"][i] if self.settings.get("key_norm", True) else sources
            query = (
                self.w["queries"][i] if kind == "learned" else rms(sources[-1], self.eps) @ self.w[f"projections.{i}"]
            )
            scores = (keys * query).reshape(grouped.shape).sum(-1)
        weights = sigmoid(scores) if self.settings.get("activation") == "sigmoid" else softmax(scores, axis=0)
        return (weights[..., None] * grouped).sum(0).reshape(sources.shape[1:])

    def _streams(self, embedding, coefficients):
        n = self.settings.get("streams", 4)
        x = np.repeat(embedding[:, :, None], n, 2)
        for i in range(self.L):
            pre, post, res = coefficients(i, x, n, under(self.w, f"generators.{i}."))
            y = self.f(i, self.norm(i, np.einsum("btn,btnd->btd", pre, x)))
            x = res @ x + post[..., None] * y[:, :, None]
        return self.norm(self.L, x.sum(2))

    def hc(self, embedding):
        def coefficients(i, x, n, w):
            t = np.tanh((rms(x, self.eps) * self.w[f"stream_norms.{i}.gain"]) @ w["projection"].T)
            a, b = w["scales"], w["bias"]
            res = a[2] * t[..., 2:].swapaxes(-1, -2) + b[2 * n :].reshape(n, n)
            return a[0] * t[..., 0] + b[:n], a[1] * t[..., 1] + b[n : 2 * n], res

        return self._streams(embedding, coefficients)

    def _constrained(self, embedding, make_res):
        def coefficients(i, x, n, w):
            t = rms(x.reshape(*x.shape[:2], -1), self.eps) @ w["projection"].T
            a, b = w["scales"], w["bias"]
            pre, post = (sigmoid(a[0] * t[..., :n] + b[:n]), 2 * sigmoid(a[1] * t[..., n : 2 * n] + b[n : 2 * n]))
            return pre, post, make_res(a[2] * t[..., 2 * n :] + b[2 * n :], n)

        return self._streams(embedding, coefficients)

    def mhc(self, embedding):
        def sinkhorn(logits, n):
            m = np.exp(logits).reshape(*logits.shape[:2], n, n)
            for _ in range(20):
                m = m / m.sum(-2, keepdims=True)
                m = m / m.sum(-1, keepdims=True)
            return m

        return self._constrained(embedding, sinkhorn)

    def mhc_lite(self, embedding):
        def mixture(logits, n):
            res, shares = np.zeros((*logits.shape[:2], n, n)), softmax(logits, axis=-1)
            for number, permutation in enumerate(itertools.permutations(range(n))):
                for row, column in enumerate(permutation):
                    res[..., row, column] += shares[..., number]
            return res

        return self._constrained(embedding, mixture)

    def mrla(self, embedding):
        size, outputs = self.settings.get("head_size", 4), [embedding]

        def conv(site, which):
            taps = self.w["kernels"][site, which]
            mixed = np.apply_along_axis(np.correlate, -1, outputs[site], taps, "same")
            return mixed.reshape(*mixed.shape[:2], -1, size)

        for i in range(self.L + 1):
            terms = [
                (sigmoid(conv(i, 0)) * sigmoid(conv(j, 1))).sum(-1, keepdims=True) * conv(j, 2) for j in range(i + 1)
            ]
            x = self.norm(i, sum(terms).reshape(embedding.shape) / np.sqrt(size))
            if i == self.L:
                return x
            outputs.append(self.f(i, x))


def logits(weights, tokens, config):
    model = config.model

    def f(index, x):
        return sublayer(weights, index, x, model)

    residuals = Residuals(under(weights, "residual."), config.residual, 2 * model.blocks, model.norm_eps, f)
    return getattr(residuals, config.scheme)(weights["embedding"][tokens]) @ weights["head.weight"].T


def loss(weights, batch, config):
    log_probabilities = log_softmax(logits(weights, batch[:, :-1], config), axis=-1)
    return -np.take_along_axis(log_probabilities, batch[:, 1:, None], -1).mean()


def assert_gradient(function, weights, gradient):
    """Central differences along a random direction in each array."""
    random, step = np.random.default_rng(1), 1e-6
    for path, value in weights.items():
        direction = random.normal(size=value.shape)
        ahead, behind = (function({**weights, path: value + sign * step * direction}) for sign in (1, -1))
        slope = np.vdot(gradient[path], direction)
        np.testing.assert_allclose(slope, (ahead - behind) / (2 * step), rtol=1e-5, atol=1e-8, err_msg=path)
