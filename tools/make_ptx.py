"""Compiles the CUDA kernels to the PTX that the `cuda` back end embeds.

    pip install -r tools/ptx-requirements.txt
    python tools/make_ptx.py            # rewrites crates/cuda/ptx
    python tools/make_ptx.py --check    # fails if that would change anything

It needs neither a card nor a CUDA toolkit.
"""

import argparse
import ctypes
import importlib.metadata
import re
import sys
from collections import Counter
from pathlib import Path

TOOLS = Path(__file__).resolve().parent
KERNELS = TOOLS.parent / "crates/cuda/src/kernels"
OUTPUT = TOOLS.parent / "crates/cuda/ptx"
# Without contraction a formula rounds alike in every kernel, and after every driver's translation.
OPTIONS = ["--gpu-architecture=compute_75", "--std=c++17", "--fmad=false"]


def decoders() -> list[str]:
    """The structs that are named for an encoding, in capitals."""
    source = "".join(path.read_text() for path in sorted(KERNELS.glob("blocks/*.cuh")))
    return re.findall(r"^struct ([A-Z0-9_]+) :", source, re.MULTILINE)


def load_compiler() -> ctypes.CDLL:
    package, version = (TOOLS / "ptx-requirements.txt").read_text().split()[-1].split("==")
    installed = next(iter(importlib.metadata.distributions(name=package)), None)
    if installed is None or installed.version != version:
        sys.exit(f"{package} {version} is needed. Run: pip install -r tools/ptx-requirements.txt")
    folder = Path(str(installed.locate_file("nvidia/cuda_nvrtc/lib")))
    # The compiler asks for this library by name, and its folder is on no search path.
    ctypes.CDLL(str(next(folder.glob("libnvrtc-builtins.so.*"))))
    return ctypes.CDLL(str(folder / "libnvrtc.so.12"))


def compile_module(nvrtc: ctypes.CDLL, source: str, definitions: list[str]) -> bytes:
    program = ctypes.c_void_p()
    text = (KERNELS / source).read_bytes()
    if nvrtc.nvrtcCreateProgram(ctypes.byref(program), text, source.encode(), 0, None, None):
        sys.exit(f"the compiler could not start on {source}")
    options = [option.encode() for option in [*OPTIONS, *definitions, f"-I{KERNELS}"]]
    array = (ctypes.c_char_p * len(options))(*options)
    failed = nvrtc.nvrtcCompileProgram(program, len(options), array)

    def result(what: str) -> bytes:
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{what}")(program, buffer)
        return buffer.value

    log = result("ProgramLog").decode().strip()
    if failed or log:
        sys.exit(f"{source} does not compile cleanly:\n{log}")
    return compact(without_unused_constants(result("PTX")))


def without_unused_constants(ptx: bytes) -> bytes:
    """The compiler lists every constant that it saw, so a new decoder would change all modules."""
    constant = re.compile(rb"^\.global \.align \d+ \.\w+ (\w+)( = \S+)?;\n", re.MULTILINE)
    uses = Counter(re.findall(rb"\w+", ptx))
    return constant.sub(lambda line: line[0] if uses[line[1]] > 1 else b"", ptx)


def compact(ptx: bytes) -> bytes:
    """Without indents, empty lines and the compiler's comments, a fifth of the bytes."""
    lines = (b" ".join(line.split()).replace(b", ", b",") for line in ptx.splitlines())
    return b"".join(line + b"\n" for line in lines if line and line.split()[0] != b"//")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--check", action="store_true", help="compare instead of writing")
    check = parser.parse_args().check
    nvrtc = load_compiler()
    modules = {"general": compile_module(nvrtc, "general.cu", [])}
    for name in decoders():
        modules[name.lower()] = compile_module(nvrtc, "quantized.cu", [f"-DDECODER={name}"])
    if not check:
        for name, ptx in modules.items():
            (OUTPUT / f"{name}.ptx").write_bytes(ptx)
    shipped = {path.stem: path.read_bytes() for path in OUTPUT.glob("*.ptx")}
    stale = sorted(name for name in {*modules, *shipped} if modules.get(name) != shipped.get(name))
    if stale:
        sys.exit(f"the PTX of {', '.join(stale)} does not match its source. Run tools/make_ptx.py")


if __name__ == "__main__":
    main()
