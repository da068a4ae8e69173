"""The one function of scikit-learn that examples/digits.py uses, over scikit-learn's own data.

The real package needs SciPy, and the two would double the size of the gathered wheels.
"""

from pathlib import Path
from types import SimpleNamespace

import numpy as np


def load_digits():
    rows = np.loadtxt(Path(__file__).with_name("digits.csv.gz"), delimiter=",")
    return SimpleNamespace(images=rows[:, :-1].reshape(-1, 8, 8), target=rows[:, -1].astype(int))
