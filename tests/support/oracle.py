"""The whole model again, in NumPy and float64, straight from the formulas. It imports nothing of ours.

It has no carry, history, chunks or folded gains: every site recomputes its sources from a list of outputs.

Activations have the axes (batch, time, width), and queries, keys and values (batch, time, heads, size). `weights`
holds the whole model's arrays by path. `w` holds those of one part, by the path within it, and `model` is the run's
`ModelConfig`.
"""

import itertools

import numpy as np
from scipy.special import erf, log_softmax, softmax
from scipy.special import expit as sigmoid


def logits(weights, tokens, config):
    """Returns the next token's logits at every position. Under document masks, the separator is token 0."""
    model = config.model

    def run_sublayer(index, x):
        return sublayer(weights, index, x, model)

    if config.data.mask_documents:
        unmasked = config.model_copy(update={"data": config.data.model_copy(update={"mask_documents": False})})
        rows = [[one for one in np.split(row, np.flatnonzero(row == 0)) if len(one)] for row in tokens]
        return np.stack([np.concatenate([logits(weights, one[None], unmasked)[0] for one in row]) for row in rows])

    residuals = Residuals(under(weights, "residual."), config.residual, 2 * model.blocks, model.norm_eps, run_sublayer)
    scheme = getattr(residuals, config.scheme)
    if model.tie_embeddings:
        hidden = scheme(weights["embedding"][tokens] * model.embedding_scale * np.sqrt(model.width))
        return hidden @ weights["embedding"].T
    hidden = scheme(weights["embedding"][tokens])
    return hidden @ weights["head.weight"].T


def loss(weights, batch, config):
    """Returns the mean cross-entropy of predicting each token of the batch from those before it."""
    inputs = batch[:, :-1]
    targets = batch[:, 1:]
    log_probabilities = log_softmax(logits(weights, inputs, config), axis=-1)
    return -np.take_along_axis(log_probabilities, targets[..., None], axis=-1).mean()


def assert_gradient(function, weights, gradient):
    """Checks `gradient` against central differences of `function`, along a random direction in each array."""
    random = np.random.default_rng(1)
    step = 1e-6
    for path, value in weights.items():
        direction = random.normal(size=value.shape)
        ahead = function({**weights, path: value + step * direction})
        behind = function({**weights, path: value - step * direction})
        slope = np.vdot(gradient[path], direction)
        np.testing.assert_allclose(slope, (ahead - behind) / (2 * step), rtol=1e-5, atol=1e-8, err_msg=path)


def under(weights, prefix):
    """Returns the weights whose path starts with `prefix`, by the rest of the path."""
    return {path.removeprefix(prefix): value for path, value in weights.items() if path.startswith(prefix)}


def silu(x):
    return x * sigmoid(x)


def gelu(x):
    return x * (1 + erf(x / np.sqrt(2))) / 2


def softplus(x):
    return np.logaddexp(0, x)


def rms(x, eps):
    """RMS normalisation without a gain."""
    return x / np.sqrt((x**2).mean(-1, keepdims=True) + eps)


def as_heads(x, heads):
    """Cuts the last axis into this many heads."""
    return x.reshape(*x.shape[:-1], heads, -1)


def as_channels(x):
    """Joins the last two axes."""
    return x.reshape(*x.shape[:-2], -1)


# The backbone.


def sublayer(weights, index, x, model):
    """Returns the output of the backbone's sublayer `index`, whichever kind it is.

    An attention sublayer may get a tuple for `x`: the inputs of its query, its key and its value.
    """
    w = under(weights, f"sublayers.{index}.")
    block = index // 2
    is_feed_forward = index % 2 == 1
    is_dense = model.backbone == "dense"

    if is_feed_forward:
        pattern = model.feed_forwards or ["mlp" if is_dense or block == 0 else "moe"]
        if pattern[block % len(pattern)] == "mlp":
            return mlp(x, w.get("gate.weight"), w["up.weight"], w["down.weight"], model.activation)
        return moe(w, x, model)

    in_kimi_linear = "mla" if block % 4 == 3 or block == model.blocks - 1 else "kda"
    pattern = model.mixers or ["attention" if is_dense else in_kimi_linear]
    kind = pattern[block % len(pattern)]
    if kind == "kda":
        return kda(w, x, model)
    window = model.sliding_window if kind == "window" or "window" not in pattern else None
    mixed = attend(*(latent_heads if kind == "mla" else grouped_heads)(w, x, model), window)
    if model.attention_gate:
        mixed = mixed * sigmoid(three_inputs(x)[0] @ w["gate.weight"])
    return mixed @ w["output.weight"]


