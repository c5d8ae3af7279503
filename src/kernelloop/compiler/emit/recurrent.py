"""One step of an RNN as a kernel: the product with the hidden weights, and the cell."""

from kernelloop.compiler.emit.text import indented

GATES = {
    "lstm": ("input_gate", "forget_gate", "candidate", "output_gate"),
    "gru": ("reset", "update", "candidate"),
    "rnn_tanh": ("total",),
    "rnn_relu": ("total",),
}
CELLS = {
    "lstm": [
        "cell = tl.load(previous_ptr + BATCH * WIDTH + place, mask=mask).to(tl.float32)",
        "cell = tl.sigmoid(forget_gate + given_forget_gate) * cell",
        "cell += tl.sigmoid(input_gate + given_input_gate) * libdevice.tanh(candidate + given_candidate)",
        "tl.store(out_ptr + BATCH * WIDTH + place, cell, mask=mask)",
        "hidden = tl.sigmoid(output_gate + given_output_gate) * libdevice.tanh(cell)",
    ],
    "gru": [
        "old = tl.load(previous_ptr + place, mask=mask).to(tl.float32)",
        "new = libdevice.tanh(given_candidate + tl.sigmoid(reset + given_reset) * candidate)",
        "hidden = new + tl.sigmoid(update + given_update) * (old - new)",
    ],
    "rnn_tanh": ["hidden = libdevice.tanh(total + given_total)"],
    "rnn_relu": ["hidden = max_or_nan(total + given_total, 0.0)"],
}


def step_kernel(name: str, cell: str) -> str:
    gates = GATES[cell]

    def shifted(number: int, by: str) -> str:
        return "" if number == 0 else f" + {by}" if number == 1 else f" + {number} * {by}"

    loop = [
        "k = start + tl.arange(0, DEPTH)",
        "known = (row < BATCH) & (k[None, :] < WIDTH)",
        "state = tl.load(previous_ptr + row * WIDTH + k[None, :], mask=known, other=0.0)",
        "weights, inside = weight_ptr + col * WIDTH + k[:, None], (col < WIDTH) & (k[:, None] < WIDTH)",
    ]
    early = ["place, mask = row * WIDTH + col, (row < BATCH) & (col < WIDTH)"]  # Their latency hides in the loop.
    early.append(f"given = gates_ptr + row * ({len(gates)} * WIDTH) + col")
    for number, gate in enumerate(gates):
        weights = f"tl.load(weights{shifted(number, 'WIDTH * WIDTH')}, mask=inside, other=0.0)"
        loop.append(f"{gate} = tl.dot(state, {weights}, {gate})")
        early.append(f"bias_{gate} = tl.load(bias_ptr{shifted(number, 'WIDTH')} + col, mask=col < WIDTH)")
        early.append(f"given_{gate} = tl.load(given{shifted(number, 'WIDTH')}, mask=mask).to(tl.float32)")
    body = [
        '"""One time step. `gates_ptr` holds the inputs\' share of each gate."""',
        "row = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]",
        "col = tl.program_id(0) * COLS + tl.arange(0, COLS)[None, :]",
        *(f"{gate} = tl.zeros((ROWS, COLS), tl.float32)" for gate in gates),
        *early,
        "for start in range(0, WIDTH, DEPTH):",
        *indented(loop),
        *(f"{gate} += bias_{gate}" for gate in gates),
        *CELLS[cell],
        "tl.store(out_ptr + place, hidden, mask=mask)",
    ]
    parameters = [f"{each}_ptr," for each in ("gates", "weight", "bias", "previous", "out")]
    parameters += [f"{each}: tl.constexpr," for each in ("BATCH", "WIDTH", "ROWS", "COLS", "DEPTH")]
    return "\n".join(["@triton.jit", f"def {name}(", *indented(parameters), "):", *indented(body)]) + "\n"
