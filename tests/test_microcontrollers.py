"""The exported C on an Arduino Uno's chip, in a simulator, and built for a Cortex-M4.

Run with -s, it prints the flash, RAM and cycles that the manual gives.
"""

import re
import shutil
import subprocess

import numpy as np
import pytest
from made_up import heater_log
from test_export import STRICT
from test_guard import InPython

import modelgrad as mg

# For each step: the status, the cycles over 64, and the bits of the action.
UNO = """
#include <avr/io.h>
#include <avr/sleep.h>
#include "policy.h"

static void print(unsigned long number) {
    for (int shift = 28; shift >= -4; shift -= 4) {
        while (!(UCSR0A & 1 << UDRE0)) {}
        UDR0 = shift < 0 ? '\\n' : "0123456789abcdef"[number >> shift & 15];
    }
}

int main(void) {
    static const float readings[] = {%s};
    static policy_state state;
    UCSR0B = 1 << TXEN0;
    TCCR1B = 3;
    policy_reset(&state);
    for (unsigned row = 0; row < sizeof readings / sizeof *readings; row++) {
        float obs[] = {readings[row], 20, 42};
        union { float value; unsigned long bits; } action;
        TCNT1 = 0;
        int status = policy_step(&state, obs, &action.value);
        unsigned ticks = TCNT1;
        print(status), print(ticks), print(action.bits);
    }
    sleep_enable();
    sleep_cpu();
}
"""
READINGS = [40, 40.5, 65535, 41, 41.5, *[-273] * 5, 41, 41.2, 41.1, 41.3, 41.4, 41.6]


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """A regulator of the default size."""
    folder = tmp_path_factory.mktemp("chips")
    model = mg.fit(heater_log(), width=4, members=2, updates=50)
    agent = mg.control(model, track=["T"], bounds={"heater": (0, 100)}, updates=10)
    agent.export(folder / "policy.c", force=True)
    return agent, folder


def tool(folder, line, *flags):
    name, *arguments = line.split()
    if not shutil.which(name):
        pytest.skip(f"{name} is not installed.")
    done = subprocess.run([name, *flags, *arguments], cwd=folder, capture_output=True, timeout=120)
    assert done.returncode == 0, done.stderr.decode()
    return (done.stdout + done.stderr).decode()


def sizes(folder, prefix, file):
    """Bytes of flash, and of RAM with the deepest function's stack."""
    text, data, zeroed = map(int, tool(folder, f"{prefix}-size {file}").split()[6:9])
    stack = max(map(int, re.findall(r"\t(\d+)\t", (folder / "policy.su").read_text())))
    return text + data, data + zeroed + stack


def follow_size(folder, prefix, file):
    """Bytes of flash that a linker saves if nothing calls `policy_follow`."""
    return int(re.search(r"(\w+) T policy_follow", tool(folder, f"{prefix}-nm -S {file}"))[1], 16)


def test_it_fits_an_uno_and_acts_there_as_predict_does(exported):
    agent, folder = exported
    (folder / "uno.c").write_text(UNO % ", ".join(map(str, READINGS)))
    tool(folder, "avr-gcc -mmcu=atmega328p -Os -fstack-usage -c policy.c", *STRICT[:-2])
    tool(folder, "avr-gcc -mmcu=atmega328p -Os -std=c99 uno.c policy.o -o uno.elf -lm")
    flash, ram = sizes(folder, "avr", "uno.elf")
    assert flash < 31 * 1024 and ram < 1600
    printed = re.findall(r"[0-9a-f]{8}", tool(folder, "simavr -m atmega328p -f 16000000 uno.elf"))
    status, ticks, bits = np.uint32([int(each, 16) for each in printed]).reshape(-1, 3).T.copy()
    print(f"ATmega328P: {flash} bytes of flash, {ram} of RAM, {64 * ticks.max()} cycles")
    print(f"  policy_follow takes {follow_size(folder, 'avr', 'uno.elf')}")

    controller = InPython(agent)
    expected = [(controller([each, 20, 42])[0], controller.status) for each in READINGS]
    np.testing.assert_allclose(np.c_[bits.view(np.float32), status], expected, atol=0.01)
    assert status.sum() == 5


def test_it_builds_for_a_cortex_m4_with_its_constants_in_flash(exported):
    _, folder = exported
    gcc = "arm-none-eabi-gcc -mcpu=cortex-m4 -mthumb -mfpu=fpv4-sp-d16 -mfloat-abi=hard -Os"
    tool(folder, f"{gcc} -fstack-usage -c policy.c", *STRICT)
    tool(folder, f"{gcc} -specs=nano.specs -nostartfiles -e policy_step policy.o -o m4.elf -lm")
    flash, ram = sizes(folder, "arm-none-eabi", "m4.elf")
    print(f"Cortex-M4: {flash} bytes of flash, {ram} of RAM")
    print(f"  policy_follow takes {follow_size(folder, 'arm-none-eabi', 'm4.elf')}")
    assert ram < 1600 < flash and "__aeabi_d" not in tool(folder, "arm-none-eabi-nm m4.elf")
