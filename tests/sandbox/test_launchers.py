"""What the CUDA driver is handed for a launch."""

import ctypes
import struct

from kernelloop.sandbox.engines.launchers import Parameters
from kernelloop.sandbox.protocol.plan import LaunchConfig, Scalar, TensorArg


def test_parameters_keep_their_scalars_and_take_new_addresses():
    params = (
        TensorArg(tensor=1),
        Scalar(type="i32", value=-2),
        Scalar(type="fp32", value=1.5),
        None,
        TensorArg(tensor=0),
    )
    parameters = Parameters(LaunchConfig(kernel=0, grid=(1, 1, 1), params=params))
    for first, second in (1 << 46, 512), (1024, 1 << 47):
        table = (ctypes.c_void_p * 5).from_address(parameters.fill([first, second]))
        values = [struct.unpack_from(kind, ctypes.string_at(at, 8))[0] for kind, at in zip("QifQQ", table, strict=True)]
        assert values == [second, -2, 1.5, 0, first]