def swiglu(x, gate, up, down):
    return (silu(x @ gate) * (x @ up)) @ down


def mlp(x, gate, up, down, activation):
    if activation == "swiglu":
        return swiglu(x, gate, up, down)
    if activation == "geglu":
        return (gelu(x @ gate) * (x @ up)) @ down
    return (gelu(x @ up) if activation == "gelu" else np.maximum(x @ up, 0) ** 2) @ down


def qk_normed(w, q, k, model):
    if not model.qk_norm:
        return q, k
    return rms(q, model.norm_eps) * w["query_norm.gain"], rms(k, model.norm_eps) * w["key_norm.gain"]


def attention_logits(q, k, window=None, documents=None):
    """Returns scaled logits with the axes (batch, heads, query, key). Those of unseen keys are minus infinity."""
    _, time, _, size = q.shape
    scores = np.einsum("bthk,bshk->bhts", q, k) / np.sqrt(size)
    is_seen = np.triu(np.tril(np.ones((time, time), bool)), 1 - (window or time))
    if documents is not None:
        is_seen = is_seen & np.equal(documents[:, None, :, None], documents[:, None, None, :])
    return np.where(is_seen, scores, -np.inf)


def attend(q, k, v, window=None):
    """Causal softmax attention, with the heads of the result side by side."""
    probabilities = softmax(attention_logits(q, k, window), axis=-1)
    return as_channels(np.einsum("bhts,bshv->bthv", probabilities, v))


def slowed(frequency, scaling):
    """Llama 3's rule, by wavelength."""
    if scaling.original_context is None:
        return frequency / scaling.factor
    wavelength = 2 * np.pi / frequency
    if wavelength < scaling.original_context / scaling.fast_turns:
        return frequency
    if wavelength > scaling.original_context / scaling.slow_turns:
        return frequency / scaling.factor
    share = (scaling.original_context / wavelength - scaling.slow_turns) / (scaling.fast_turns - scaling.slow_turns)
    return share * frequency + (1 - share) * frequency / scaling.factor


def rope(x, model):
    """Takes the two halves of a head as real and imaginary parts, and turns them in the complex plane."""
    _, time, _, size = x.shape
    half = size // 2
    frequencies = [slowed(model.rope_base ** (-2 * pair / size), model.rope_scaling) for pair in range(half)]
    angles = np.outer(np.arange(time), frequencies)
    turned = (x[..., :half] + 1j * x[..., half:]) * np.exp(1j * angles)[:, None]
    return np.concatenate([turned.real, turned.imag], axis=-1)


def three_inputs(x):
    """Returns the inputs of the query, the key and the value, which most schemes do not tell apart."""
    return x if isinstance(x, tuple) else (x, x, x)


def grouped_heads(w, x, model):
    """Returns the queries, keys and values of the dense backbone, with shared heads repeated."""
    kv_heads = model.kv_heads or model.heads
    for_query, for_key, for_value = three_inputs(x)
    q = as_heads(for_query @ w["query.weight"], model.heads)
    k = as_heads(for_key @ w["key.weight"], kv_heads)
    q, k = (rope(heads, model) for heads in qk_normed(w, q, k, model))
    v = as_heads(for_value @ w["value.weight"], kv_heads)
    repeats = model.heads // kv_heads
    return q, np.repeat(k, repeats, axis=2), np.repeat(v, repeats, axis=2)


def latent_heads(w, x, model):
    """Returns the queries, keys and values of MLA."""
    latent_size = 4 * model.head_size
    to_latent, to_shared_key = np.split(w["compress.weight"], [latent_size], axis=1)
    for_query, for_key, for_value = three_inputs(x)

    def latent(source):
        return rms(source @ to_latent, model.norm_eps) * w["norm.gain"]

    shared_key = np.repeat((for_key @ to_shared_key)[:, :, None], model.heads, axis=2)
    own_key = as_heads(latent(for_key) @ w["key.weight"], model.heads)

    q = as_heads(for_query @ w["query.weight"], model.heads)
    k = np.concatenate([own_key, shared_key], axis=-1)
    v = as_heads(latent(for_value) @ w["value.weight"], model.heads)
    return *qk_normed(w, q, k, model), v


