import pytest

from attnres_jax.records.run import RunRecord
from sweeps.folders import run_files


@pytest.fixture
def planned_run(sample_run):
    """The run that the folder `sample_run` holds."""
    return run_files.plan_announced_run(RunRecord.read(sample_run), sample_run)
