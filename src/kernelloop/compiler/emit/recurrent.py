"""One step of an RNN as a kernel: the product with the hidden weights, and the cell."""

from kernelloop.compiler.emit.text import indented

GATES = {
    "lstm": ("input_gate", "forget_gate", "candidate", "output_gate"),
    "gru": ("reset", "update", "candidate"),
    "rnn_tanh": ("total",),
    "rnn_relu": ("total",),
}
CARRIED = {
    "lstm": ["cell = tl.load(previous_ptr + BATCH * WIDTH + place, mask=mask).to(tl.float32)"],
    "gru": ["old = tl.load(previous_ptr + place, mask=mask).to(tl.float32)"],
}
CELLS = {
    "lstm": [
        "cell = tl.sigmoid(forget_gate + given_forget_gate) * cell",
        "cell += tl.sigmoid(input_gate + given_input_gate) * libdevice.tanh(candidate + given_candidate)",
        "tl.store(out_ptr + BATCH * WIDTH + place, cell, mask=mask)",
        "hidden = tl.sigmoid(output_gate + given_output_gate) * libdevice.tanh(cell)",
    ],
    "gru": [
        "new = libdevice.tanh(given_candidate + tl.sigmoid(reset + given_reset) * candidate)",
        "hidden = new + tl.sigmoid(update + given_update) * (old - new)",
    ],
    "rnn_tanh": ["hidden = libdevice.tanh(total + given_total)"],
    "rnn_relu": ["hidden = max_or_nan(total + given_total, 0.0)"],
}


def step_kernel(name: str, cell: str, method: str) -> str:
    gates = GATES[cell]
    biases = [
        f"bias_{gate} = tl.load(bias_ptr{_shifted(n, 'WIDTH')} + col, mask=col < WIDTH)" for n, gate in enumerate(gates)
    ]
    given = [f"given = gates_ptr + row * ({len(gates)} * WIDTH) + col"]
    given += [
        f"given_{gate} = tl.load(given{_shifted(n, 'WIDTH')}, mask=mask).to(tl.float32)" for n, gate in enumerate(gates)
    ]
    given += CARRIED.get(cell, ())
    body = [
        '"""One time step. `gates_ptr` holds the inputs\' share of each gate."""',
        "row = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]",
        "col = tl.program_id(0) * COLS + tl.arange(0, COLS)[None, :]",
        "place, mask = row * WIDTH + col, (row < BATCH) & (col < WIDTH)",
        *biases,
        *(_on_tensor_cores(gates, given) if method == "step" else _direct(gates, given, method == "overlapped")),
        *(f"{gate} += bias_{gate}" for gate in gates),
        *CELLS[cell],
        "tl.store(out_ptr + place, hidden, mask=mask)",
    ]
    parameters = [f"{each}_ptr," for each in ("gates", "weight", "bias", "previous", "out")]
    parameters += [f"{each}: tl.constexpr," for each in ("BATCH", "WIDTH", "ROWS", "COLS", "DEPTH")]
    return "\n".join(["@triton.jit", f"def {name}(", *indented(parameters), "):", *indented(body)]) + "\n"


def _on_tensor_cores(gates: tuple[str, ...], given: list[str]) -> list[str]:
    """`given` is loaded first, so that its latency hides in the loop."""
    loop = [
        "k = start + tl.arange(0, DEPTH)",
        "known = (row < BATCH) & (k[None, :] < WIDTH)",
        "state = tl.load(previous_ptr + row * WIDTH + k[None, :], mask=known, other=0.0)",
        "weights, inside = weight_ptr + col * WIDTH + k[:, None], (col < WIDTH) & (k[:, None] < WIDTH)",
    ]
    for number, gate in enumerate(gates):
        weights = f"tl.load(weights{_shifted(number, 'WIDTH * WIDTH')}, mask=inside, other=0.0)"
        loop.append(f"{gate} = tl.dot(state, {weights}, {gate})")
    zeros = (f"{gate} = tl.zeros((ROWS, COLS), tl.float32)" for gate in gates)
    return [*zeros, *given, "for start in range(0, WIDTH, DEPTH):", *indented(loop)]


def _direct(gates: tuple[str, ...], given: list[str], overlapped: bool) -> list[str]:
    """A program takes one hidden unit, and its whole row of each gate's weights."""
    lines = ["k = tl.arange(0, DEPTH)[None, :]", "weights = weight_ptr + tl.program_id(0) * WIDTH + k"]
    for number, gate in enumerate(gates):
        lines.append(f"weight_{gate} = tl.load(weights{_shifted(number, 'WIDTH * WIDTH')}, mask=k < WIDTH, other=0.0)")
    if overlapped:
        lines += ["gdc_wait()  # For the step before.", "gdc_launch_dependents()"]
    state = "tl.load(previous_ptr + row * WIDTH + k, mask=(row < BATCH) & (k < WIDTH), other=0.0)"
    lines += [f"state = {state}.to(tl.float32)", *given]
    return [*lines, *(f"{gate} = tl.sum(state * weight_{gate}, 1, keep_dims=True)" for gate in gates)]


def _shifted(number: int, by: str) -> str:
    return "" if number == 0 else f" + {by}" if number == 1 else f" + {number} * {by}"