def delta_recurrence(q, k, v, g, beta):
    """The gated delta rule, one token at a time."""
    batch, time, heads, key_size = k.shape
    state = np.zeros((batch, heads, key_size, v.shape[-1]))
    outputs = []
    for t in range(time):
        state = np.exp(g[:, t, :, :, None]) * state
        error = v[:, t] - np.einsum("bhk,bhkv->bhv", k[:, t], state)
        state = state + np.einsum("bh,bhk,bhv->bhkv", beta[:, t], k[:, t], error)
        outputs.append(np.einsum("bhk,bhkv->bhv", q[:, t], state))
    return np.stack(outputs, axis=1)


def causal_convolution(x, taps):
    """The last of the four taps weighs the current token, and the first the token three places back."""
    outputs = []
    for t in range(x.shape[1]):
        lags = range(min(t + 1, 4))
        outputs.append(sum(taps[3 - lag] * x[:, t - lag] for lag in lags))
    return np.stack(outputs, axis=1)


def kda(w, x, model):
    """Kimi Delta Attention. The key's input also gives the decay and beta, and the query's the output gate."""
    for_query, for_key, for_value = three_inputs(x)

    def convolved(name, source):
        projected = source @ w[f"{name}.projection.weight"]
        return as_heads(silu(causal_convolution(projected, w[f"{name}.taps"])), model.heads)

    def unit(vectors):
        return vectors / np.sqrt((vectors**2).sum(-1, keepdims=True) + 1e-6)

    q = unit(convolved("query", for_query)) / np.sqrt(model.head_size)
    k = unit(convolved("key", for_key))
    v = convolved("value", for_value)
    raw = as_heads(for_key @ w["decay_down.weight"] @ w["decay_up.weight"] + w["step_bias"], model.heads)
    rate = np.exp(w["log_rate"])[:, None]
    bound = model.kimi.decay_bound
    g = -rate * softplus(raw) if bound is None else bound * sigmoid(rate * raw)
    beta = sigmoid(for_key @ w["beta.weight"])

    mixed = delta_recurrence(q, k, v, g, beta)
    normalized = as_channels(rms(mixed, model.norm_eps) * w["norm.gain"])
    gate = sigmoid(for_query @ w["gate_down.weight"] @ w["gate_up.weight"])
    return (normalized * gate) @ w["output.weight"]


def moe(w, x, model):
    """Runs every token through every expert, and gives those that it did not choose the weight 0."""
    scores = sigmoid(x @ w["router.weight"])
    best_first = np.argsort(-(scores + w["bias"]), axis=-1)
    rank = np.argsort(best_first, axis=-1)
    picked = np.where(rank < model.kimi.active_experts, scores, 0)
    shares = model.kimi.route_scale * picked / picked.sum(-1, keepdims=True)

    output = mlp(x, w.get("shared.gate.weight"), w["shared.up.weight"], w["shared.down.weight"], model.activation)
    for expert in range(model.kimi.experts):
        gate = w["gate"][expert] if "gate" in w else None
        from_expert = mlp(x, gate, w["up"][expert], w["down"][expert], model.activation)
        output = output + shares[..., [expert]] * from_expert
    return output


# The residual schemes.


def attnres_sources(outputs, block_size, window=None):
    """Returns what a site of AttnRes attends to.

    `outputs[0]` is the embedding. The rest are summed in blocks, of which the last may be partial. With a `window`,
    only that many of the newest blocks remain.
    """
    blocks = [sum(outputs[start : start + block_size]) for start in range(1, len(outputs), block_size)]
    if window:
        blocks = blocks[-window:]
    return [outputs[0], *blocks]


