"""A matplotlib backend for children: like the inline one, it shows figures and closes them."""

from typing import Any

from matplotlib.backends.backend_agg import FigureCanvasAgg

from mpnb._child import display

FigureCanvas = FigureCanvasAgg


def show(*args: Any, **options: Any) -> None:
    from matplotlib import pyplot

    for number in pyplot.get_fignums():
        figure = pyplot.figure(number)
        try:
            if figure.axes:
                data = {"image/png": display.png_of(figure), "text/plain": repr(figure)}
                display.publish_display_data(data)
        finally:
            pyplot.close(figure)
