"""Ensembles of worlds, and the fit of parameters to what is measured on them. It knows no physics."""

from pallas_sim.calibration.ensembles import ensemble
from pallas_sim.calibration.fitting import calibrate

__all__ = ["calibrate", "ensemble"]
