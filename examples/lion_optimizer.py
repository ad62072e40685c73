"""An optimizer of your own: Lion for the matrices, and AdamW for the rest. Check it: attnres check THIS_FILE"""

import optax

from attnres_jax import Settings, register_optimizer


class LionSettings(Settings):
    b1: float = 0.9
    b2: float = 0.99

    size: float = 0.2
    """The size of an update's entries. At about that of AdamW's, the two can share one learning rate."""


def lion(settings: LionSettings) -> optax.GradientTransformation:
    return optax.lion(settings.size, settings.b1, settings.b2, weight_decay=0)


register_optimizer("lion", lion, roles=["matrix"], settings_class=LionSettings)
