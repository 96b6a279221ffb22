"""transformers' names for activations. Its "gelu" is the exact form, and "gelu_new" the tanh one."""

from t5x_ru.errors import require_choice

_OURS = {
    "relu": "relu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "silu": "silu",
    "swish": "silu",
}


def our_activation(name: str) -> str:
    require_choice("The activation", name, _OURS)
    return _OURS[name]


def their_activation(name: str) -> str:
    return next(theirs for theirs, ours in _OURS.items() if ours == name)
