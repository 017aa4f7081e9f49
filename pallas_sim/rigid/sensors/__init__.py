"""Sensors, with MuJoCo's meanings."""

from pallas_sim.rigid.sensors.read import read_sensors, sample_sensors
from pallas_sim.rigid.sensors.readings import Readings

__all__ = ["Readings", "read_sensors", "sample_sensors"]
