"""Small random models that transformers saves, each with the files and the quirks of a published one."""

import functools
import io
import json

import sentencepiece
import tokenizers
import torch
import transformers
from sentencepiece import sentencepiece_model_pb2 as pb

from real import rows_of

T5 = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_heads": 3, "num_layers": 2, "num_decoder_layers": 2}
BART = {"d_model": 32, "max_position_embeddings": 96, "scale_embedding": True} | {
    f"{stack}_{size}": value
    for stack in ("encoder", "decoder")
    for size, value in (("layers", 2), ("ffn_dim", 48), ("attention_heads", 4))
}
T5_IDS = {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1}


def corpus():
    return [line for row in rows_of("news/validation.jsonl.gz", 100) for line in row["text"].splitlines()]


@functools.cache
def pieces(**settings):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(corpus()), model_writer=model, vocab_size=900, minloglevel=2, **settings
    )
    return model.getvalue()


def write(folder, name, **settings):
    old = json.loads((folder / name).read_text()) if (folder / name).exists() else {}
    (folder / name).write_text(
        json.dumps({key: value for key, value in (old | settings).items() if value is not ...})
    )


def save_model(folder, kind, untied=False, as_bin=False, task="Seq2SeqLM", **settings):
    """Biases and norms are random too, so that none can be dropped unseen."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **settings)
    model = getattr(transformers, f"AutoModelFor{task}").from_config(config)
    if untied:
        model.lm_head.weight = torch.nn.Parameter(0.3 * torch.randn_like(model.lm_head.weight))
    for name, tensor in model.state_dict().items():
        if "t5" not in kind and "embed_positions" not in name:
            tensor += 0.15 * torch.randn_like(tensor)
        elif "norm" in name or "bias" in name:
            tensor += 0.3 * torch.randn_like(tensor)
    model.save_pretrained(folder)
    if as_bin:
        (folder / "model.safetensors").unlink()
        torch.save(model.state_dict(), folder / "pytorch_model.bin")


def as_transformers_4(folder, **settings):
    (folder / "generation_config.json").unlink()
    gone = dict.fromkeys(["scale_decoder_outputs", "dense_act_fn", "is_gated_act"], ...)
    write(
        folder,
        "config.json",
        transformers_version="4.9.1",
        **gone,
        **{"decoder_start_token_id": 0} | settings,
    )


def resave_tokenizer(folder):
    """Adds the tokenizer.json that transformers would."""
    transformers.AutoTokenizer.from_pretrained(folder).save_pretrained(folder)


def mt5_pieces(folder):
    proto = pb.ModelProto.FromString(pieces(**T5_IDS))
    for number in reversed(range(100)):
        proto.pieces.add(piece=f"▁<extra_id_{number}>", score=0)
    (folder / "spiece.model").write_bytes(proto.SerializeToString())
    write(folder, "tokenizer_config.json", extra_ids=0)


def mt5(folder):
    save_model(folder, "mt5", untied=True, vocab_size=1012, **T5)
    mt5_pieces(folder)


def mt5_tied(folder):
    save_model(folder, "mt5", vocab_size=1012, **T5)
    mt5_pieces(folder)
    resave_tokenizer(folder)


def umt5(folder):
    save_model(folder, "umt5", untied=True, vocab_size=1024, tie_word_embeddings=False, **T5)
    (folder / "spiece.model").write_bytes(pieces(**T5_IDS))
    transformers.T5Tokenizer.from_pretrained(folder).save_pretrained(folder)


def mbart_cc25(folder):
    save_model(folder, "mbart", vocab_size=927, **BART)
    (folder / "sentencepiece.bpe.model").write_bytes(pieces())
    resave_tokenizer(folder)


def mbart_50(folder):
    save_model(folder, "mbart", vocab_size=954, decoder_start_token_id=2, **BART)
    (folder / "sentencepiece.bpe.model").write_bytes(pieces())
    write(folder, "config.json", tokenizer_class="MBart50Tokenizer")


def pegasus(folder):
    save_model(folder, "pegasus", vocab_size=1003, activation_function="relu", **BART)
    (folder / "spiece.model").write_bytes(pieces(**T5_IDS, user_defined_symbols="<n>"))
    (folder / "generation_config.json").unlink()
    write(folder, "config.json", num_beams=3, length_penalty=0.8, max_length=14, forced_eos_token_id=1)


def rut5_base(folder, as_bin=False, **settings):
    save_model(
        folder, "t5", untied=True, as_bin=as_bin, vocab_size=1000, feed_forward_proj="gated-gelu", **T5
    )
    as_transformers_4(folder, tie_word_embeddings=False, **settings)
    mt5_pieces(folder)


def rut5_base_sum_gazeta(folder):
    rut5_base(
        folder, as_bin=True, decoder_start_token_id=2, num_beams=5, max_length=16, no_repeat_ngram_size=4
    )


def ai_forever_rut5(folder):
    save_model(folder, "t5", as_bin=True, vocab_size=1024, eos_token_id=2, **T5)
    as_transformers_4(folder)
    (folder / "spiece.model").write_bytes(pieces(model_type="bpe", pad_id=0, unk_id=1, eos_id=2, bos_id=3))


def fred_t5(folder):
    sizes = {"vocab_size": 1007, "eos_token_id": 2, "feed_forward_proj": "gated-gelu"}
    save_model(folder, "t5", untied=True, as_bin=True, **sizes, **T5)
    as_transformers_4(folder, tie_word_embeddings=False)
    merges = tokenizers.ByteLevelBPETokenizer()
    special = ["<pad>", "<s>", "</s>", "<unk>", "<mask>"]
    merges.train_from_iterator(corpus(), vocab_size=900, special_tokens=special, show_progress=False)
    merges.save_model(str(folder))
    added = [*(f"<extra_id_{number}>" for number in range(100)), "<LM>", *(f"<SC{n}>" for n in range(1, 7))]
    write(folder, "added_tokens.json", **{token: 900 + index for index, token in enumerate(added)})
    write(
        folder,
        "special_tokens_map.json",
        additional_special_tokens=added,
        pad_token="<pad>",
        eos_token="</s>",
    )
    write(
        folder, "tokenizer_config.json", tokenizer_class="GPT2Tokenizer", bos_token="<s>", unk_token="<unk>"
    )


def rugpt3(folder):
    sizes = {"n_embd": 32, "n_head": 4, "n_layer": 2, "n_positions": 160, "vocab_size": 907}
    save_model(
        folder, "gpt2", as_bin=True, task="CausalLM", bos_token_id=1, eos_token_id=2, pad_token_id=0, **sizes
    )
    merges = tokenizers.ByteLevelBPETokenizer()
    roles = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    merges.train_from_iterator(
        corpus(), vocab_size=900, special_tokens=[*roles.values()], show_progress=False
    )
    merges.save_model(str(folder))
    write(folder, "tokenizer_config.json", **roles)


def rubert(folder):
    sizes = {"hidden_size": 32, "num_attention_heads": 4, "num_hidden_layers": 2, "intermediate_size": 48}
    save_model(
        folder, "bert", as_bin=True, task="PreTraining", vocab_size=900, max_position_embeddings=128, **sizes
    )
    words = tokenizers.BertWordPieceTokenizer(lowercase=False)
    words.train_from_iterator(corpus(), vocab_size=900, show_progress=False)
    words.save_model(str(folder))
    write(folder, "tokenizer_config.json", do_lower_case=False)


OTHER_MAKERS = {"rugpt3": rugpt3, "rubert": rubert}  # these are no encoder-decoders
MAKERS = {
    maker.__name__: maker
    for maker in (
        mt5,
        mt5_tied,
        umt5,
        mbart_cc25,
        mbart_50,
        pegasus,
        rut5_base,
        rut5_base_sum_gazeta,
        ai_forever_rut5,
        fred_t5,
    )
}
