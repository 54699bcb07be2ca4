"""Makes configs/ importable as `covid_jax.configs` in a checkout. In a wheel, that directory shadows this module."""

from pathlib import Path

__path__ = [str(Path(__file__).parents[1] / "configs")]
