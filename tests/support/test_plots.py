import pytest
from matplotlib.figure import Figure

from xpos_hf.support.plots import Curve, plot_lines


@pytest.fixture
def drawn(monkeypatch):
    def draw(lines, **options):
        figures = []
        monkeypatch.setattr(Figure, "savefig", lambda figure, path: figures.append(figure))
        plot_lines(None, lines, title="", x_label="", y_label="", **options)
        return figures[0].axes[0]

    return draw


@pytest.mark.parametrize("log_y", [False, True])
def test_one_percent_fills_little_of_the_frame_and_a_doubling_most(drawn, log_y):
    for top, smallest, largest in ((101, 0.01, 0.05), (200, 0.8, 1)):
        low, high = drawn([Curve("a", [1, 2], [100, top])], log_y=log_y).get_ylim()
        assert smallest < (top - 100) / (high - low) < largest


def test_equal_curves_can_be_told_apart(drawn):
    under, over = drawn([Curve(name, [1, 2], [3, 4]) for name in "ab"]).lines
    assert under.get_marker() != over.get_marker()
    assert under.get_linewidth() > over.get_linewidth()


def test_errors_and_the_sample_size_are_shown(drawn):
    axes = drawn([Curve("a", [1, 2], [3, 4], [0.5, None])], note="8 documents")
    assert axes.collections[0].get_segments()[0].tolist() == [[1, 2.5], [1, 3.5]]
    assert [text.get_text() for text in axes.texts] == ["8 documents"]
