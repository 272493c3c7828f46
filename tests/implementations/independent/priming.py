"""Creating optimizer state without training: a step is taken on stand-ins, and their state is handed over."""

import torch


def prime(inner):
    originals = [dict(group) for group in inner.param_groups]
    stand_ins = {}
    try:
        for group in inner.param_groups:
            fresh = [param for param in group["params"] if param.requires_grad and not inner.state.get(param)]
            stand_ins.update((param, stand_in(param)) for param in fresh)
            group["params"] = [stand_ins[param] for param in fresh]
            # Decay would reach the running averages through the zero gradient.
            if "weight_decay" in group:
                group["weight_decay"] = 0.0
        if stand_ins:
            inner.step()
    finally:
        for group, original in zip(inner.param_groups, originals, strict=True):
            group.update(original)
        created = {param: inner.state.pop(double, None) for param, double in stand_ins.items()}
    for param, state in created.items():
        if state:
            inner.state[param] = rewound(state)


def stand_in(param):
    double = param.detach().clone().requires_grad_()
    double.grad = torch.zeros_like(double)
    return double


def rewound(state):
    if "step" in state:
        state["step"] = state["step"] * 0
    return state
