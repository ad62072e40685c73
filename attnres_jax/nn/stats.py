"""What a sublayer reports beside its output."""

from jaxtyping import Array

# Arrays by name, such as the load on each expert or the largest attention logit.
type Stats = dict[str, Array]
