"""The names under which `running/` takes leases."""

from attnres_jax.records.leases import hold as lock
from attnres_jax.records.leases import is_held as is_locked

__all__ = ["is_locked", "lock"]
