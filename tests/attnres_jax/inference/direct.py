"""What the tests of this folder compare with, and a model whose every token is known in advance."""

import numpy as np

from attnres_jax.inference.trained import TrainedRun
from tests.support import oracle

SEPARATOR = 256


class Direct:
    """The sample run, token by token on the float64 oracle."""

    def __init__(self, folder):
        self.run = TrainedRun.open(folder)
        self.weights = {path: np.float64(weight) for path, weight in self.run.weights.items()}
        self.config = self.run.config.model_copy(update={"residual": {"sublayers_per_block": 2}})

    def next_scores(self, seen):
        return oracle.log_softmax(oracle.logits(self.weights, np.array([seen]), self.config)[0, -1])

    def log_likelihood(self, prompt, continuation):
        return sum(self.next_scores([*prompt, *continuation[:i]])[token] for i, token in enumerate(continuation))

    def greedy(self, prompt, count):
        seen = [SEPARATOR, *prompt.encode()]
        for _ in range(count):
            seen.append(int(self.next_scores(seen[-16:]).argmax()))
        return bytes(seen[-count:]).decode()


class AlphabetGenerator:
    """Stands in for `Generator`. It follows each byte with the next one, `z` with a separator, and that with `a`."""

    def __init__(self, *_):
        self.steps = 0

    def stream(self, prompts, count, *_):
        tokens = [prompt[-1] for prompt in prompts]
        for _ in range(count):
            tokens = [{ord("z"): SEPARATOR, SEPARATOR: ord("a")}.get(token, token + 1) for token in tokens]
            self.steps += 1
            yield tokens
