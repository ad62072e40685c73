"""From a study file to its runs: their settings, identities, costs and learning rates. Nothing here trains."""
