"""Loading a checkpoint: everything is matched and checked before the first write."""

import warnings

from .values import check_fit, duplicate, overwrite

SCHEDULER_KEYS = {"initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum", "swa_lr"}


def load(inner, names, checkpoint):
    if not {"state", "param_groups"} <= checkpoint.keys():
        raise ValueError("a checkpoint holds 'state' and 'param_groups'")
    if any(checkpoint["state"].values()) and not any(inner.state.values()):
        raise ValueError("there is no state to load into yet: call init_state() first")
    strays = []
    states = match_states(inner, names, checkpoint["state"], strays)
    groups = match_groups(inner, names, checkpoint["param_groups"], strays)
    # Before the writes, because a warning may be set to raise.
    if strays:
        warnings.warn(f"nothing here corresponds to {strays} in the checkpoint", stacklevel=3)
    write_states(inner, states)
    for group, options in groups:
        group.update(duplicate(options))


def match_states(inner, names, saved_states, strays):
    trained = {param for group in inner.param_groups for param in group["params"]}
    matched = []
    for name, saved in saved_states.items():
        param = names.by_name.get(name)
        if param not in trained:
            strays.append(name)
            continue
        live = inner.state.get(param)
        if live:
            if live.keys() != saved.keys():
                raise ValueError(f"{name!r} has {list(live)} here and {list(saved)} in the checkpoint")
            for key in live:
                check_fit(f"{key} of {name!r}", live[key], saved[key])
        else:
            saved = adopted(inner, name, param, saved)
        matched.append((param, saved))
    return matched


def adopted(inner, name, param, saved):
    """State for a parameter that has none. Its peers show which entries are shaped like their parameter."""
    result = dict(saved)
    for key, value in saved.items():
        peers = [(peer, state[key]) for peer, state in inner.state.items() if key in state]
        # Scalars and single rows prove nothing: counters and factored statistics have those shapes too.
        telling = [(peer, entry) for peer, entry in peers if peer.dim() and 1 not in peer.shape]
        if telling and all(getattr(entry, "shape", None) == peer.shape for peer, entry in telling):
            if getattr(value, "shape", None) != param.shape:
                raise ValueError(f"{key} of {name!r} does not fit a parameter of shape {tuple(param.shape)}")
            result[key] = value.to(param.device)
    return result


def write_states(inner, states):
    for param, saved in states:
        for key, value in saved.items():
            overwrite(inner.state[param], key, value)


def match_groups(inner, names, saved_groups, strays):
    waiting = {}
    for group in inner.param_groups:
        waiting.setdefault(names.identity(names.of(group["params"])), []).append(group)
    optional = SCHEDULER_KEYS - inner.defaults.keys()
    matched = []
    for saved in saved_groups:
        candidates = waiting.get(names.identity(saved["params"]))
        if not candidates:
            strays.append(list(saved["params"]))
            continue
        group = candidates.pop(0)
        differing = (group.keys() ^ saved.keys()) - optional
        if differing:
            raise ValueError(f"only one side has {differing} for the group of {saved['params']}")
        matched.append((group, {key: value for key, value in saved.items() if key != "params"}))
    return matched
