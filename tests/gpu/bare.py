#!/usr/bin/env python3
"""Runs one calibration case on the first GPU, through the driver alone, and checks its outputs."""

import ctypes
import json
import sys
from ctypes import byref, c_char_p, c_float, c_int, c_int64, c_size_t, c_uint, c_uint64, c_void_p
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1] / "conformance"))

import numpy as np
import tensorfile

SCALARS = {"i32": c_int, "i64": c_int64, "f32": c_float}
MAP_TYPES = {"u8": 0, "i32": 3, "i64": 5, "f16": 6, "f32": 7, "bf16": 9}
SWIZZLES = {0: 0, 32: 1, 64: 2, 128: 3}
FILLS = {"zero": 0, "nan": 1}
CAPABILITY_MAJOR, CAPABILITY_MINOR, MAX_DYNAMIC_SHARED = 75, 76, 8
MAP_BYTES, POISON = 128, b"\xff"


class Driver:
    """The first GPU's primary context, made current. Every failure is an OSError."""

    def __init__(self) -> None:
        # In the order in which attnc tries them.
        try:
            self.library = ctypes.CDLL("libcuda.so")
        except OSError:
            self.library = ctypes.CDLL("libcuda.so.1")
        self.call("cuInit", 0)
        device, name = self.get(c_int, "cuDeviceGet", 0), ctypes.create_string_buffer(256)
        self.call("cuDeviceGetName", name, len(name), device)
        self.call("cuCtxSetCurrent", self.get(c_void_p, "cuDevicePrimaryCtxRetain", device))
        major, minor = (
            self.get(c_int, "cuDeviceGetAttribute", attribute, device).value
            for attribute in (CAPABILITY_MAJOR, CAPABILITY_MINOR)
        )
        self.name, self.capability = name.value.decode(), 10 * major + minor
        self.version = self.get(c_int, "cuDriverGetVersion").value

    def call(self, function: str, *args: object) -> None:
        if code := getattr(self.library, function)(*args):
            name = c_char_p()
            self.library.cuGetErrorName(code, byref(name))
            raise OSError(f"{function} failed: {(name.value or b'').decode()} ({code})")

    def get(self, kind: type, function: str, *args: object):
        """Calls a function whose first argument receives its result."""
        result = kind()
        self.call(function, byref(result), *args)
        return result

    def runs(self, target: str) -> bool:
        oldest = int(target.removeprefix("sm_").removesuffix("a"))
        return oldest == self.capability or (oldest < self.capability and not target.endswith("a"))

    def upload(self, data: bytes) -> c_uint64:
        address = self.get(c_uint64, "cuMemAlloc_v2", c_size_t(len(data)))
        self.call("cuMemcpyHtoD_v2", address, data, c_size_t(len(data)))
        return address

    def download(self, address: c_uint64, count: int) -> bytes:
        data = ctypes.create_string_buffer(count)
        self.call("cuMemcpyDtoH_v2", data, address, c_size_t(count))
        return data.raw

    def tensor_map(self, address: c_uint64, spec: dict) -> ctypes.Array:
        room, rank = ctypes.create_string_buffer(2 * MAP_BYTES), len(spec["dims"])
        aligned = (ctypes.c_char * MAP_BYTES).from_buffer(room, -ctypes.addressof(room) % MAP_BYTES)
        self.call(
            "cuTensorMapEncodeTiled",
            aligned,
            MAP_TYPES[spec["dtype"]],
            rank,
            address,
            (c_uint64 * rank)(*spec["dims"]),
            (c_uint64 * rank)(*spec["strides_bytes"]),
            (c_uint * rank)(*spec["box"]),
            (c_uint * rank)(*[1] * rank),
            0,  # No interleave.
            SWIZZLES[spec["swizzle"]],
            0,  # No L2 promotion.
            FILLS[spec["oob_fill"]],
        )
        return aligned


def run(driver: Driver, case: Path) -> None:
    launch = json.loads((case / "launch.json").read_text())
    contents = {
        name: POISON * tensorfile.encode(np.zeros(spec["shape"]), spec["dtype"]).nbytes
        for name, spec in launch["outputs"].items()
    }
    for name, (data, _, _) in tensorfile.entries(case / "inputs.safetensors").items():
        contents[name] = bytes(data)
    buffers = {name: driver.upload(data) for name, data in contents.items()}

    def argument(spec: dict) -> object:
        [(kind, value)] = spec.items()
        match kind:
            case "buffer":
                return buffers[value]
            case "null":
                return c_uint64(0)
            case "tensor_map":
                return driver.tensor_map(buffers[value["buffer"]], value)
        return SCALARS[kind](value)

    args, shared = [argument(spec) for spec in launch["args"]], launch.get("shared_bytes", 0)
    pointers = (c_void_p * len(args))(*map(ctypes.addressof, args))
    module = driver.get(c_void_p, "cuModuleLoadData", (case / "kernel.ptx").read_bytes())
    kernel = driver.get(c_void_p, "cuModuleGetFunction", module, launch["entry"].encode())
    driver.call("cuFuncSetAttribute", kernel, MAX_DYNAMIC_SHARED, shared)
    shape = *launch["grid"], *launch["block"], shared
    driver.call("cuLaunchKernel", kernel, *shape, None, pointers, None)
    driver.call("cuCtxSynchronize")

    expected = tensorfile.load(case / "expected.safetensors")
    for name, spec in launch["outputs"].items():
        data = driver.download(buffers[name], len(contents[name]))
        got = tensorfile.decode(data, spec["dtype"], spec["shape"]).astype(np.float64)
        wrong = ~np.isclose(got, expected[name], spec["rtol"], spec["atol"])
        if wrong.any():
            at = tuple(np.argwhere(wrong)[0].tolist())
            sys.exit(
                f"{name}{list(at)} is {got[at]:.6g}, expected {expected[name][at]:.6g}; "
                f"{wrong.sum()} of {wrong.size} differ"
            )


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(f"usage: bare.py CASE_FOLDER\n{__doc__}")
    try:
        run(Driver(), Path(sys.argv[1]))
    except OSError as error:
        sys.exit(str(error))
