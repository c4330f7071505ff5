import pytest
import torch
from torch import nn

from chainrule.engine.recurrent import StepByStep


@pytest.mark.parametrize(
    "kind", [nn.LSTM, nn.GRU, nn.RNN, lambda *a, **k: nn.RNN(*a, nonlinearity="relu", **k)]
)
@pytest.mark.parametrize(
    "options", [{}, {"num_layers": 2, "bidirectional": True, "batch_first": True}, {"bias": False}]
)
def test_step_by_step_under_vmap_is_torchs_own_layer(kind, options):
    torch.manual_seed(0)
    layers = [kind(3, 4, **options).double() for _ in range(2)]
    x = torch.randn(2, 5, 6, 3, dtype=torch.float64)
    weights = torch.func.stack_module_state(layers)[0]
    wanted = layers[1](x[1])
    with StepByStep():
        outputs, state = torch.vmap(lambda own, rows: torch.func.functional_call(layers[0], own, rows))(
            weights, x
        )
    state = tuple(part[1] for part in state) if kind is nn.LSTM else state[1]
    torch.testing.assert_close((outputs[1], state), wanted, rtol=0, atol=1e-12)
