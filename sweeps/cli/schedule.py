"""How `attnres plan --devices` prints its schedule."""

import textwrap
from collections.abc import Mapping
from typing import TYPE_CHECKING

from sweeps.cli.output import print_table

if TYPE_CHECKING:
    from sweeps.placement.schedule import Schedule, Slot

_GIB = 2**30
_LINE_LENGTH = 100
_BASES = {
    "stated": "as you stated",
    "pilot": "as the pilot measured",
    "backbone": "our estimate for the backbone; a --pilot on this chip would measure it",
}


def print_schedule(schedule: "Schedule") -> None:
    """Prints the layout of each size, then where and when each run trains, and last what that adds up to."""
    if schedule.occupancy is None:
        print("Nothing is left to train.")
        return
    print()
    layouts = dict.fromkeys(_layout_row(slot) for slot in schedule.slots)
    print_table("Layouts", ["size", "kind", "devices", "mesh", "parts", "padded rows", "GiB per device"], layouts)
    header = ["size", "kind", "variant", "seed", "worker", "devices", "from hour", "to hour"]
    print_table("Who runs where", header, [_slot_row(slot) for slot in schedule.slots])

    workers = f", as {schedule.workers} workers of {schedule.devices_per_worker}" if schedule.workers > 1 else ""
    summary = (
        f"On {schedule.devices} x {schedule.chip}{workers}, the last run ends after about {_rounded(schedule.hours)} "
        f"hours, which is {_rounded(schedule.devices * schedule.hours)} device-hours at an occupancy of "
        f"{schedule.occupancy:.0%}. This is an estimate. It assumes {100 * schedule.utilisation:.3g}% of the peak on "
        f"one device ({_BASES[schedule.utilisation_basis]}), {schedule.loss_per_doubling:.0%} less each time that a "
        "run's devices double, no time outside the steps, and tuning that ends as soon as it can."
    )
    print(textwrap.fill(summary, _LINE_LENGTH))


def describe_mesh(mesh: Mapping[str, int]) -> str:
    """Names the axes of a mesh that have more than one device."""
    return ", ".join(f"{axis} {size}" for axis, size in mesh.items() if size > 1) or "-"


def _rounded(hours: float) -> str:
    """Gives three digits, and no exponent for a large number."""
    return f"{float(f'{hours:.3g}'):,.10g}"


def _layout_row(slot: "Slot") -> tuple[object, ...]:
    memory = f"about {slot.estimated_bytes / _GIB:.0f}" + ("" if slot.is_likely_to_fit else ": may not fit")
    return slot.size, slot.kind, slot.devices, describe_mesh(slot.mesh), slot.accumulate, slot.padded_rows, memory


def _slot_row(slot: "Slot") -> list[object]:
    last_device = slot.first_device + slot.devices - 1
    devices = f"{slot.first_device} to {last_device}" if slot.devices > 1 else slot.first_device
    hours = [_rounded(slot.start_hours), _rounded(slot.end_hours)]
    return [slot.size, slot.kind, slot.variant, slot.seed, slot.worker, devices, *hours]
