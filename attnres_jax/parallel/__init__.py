"""The device mesh and the sharding rules."""
