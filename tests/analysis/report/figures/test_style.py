import io

import matplotlib
import pytest
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure

from analysis.report.figures.style import PrintFigure, literal
from tests.analysis.report import layout
from tests.analysis.report.studies import draw


def test_the_users_settings_win_and_last_beyond_their_context(paper):
    settings = {"font.size": 9.5, "font.family": "serif", "axes.grid": True, "lines.linewidth": 3, "axes.linewidth": 2}
    with matplotlib.rc_context(settings):
        figure = draw(paper, "paired_gaps")
    texts = layout.drawn_texts(figure)
    assert {(text.get_fontsize(), *text.get_fontfamily()) for text in texts} == {(9.5, "serif")}
    axes = figure.axes[0]
    assert axes.lines[0].get_linewidth() == 3
    assert axes.spines["left"].get_linewidth() == 2
    assert axes.yaxis.get_gridlines()[-1].get_visible()


def test_drawing_changes_none_of_the_users_settings(paper):
    before = dict(matplotlib.rcParams.copy())
    figure = draw(paper, "ranking")
    assert {text.get_fontsize() for text in layout.drawn_texts(figure)} == {8}
    figure.savefig(io.BytesIO(), format="pdf")
    assert [key for key, value in before.items() if key != "backend" and matplotlib.rcParams[key] != value] == []


def test_a_plain_savefig_embeds_truetype_fonts(paper, tmp_path):
    draw(paper, "loss_vs_compute").savefig(tmp_path / "x.pdf")
    content = (tmp_path / "x.pdf").read_bytes()
    assert b"/FontFile2" in content and b"/Type3" not in content


def test_a_page_of_a_longer_pdf_is_written_as_matplotlib_would_write_it(paper):
    # Its fonts are embedded later, under the user's settings, and must be of the type that the page was written for.
    def written_by(savefig):
        file = io.BytesIO()
        with PdfPages(file, metadata={"CreationDate": None}) as pages:
            savefig(draw(paper, "ranking"), pages, format="pdf")
        return file.getvalue()

    assert written_by(PrintFigure.savefig) == written_by(Figure.savefig)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [({}, r"a_b \$5%"), ({"text.parse_math": False}, "a_b $5%"), ({"text.usetex": True}, r"a\_b \$5\%")],
)
def test_a_name_is_escaped_for_whatever_sets_the_text(settings, expected):
    with matplotlib.rc_context(settings):
        assert literal("a_b $5%") == expected