class Residuals:
    """Has a method for each scheme, under the scheme's name, that goes from the embedding to the head's input.

    Args:
        weights: The scheme's own weights.
        settings: The run's `residual` settings, as a dictionary.
        sublayers: The depth of the model.
        eps: What the norms add to the mean square.
        f: `f(i, x)` is the output of sublayer i on the input x.
    """

    def __init__(self, weights, settings, sublayers, eps, f):
        self.w = weights
        self.settings = settings
        self.depth = sublayers
        self.eps = eps
        self.f = f

    def norm(self, index, x):
        return rms(x, self.eps) * self.w[f"norms.{index}.gain"]

    def prenorm(self, h):
        for i in range(self.depth):
            h = h + self.f(i, self.norm(i, h))
        return self.norm(self.depth, h)

    def postnorm(self, h, skip_scale=1.0):
        for i in range(self.depth):
            h = self.norm(i, skip_scale * h + self.f(i, h))
        return h

    def deepnorm(self, h):
        blocks = self.depth / 2
        return self.postnorm(h, skip_scale=(2 * blocks) ** 0.25)

    def rezero(self, h):
        for i in range(self.depth):
            h = h + self.w["scales"][i // 2] * self.f(i, h)
        return self.norm(0, h)

    def layerscale(self, h):
        for i in range(self.depth):
            h = h + self.w["scales"][i] * self.f(i, self.norm(i, h))
        return self.norm(self.depth, h)

    def highway(self, h):
        for i in range(self.depth):
            x = self.norm(i, h)
            gate = sigmoid(x @ self.w[f"gates.{i}.weight"] + self.w["biases"][i])
            h = (1 - gate) * h + gate * self.f(i, x)
        return self.norm(self.depth, h)

    def denseformer(self, h):
        states = [h]
        for block in range(self.depth // 2):
            for i in (2 * block, 2 * block + 1):
                h = h + self.f(i, self.norm(i, h))
            states.append(h)
            h = np.tensordot(self.w[f"mixes.{block}"], np.stack(states), axes=1)
        return self.norm(self.depth, h)

    def full(self, embedding):
        return self.block(embedding, size=1)

    def block(self, embedding, size=None):
        size = size or self.settings["sublayers_per_block"]

        def mix(i, outputs):
            sources = attnres_sources(outputs, size, self.settings.get("window"))
            return self._depth_attention(i, np.stack(sources))

        split = np.resize(self.settings.get("split_queries", False), self.depth // 2)
        outputs, next_row = [embedding], self.depth + 1
        for i in range(self.depth):
            x = self.norm(i, mix(i, outputs))
            if i % 2 == 0 and split[i // 2]:
                x = (x, *(self.norm(row, mix(row, outputs)) for row in (next_row, next_row + 1)))
                next_row += 2
            outputs.append(self.f(i, x))
        return self.norm(self.depth, mix(self.depth, outputs))

    def mrla(self, embedding):
        size = self.settings.get("head_size", 4)
        heads = embedding.shape[-1] // size

        def query_key_value(site, output):
            """Each is a convolution of the output along its channels."""
            kernels = self.w["kernels"][site]
            return [as_heads(np.apply_along_axis(np.correlate, -1, output, taps, "same"), heads) for taps in kernels]

        def mix(i, outputs):
            query, _, _ = query_key_value(i, outputs[i])
            total = 0
            for j, output in enumerate(outputs):
                _, key, value = query_key_value(j, output)
                total = total + (sigmoid(query) * sigmoid(key)).sum(-1, keepdims=True) * value
            return as_channels(total) / np.sqrt(size)

        return self._from_all_outputs(embedding, mix)

    def hc(self, embedding):
        def coefficients(i, streams, n, w):
            normalized = rms(streams, self.eps) * self.w[f"stream_norms.{i}.gain"]
            dynamic = np.tanh(normalized @ w["projection"].T)
            read_scale, write_scale, mix_scale = w["scales"]
            read_bias, write_bias, mix_bias = np.split(w["bias"], [n, 2 * n])

            read = read_scale * dynamic[..., 0] + read_bias
            write = write_scale * dynamic[..., 1] + write_bias
            mix = mix_scale * dynamic[..., 2:].swapaxes(-1, -2) + mix_bias.reshape(n, n)
            return read, write, mix

        return self._streams(embedding, coefficients)

    def mhc(self, embedding):
        def sinkhorn(mix_logits, n):
            mix = np.exp(mix_logits).reshape(*mix_logits.shape[:2], n, n)
            for _ in range(20):
                mix = mix / mix.sum(-2, keepdims=True)
                mix = mix / mix.sum(-1, keepdims=True)
            return mix

        return self._constrained_streams(embedding, sinkhorn)

    def mhc_lite(self, embedding):
        def mixture_of_permutations(mix_logits, n):
            shares = softmax(mix_logits, axis=-1)
            mix = np.zeros((*mix_logits.shape[:2], n, n))
            for number, permutation in enumerate(itertools.permutations(range(n))):
                for row, column in enumerate(permutation):
                    mix[..., row, column] += shares[..., number]
            return mix

        return self._constrained_streams(embedding, mixture_of_permutations)

    def sandwich(self, h):
        for i in range(self.depth):
            output = self.f(i, self.norm(i, h))
            h = h + rms(output, self.eps) * self.w[f"output_norms.{i}.gain"]
        return self.norm(self.depth, h)

    def norm_scaling(self, h):
        for block in range(1, self.depth // 2 + 1):
            for i in (2 * block - 2, 2 * block - 1):
                h = h + self.f(i, self.norm(i, h) / np.sqrt(block))
        return self.norm(self.depth, h)

    def depth_scaled(self, h):
        depth_multiplier = (self.depth // 2) / self.settings.get("base_blocks", 2)
        for i in range(self.depth):
            h = h + self.f(i, self.norm(i, h)) / depth_multiplier
        return self.norm(self.depth, h)

    def shortcuts(self, embedding):
        blocks = self.depth // 2
        half = blocks // 2 if self.settings.get("unet", True) else 0
        h = embedding
        stack = []
        for block in range(blocks):
            if block >= blocks - half:
                weight, skipped = stack.pop()
                h = h + weight * skipped
            h = self.w["state_weights"][block] * h + self.w["embedding_weights"][block] * rms(embedding, self.eps)
            for i in (2 * block, 2 * block + 1):
                h = h + self.f(i, self.norm(i, h))
            if block < half:
                stack.append((self.w["skip_weights"][block], h))
        return self.norm(self.depth, h)

    def delta(self, h):
        outputs = [h]
        for i in range(self.depth):
            x = h
            if i > 0:
                sources = np.stack(outputs)
                keys = rms(sources, self.eps) * self.w["key_gains"][i - 1]
                weights = softmax(keys @ self.w["queries"][i - 1], axis=0)
                x = h + np.einsum("nbt,nbtd->btd", weights, sources)
            outputs.append(self.f(i, self.norm(i, x)))
            h = h + outputs[-1]
        return self.norm(self.depth, h)

    def identity_hc(self, embedding):
        n = self.settings.get("streams", 4)
        streams = np.repeat(embedding[:, :, None], n, axis=2)

        def gates(prefix, kind):
            """The first n rows of a site's parameters are for reading, and the next n for writing."""
            w = under(self.w, prefix)
            rows = slice(kind * n, (kind + 1) * n)
            z = rms(as_channels(streams), self.eps)
            return sigmoid(w["scales"][kind] * (z @ w["projection"][rows].T) + w["bias"][rows])[..., None]

        for i in range(self.depth):
            x = (gates(f"gates.{i}.", 0) * streams).sum(2)
            output = self.f(i, self.norm(i, x))
            streams = streams + 2 * gates(f"gates.{i}.", 1) * output[:, :, None]
        return self.norm(self.depth, (gates("final_gates.", 0) * streams).sum(2))

    def gated_residual(self, embedding):
        n = self.settings.get("streams", 4)
        streams = np.repeat(embedding[:, :, None], n, axis=2)

        def read(i):
            """Equations 30 to 32 of the paper. It returns the input, and the normed streams as one vector."""
            w = under(self.w, f"readers.{i}.")
            gains = np.stack([w[f"norms.{stream}.gain"] for stream in range(n)])
            z = as_channels(rms(streams, self.eps) * gains)
            down = np.concatenate(w["down"], axis=0)
            up = np.concatenate(w["up"], axis=1)
            gates = sigmoid(silu(z @ down / n) @ up)
            return as_heads(gates * z, n).mean(2), z

        for i in range(self.depth):
            x, z = read(i)
            shares = 2 * sigmoid(z @ np.concatenate(self.w[f"writers.{i}"], axis=0) / n)
            streams = streams + shares[..., None] * self.f(i, x)[:, :, None]
        hidden, _ = read(self.depth)
        return hidden

    def muddformer(self, embedding):
        has_norms = self.settings.get("mixing_norms", True)
        states = [embedding]
        x = self.norm(0, embedding)
        residual = embedding
        for block in range(self.depth // 2):
            h = residual + self.f(2 * block, x)
            h = h + self.f(2 * block + 1, self.norm(2 * block + 1, h))
            states.append(h)

            w = under(self.w, f"mixers.{block}.")
            ways = self._normed_ways(w, states) if has_norms else self._ways(w, rms(h, self.eps), states)
            if len(ways) == 4:
                query = self.norm(2 * block + 2, ways[0])
                key = rms(ways[1], self.eps) * self.w[f"key_norms.{block}.gain"]
                value = rms(ways[2], self.eps) * self.w[f"value_norms.{block}.gain"]
                x = (query, key, value)
                residual = ways[3]
        (last_way,) = ways
        return self.norm(self.depth, last_way)

    def _ways(self, w, normed_output, states):
        """MUDDFormer's depth-wise aggregation, with the ways along the first axis."""
        weights = np.tensordot(gelu(normed_output @ w["first"]), w["second"], axes=1) + w["bias"]
        return np.einsum("btcj,jbtd->cbtd", weights, np.stack(states))

    def _normed_ways(self, w, states):
        """The same with the norms of the paper's section 2.5. Of the results, only the residual way's is normed."""
        normed = [rms(state, self.eps) * self.w[f"state_norms.{j}.gain"] for j, state in enumerate(states)]
        *for_attention, residual = self._ways(w, rms(states[-1], self.eps) * w["input_gain"], normed)
        return states[-1] + np.stack([*for_attention, rms(residual, self.eps) * w["residual_norm.gain"]])

    def _from_all_outputs(self, embedding, mix):
        """Runs a scheme in which site i, and the read-out too, takes `mix(i, outputs)` of all earlier outputs."""
        outputs = [embedding]
        for i in range(self.depth):
            x = self.norm(i, mix(i, outputs))
            outputs.append(self.f(i, x))
        return self.norm(self.depth, mix(self.depth, outputs))

    def _depth_attention(self, i, sources):
        """Returns site i's mixture of `sources`, which are stacked along the first axis."""
        heads = self.settings.get("heads", 1)
        scores = self._depth_scores(i, sources, heads)
        is_sigmoid = self.settings.get("activation") == "sigmoid"
        weights = sigmoid(scores) if is_sigmoid else softmax(scores, axis=0)
        values = rms(sources, self.eps) if self.settings.get("value_norm") else sources
        return as_channels((weights[..., None] * as_heads(values, heads)).sum(0))

    def _depth_scores(self, i, sources, heads):
        """Returns scores that broadcast to the axes (sources, batch, time, heads)."""
        kind = self.settings.get("query", "learned")
        if kind == "none":
            return self.w[f"logits.{i}"][:, None, None, :]

        keys = sources[..., -round(self.settings.get("key_share", 1) * sources.shape[-1]) :]
        if self.settings.get("key_norm", True):
            keys = rms(keys, self.eps) * (1 if self.settings.get("value_norm") else self.w["key_gains"][i])
        scale = self.settings.get("score_scale") or 1.0
        keys = keys * (keys.shape[-1] ** -0.5 if scale is True else scale)
        if kind == "learned":
            query = self.w["queries"][i]
        else:
            newest = rms(sources[-1], self.eps)
            query = newest @ self.w[f"projections.{i}"]
        return as_heads(keys * query, heads).sum(-1)

    def _streams(self, embedding, coefficients):
        """Runs hyper-connections, which keep n copies of the residual stream.

        For each token, `coefficients` returns how much of each stream a sublayer reads, how much of its output each
        stream gets, and the n x n matrix that mixes the streams.
        """
        n = self.settings.get("streams", 4)
        streams = np.repeat(embedding[:, :, None], n, axis=2)
        for i in range(self.depth):
            read, write, mix = coefficients(i, streams, n, under(self.w, f"generators.{i}."))
            x = np.einsum("btn,btnd->btd", read, streams)
            output = self.f(i, self.norm(i, x))
            streams = mix @ streams + write[..., None] * output[:, :, None]
        return self.norm(self.depth, streams.sum(2))

    def _constrained_streams(self, embedding, make_mix):
        """Runs mHC, where `make_mix` turns logits into a doubly stochastic matrix."""

        def coefficients(i, streams, n, w):
            dynamic = rms(as_channels(streams), self.eps) @ w["projection"].T
            read_dynamic, write_dynamic, mix_dynamic = np.split(dynamic, [n, 2 * n], axis=-1)
            read_scale, write_scale, mix_scale = w["scales"]
            read_bias, write_bias, mix_bias = np.split(w["bias"], [n, 2 * n])

            read = sigmoid(read_scale * read_dynamic + read_bias)
            write = 2 * sigmoid(write_scale * write_dynamic + write_bias)
            mix = make_mix(mix_scale * mix_dynamic + mix_bias, n)
            return read, write, mix

        return self._streams(embedding, coefficients)
