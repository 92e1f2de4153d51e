"""Training one model in several processes at once, built on `Pool`, `share` and `Lock`.

Read `trainer` first: it is what a worker does. `coordinator` deals out the batches, and `run`
controls it. The rest feeds, guards, records and draws them.
"""

from mpnb.training.history import Sample
from mpnb.training.plot import compare
from mpnb.training.start import Run, hogwild

__all__ = ["Run", "Sample", "compare", "hogwild"]
