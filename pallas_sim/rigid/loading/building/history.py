"""The tables of the buffers in `State.history`."""

import numpy as np

from pallas_sim.kernels import Records
from pallas_sim.rigid.model.records import HistoryBuffer, HistoryEntry
from pallas_sim.rigid.model.source import Source
from pallas_sim.rigid.model.tables import HistoryTables


def history_tables(model: Source) -> HistoryTables | None:
    if not model.nhistory:
        return None
    actuators = _buffers(model.actuator_history, model.actuator_historyadr, np.arange(model.nu), 1)
    sensors = _buffers(model.sensor_history, model.sensor_historyadr, model.sensor_adr, model.sensor_dim)
    entries = [x for buffer in actuators for x in _entries(model, buffer, model.nhistory, model.nsensor)]
    entries += [
        x for buffer in sensors for x in _entries(model, buffer, model.nhistory + model.nu, buffer.element)
    ]
    is_read = (model.sensor_type[sensors.columns.element] != "unknown") & ("sensor" not in model.disabled)
    return HistoryTables(
        actuators=actuators, sensors=sensors.select(is_read), entries=Records.of(HistoryEntry, entries)
    )


def _buffers(
    history: np.ndarray, addresses: np.ndarray, targets: np.ndarray, sizes: np.ndarray | int
) -> Records[HistoryBuffer]:
    samples, interp = history.T
    each = HistoryBuffer(
        element=np.arange(len(history)),
        address=addresses,
        samples=samples,
        interp=interp,
        target=targets,
        size=sizes,
    )
    return Records.from_columns(each).select(samples > 0)


def _entries(model: Source, buffer: HistoryBuffer, newest: int, sensor: int) -> list[HistoryEntry]:
    """`newest` is where the array that the buffer samples begins, as `HistoryEntry.source` counts."""
    count, size = buffer.samples, buffer.size
    first_time, first_value = buffer.address + 2, buffer.address + 2 + count
    zero = model.nhistory + model.nu + model.nsensordata
    times = [*range(first_time + 1, first_value), zero]
    values = [
        *range(first_value + size, first_value + count * size),
        *(newest + buffer.target + np.arange(size)),
    ]
    if sensor < model.nsensor and model.sensor_type[sensor] == "unknown":
        values = [zero] * len(values)  # not its NaN
    plain = HistoryEntry(source=zero, sensor=sensor, is_tick=False, is_time=False, rank=0)
    return [
        plain._replace(is_tick=True, is_time=sensor < model.nsensor),
        plain._replace(source=buffer.address + 1, rank=count - 1),
        *(plain._replace(source=x, is_time=True, rank=count - 1 - k) for k, x in enumerate(times)),
        *(plain._replace(source=x) for x in values),
    ]
