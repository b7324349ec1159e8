"""GRU, LSTM and Elman layers for a pack, for which vmap has no rule."""

from collections.abc import Sequence

import torch
from torch import Tensor


def run_recurrent_layer(
    x: Tensor, states: Sequence[Tensor], weights: Sequence[Tensor], has_biases: bool, cell: str
) -> tuple[Tensor, ...]:
    """One member's layer in one direction, by PyTorch.

    Args:
        x: [time, rows, features].
        states: The hidden state and, for an LSTM, the cell state; each [rows, units].
        weights: In the order of `nn.RNNBase`: input, hidden, both biases, projection.
        cell: "gru", "lstm", "rnn_tanh" or "rnn_relu".

    Returns:
        The outputs [time, rows, units], and then the final states.
    """
    initial = [state[None] for state in states] if cell == "lstm" else states[0][None]
    settings = has_biases, 1, 0.0, True, False, False
    outputs, *final = getattr(torch, cell)(x, initial, weights, *settings)
    return outputs, *(state[0].clone() for state in final)


def run_packed_recurrent_layer(
    x: Tensor, states: Sequence[Tensor], weights: Sequence[Tensor], has_biases: bool, cell: str
) -> tuple[Tensor, ...]:
    """`run_recurrent_layer` with a leading member axis on every tensor.

    The rows are the innermost axis, so that each gate is a contiguous block of a member.
    """
    input_weight, hidden_weight, *others = weights
    hidden, *memory = (state.mT for state in states)
    hidden_bias = others[1].unsqueeze(2) if has_biases else hidden_weight.new_zeros(())
    input_bias = others[0].unsqueeze(2) if has_biases else hidden_bias
    unit_count, outputs = states[-1].shape[-1], []
    for step_input in x.unbind(1):
        gates = torch.baddbmm(input_bias, input_weight, step_input.mT)
        recurrent = torch.baddbmm(hidden_bias, hidden_weight, hidden)
        if cell == "gru":
            sizes = [2 * unit_count, unit_count]
            input_gates, input_candidate = gates.split_with_sizes(sizes, 1)
            hidden_gates, hidden_candidate = recurrent.split_with_sizes(sizes, 1)
            reset, update = (input_gates + hidden_gates).sigmoid_().chunk(2, 1)
            candidate = torch.addcmul(input_candidate, reset, hidden_candidate).tanh_()
            hidden = torch.lerp(candidate, hidden, update)
        elif cell == "lstm":
            write, forget, candidate, read = (gates + recurrent).chunk(4, 1)
            memory = [
                torch.addcmul(forget.sigmoid() * memory[0], write.sigmoid(), candidate.tanh())
            ]
            hidden = read.sigmoid() * memory[0].tanh()
            hidden = torch.bmm(others[-1], hidden) if len(others) % 2 else hidden
        else:
            hidden = (
                (gates + recurrent).tanh() if cell == "rnn_tanh" else (gates + recurrent).relu()
            )
        outputs.append(hidden)
    return torch.stack(outputs, 1).mT, *(state.mT for state in (hidden, *memory))
