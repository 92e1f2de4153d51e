"""Training one model in several processes at once, built on `Pool`, `share` and `Lock`.

Read `trainer` first: it is what a worker does. `coordinator` deals out the batches, and `run` is
what the user holds. The rest feeds, records and draws them.
"""

from mpnb.training.history import Sample
from mpnb.training.plot import compare
from mpnb.training.run import Run
from mpnb.training.start import hogwild

__all__ = ["Run", "Sample", "compare", "hogwild"]
