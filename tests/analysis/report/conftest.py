import pytest

import analysis
from tests.analysis import invented
from tests.analysis.report import studies


@pytest.fixture(scope="package")
def paper():
    return analysis.fit("paper")


@pytest.fixture(scope="package")
def cpu_study():
    return analysis.fit(studies.CPU_STUDY)


@pytest.fixture(scope="package")
def timed_study(tmp_path_factory):
    folder = tmp_path_factory.mktemp("timed")
    return analysis.fit(invented.plain_study(folder, lambda *place: invented.timed(*place, slowdown=1.1)))


@pytest.fixture(scope="package")
def awkward(tmp_path_factory):
    """A study whose variants have names that HTML, Matplotlib, a spreadsheet or a terminal would act on."""
    runs = studies.ladder([*studies.TWO, *studies.AWKWARD_NAMES], sizes=4, seeds=2)
    return studies.fit(runs, tmp_path_factory.mktemp("awkward"))


@pytest.fixture(scope="package")
def twenty_one(tmp_path_factory):
    return studies.fit(studies.ladder(studies.TWENTY_ONE), tmp_path_factory.mktemp("twenty_one"))
