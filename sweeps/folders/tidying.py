"""The name under which `running/` puts a study's folder in order."""

from sweeps.folders.study_claim import put_in_order

__all__ = ["put_in_order"]
