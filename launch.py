"""Entry point for a checkout: `python launch.py --config=configs/cgan.py`."""

from covid_jax.cli import main

if __name__ == "__main__":
    main()
