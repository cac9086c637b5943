"""Runs a static x86-64 program on a CPU with AVX-512, which Bochs emulates and QEMU does not."""

import os
import re
import struct
import subprocess
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
FIRMWARE_FLAGS = "-O2 -Wall -Wextra -ffreestanding -nostdlib -static -fno-pie -fno-stack-protector -mgeneral-regs-only"
CYLINDER_BYTES = 16 * 63 * 512
VGA_BIOS = "/usr/share/vgabios/vgabios.bin"  # never run, but Bochs insists on one
PACKAGES = {
    "bochs": "bochs",
    "/usr/lib/x86_64-linux-gnu/bochs/plugins/libbx_term_gui.so": "bochs-term",
    VGA_BIOS: "vgabios",
}
MACHINE = f"""
cpu: model={{cpu}}, reset_on_triple_fault=0
memory: guest=512, host=512
romimage: file=firmware
vgaromimage: file={VGA_BIOS}
ata0-master: type=disk, path=disk, mode=flat
boot: disk
display_library: term
sound: driver=dummy
port_e9_hack: enabled=1
info: action=ignore
panic: action=fatal
"""


def run(cpu, program, file, *arguments):
    """As `program file *arguments`. The exit code is None if the machine stopped before the program had ended."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        sources = [HERE / "boot.S", HERE / "firmware.cpp", "-T", HERE / "firmware.ld"]
        subprocess.run(["g++", *FIRMWARE_FLAGS.split(), *sources, "-o", folder / "firmware"], check=True)
        contents = [program.read_bytes(), file.read_bytes()]
        command = "\0".join([program.name, file.name, *arguments]).encode()
        with open(folder / "disk", "wb") as disk:
            disk.writelines([struct.pack("qq496s", *map(len, contents), command), *contents])
            disk.write(bytes(-disk.tell() % CYLINDER_BYTES))
        (folder / "bochsrc").write_text(MACHINE.format(cpu=cpu))
        done = subprocess.run(
            ["bochs", "-q", "-f", "bochsrc"],
            input="continue\nquit\n",  # to its debugger
            cwd=folder,
            env=os.environ | {"TERM": "vt100"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            timeout=1200,
        )
    ended = re.search(r"exit code (\d{3})$", done.stdout, re.MULTILINE)
    return subprocess.CompletedProcess([*done.args, program, file], ended and int(ended[1]), done.stdout)
