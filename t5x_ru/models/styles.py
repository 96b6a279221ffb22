"""What sets the families apart. Attention, the cache, the loss and sharding are the same for all."""

import dataclasses
from typing import Any, Literal


@dataclasses.dataclass(frozen=True, kw_only=True)
class Style:
    positions: Literal["relative", "relative_by_layer", "learned", "sinusoidal"]
    biases: bool  # in projections and logits; and norms that centre and shift, where T5's only scale
    norm_first: bool  # a norm before each block and at the end, or after each block
    embedding_norm: bool
    scale_queries: bool  # by head_dim^-0.5
    final_dropout: bool
    init_std: float | None  # of every matrix; None for T5's, which goes by each one's fan-in
    starts_with_end: bool  # a new model's decoder starts from the end token, or from padding
    fixed_padding: bool  # reading the padding token, as PEGASUS does to start, never trains its embedding
    fixed: dict[str, Any]  # fields of `Architecture` for which transformers has no other value


_T5 = Style(
    positions="relative",
    biases=False,
    norm_first=True,
    embedding_norm=False,
    scale_queries=False,
    final_dropout=True,
    init_std=None,
    starts_with_end=False,
    fixed_padding=False,
    fixed={"scale_embedding": False},
)
_BART = Style(
    positions="learned",
    biases=True,
    norm_first=False,
    embedding_norm=True,
    scale_queries=True,
    final_dropout=False,
    init_std=0.02,
    starts_with_end=True,
    fixed_padding=True,
    fixed={"gated": False, "tie_embeddings": True, "scale_output": False, "norm_epsilon": 1e-5},
)

# Named as transformers' model types.
STYLES = {
    "t5": _T5,  # Raffel et al., arXiv 1910.10683
    "mt5": _T5,  # Xue et al., arXiv 2010.11934
    "umt5": dataclasses.replace(_T5, positions="relative_by_layer"),  # Chung et al., arXiv 2304.09151
    "bart": _BART,  # Lewis et al., arXiv 1910.13461
    "mbart": dataclasses.replace(_BART, norm_first=True),  # Liu et al., arXiv 2001.08210
    "pegasus": dataclasses.replace(  # Zhang et al., arXiv 1912.08777
        _BART, positions="sinusoidal", norm_first=True, embedding_norm=False, starts_with_end=False
    ),
}
