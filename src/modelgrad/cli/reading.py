"""The flags for the arguments of `read`."""

from typing import Any

from modelgrad.cli.flags import Columns, Command, flag

READING: dict[str, tuple[Any, str]] = {
    "states": (Columns, 'The measured columns. With a short name: "T=Temperature (degC)".'),
    "actions": (Columns, "The columns that a controller will set."),
    "disturbances": (Columns, "Measured inputs that no controller can set."),
    "schedules": (Columns, "Known columns, such as a price, for rewards and limits."),
    "reward": (str, "The column with the reward that each row's action earned."),
    "time": (Columns, "The column that says when each row was taken, or two, as Date,Time."),
    "time_unit": (str, "ns, us, ms, s, min, h or d, where the time's name or size does not say."),
    "time_format": (str, 'How dates are written, as "%d.%m.%Y %H:%M", where that is unclear.'),
    "keep": (str, 'A condition that chooses the rows, as "mode == 1".'),
    "episode": (str, "A column whose value changes where a new episode starts."),
    "dt": (float, "Seconds from row to row. With --time, the log is resampled to it."),
    "angles": (Columns, "The states that wrap, as th, th=deg, th=rad or th=PERIOD."),
}


def reading_flags(command: Command) -> Command:
    for name, (kind, help) in reversed(READING.items()):
        command = flag(name, kind, help)(command)
    return command
