"""Imports every type that a coupled system or state can hold, so that `ps.load` finds it."""

import pallas_sim.coupling.continua.records
import pallas_sim.coupling.grains.records
import pallas_sim.coupling.ground.yielding  # noqa: F401
