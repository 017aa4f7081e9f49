"""Pictures of simulations. `grains` and `robots` make a `Scene`; `page` and `picture` draw one."""

from pallas_sim.view.api import View, show

__all__ = ["View", "show"]
