"""Refuses a scikit-learn that is missing or too old."""

import re

_REMEDY = "run: pip install --upgrade 'scikit-learn>=1.6'"

try:
    from sklearn import __version__
except ModuleNotFoundError as error:
    raise ImportError(f"smalt.sklearn needs scikit-learn; {_REMEDY}") from error

VERSION = tuple(map(int, re.findall(r"\d+", __version__)[:2]))

if VERSION < (1, 6):
    raise ImportError(f"smalt.sklearn cannot use scikit-learn {__version__}; {_REMEDY}")
