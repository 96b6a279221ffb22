"""What a model is, and, apart from that, how it is run."""

import dataclasses
import functools
from collections.abc import Callable

import jax

from t5x_ru.errors import UserError, require_choice, require_integer, require_number
from t5x_ru.models.styles import STYLES, Style

ROW_MULTIPLE = 128  # embeddings are padded to it, so that they divide over any tensor axis
ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "relu": jax.nn.relu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
    "silu": jax.nn.silu,
}


# What the backward pass keeps of each layer, from the fastest to the leanest. It computes the rest again.
REMAT_CHOICES: dict[str, Callable[..., bool] | None] = {
    "none": None,
    "light": jax.checkpoint_policies.dots_with_no_batch_dims_saveable,  # the products with weights
    "full": jax.checkpoint_policies.nothing_saveable,
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Architecture:
    """The shape of a Transformer, whatever its vocabulary. The files in gin/models set these fields."""

    family: str = "t5"  # a key of STYLES
    embed_dim: int
    mlp_dim: int
    num_heads: int
    head_dim: int
    encoder_layers: int
    decoder_layers: int
    activation: str = "relu"
    gated: bool = False
    tie_embeddings: bool = True
    scale_output: bool = True  # by embed_dim^-0.5 before the head, as T5 v1.0 does
    scale_embedding: bool = False  # by embed_dim^0.5, as mBART and PEGASUS do
    max_positions: int = 1024  # only absolute positions have an end
    relative_buckets: int = 32
    relative_max_distance: int = 128
    norm_epsilon: float = 1e-6

    def __post_init__(self) -> None:
        for field in dataclasses.fields(Architecture):
            value = getattr(self, field.name)
            if field.type is int:
                require_integer(field.name, value)
            elif field.type is bool and not isinstance(value, bool):
                raise UserError(f"{field.name} must be True or False, not {value!r}.")
        require_choice("activation", self.activation, ACTIVATIONS)
        require_number("norm_epsilon", self.norm_epsilon)
        require_integer("relative_buckets", self.relative_buckets, 4)
        require_integer("relative_max_distance", self.relative_max_distance, self.relative_buckets // 2 + 1)
        require_choice("family", self.family, STYLES)
        for name, value in self.style.fixed.items():
            if getattr(self, name) != value:
                raise UserError(
                    f"A {self.family} model needs {name} = {value}; start from its file in models/."
                )
        if self.style.biases and self.num_heads * self.head_dim != self.embed_dim:
            raise UserError(
                f"In a {self.family} model, num_heads x head_dim must equal embed_dim; change one."
            )

    @property
    def style(self) -> Style:
        return STYLES[self.family]

    @property
    def longest(self) -> int | None:
        """The most tokens that the encoder or the decoder can take, if there is a limit."""
        return None if self.style.positions.startswith("relative") else self.max_positions

    def require_length(self, name: str, length: int, least: int = 1) -> None:
        if length < least:
            raise UserError(
                f"{name} is {length}, which this model's special tokens fill; give {least} or more."
            )
        if self.longest and length > self.longest:
            raise UserError(f"{name} is {length}, and the model has only {self.longest} positions; lower it.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelConfig(Architecture):
    """An architecture fitted to a vocabulary."""

    vocab_size: int
    start_id: int  # the decoder's first input
    end_id: int
    pad_id: int

    def __post_init__(self) -> None:
        super().__post_init__()
        require_integer("vocab_size", self.vocab_size)
        for name in ("start_id", "end_id", "pad_id"):
            require_integer(name, getattr(self, name), 0)
            require_number(name, getattr(self, name), below=self.vocab_size)

    @property
    def padded_vocab_size(self) -> int:
        return -(-self.vocab_size // ROW_MULTIPLE) * ROW_MULTIPLE

    @property
    def axis_sizes(self) -> dict[str, int]:
        """What a mesh must divide to split each logical axis. Heads are split whole."""
        sizes = (self.embed_dim, self.num_heads, self.mlp_dim, self.padded_vocab_size)
        return dict(zip(("embed", "heads", "mlp", "vocab"), sizes, strict=True))


@dataclasses.dataclass(frozen=True)
class Compute:
    """Choices of speed and precision. None of them shows in a checkpoint."""

    dtype: str = "float32"
    on_cpu: bool = False  # take the forms that XLA's CPU back end runs faster
    remat: str = "none"  # a key of REMAT_CHOICES
    attention: str = "xla"  # or "cudnn"

    @classmethod
    def for_mesh(cls, mesh: jax.sharding.Mesh, dtype: str | None = None, attention: str = "xla") -> "Compute":
        """What suits the hardware: bfloat16 on accelerators, and work that stays in cache on a CPU."""
        on_cpu = mesh.devices.flat[0].platform == "cpu"
        dtype = dtype or ("float32" if on_cpu else "bfloat16")
        require_choice("dtype", dtype, ["float32", "bfloat16"])
        # JAX does not split the kernel's bias with its heads.
        if attention == "cudnn" and (mesh.devices.flat[0].platform, dtype, mesh.shape["tensor"]) != (
            "gpu",
            "bfloat16",
            1,
        ):
            raise UserError(
                "cuDNN's attention needs NVIDIA GPUs, bfloat16 and no tensor axis; set --gin.ATTENTION=xla."
            )
        return cls(dtype, on_cpu, attention=attention)
