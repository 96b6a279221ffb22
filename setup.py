from pathlib import Path

from setuptools import find_packages, setup

setup(
    name="t5x_ru",
    version="0.1.0",
    description="Train and run abstractive summarizers, Russian first, in JAX and Flax",
    long_description=(Path(__file__).parent / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    python_requires=">=3.11,<3.13",
    # t5x_ru/configs and t5x_ru/tasks are links to gin/ and tasks/. Mapping them with package_dir
    # instead would break editable installs.
    packages=find_packages(include=["t5x_ru*"]),
    package_data={"t5x_ru": ["configs/**/*.gin", "*/*.jinja", "*/*.js", "py.typed"]},
    entry_points={"console_scripts": ["t5x-ru = t5x_ru.cli.main:main"]},
    install_requires=[
        "absl-py>=2",
        "charset-normalizer>=3.4",
        "datasketch>=1.6",
        "etils[epath]>=1.13",
        "filelock>=3.30",
        "flax>=0.12.8,<0.13",
        "gcsfs>=2025.3",
        "gin-config>=0.5",
        "grain>=0.2.19",
        "huggingface-hub>=1.0",
        "importlib-resources>=6",  # TFDS imports it without asking for it
        "jax>=0.10.2,<0.12",  # flax 0.12 fails to import with jax 0.12
        "jaxtyping>=0.3",
        "jinja2>=3.1",
        "ml-dtypes>=0.5",
        "nltk>=3.9",
        "numpy>=2.0,<2.6",  # tensorflow 2.22 fails to import with numpy 2.6
        "optax>=0.2.9",
        "orbax-checkpoint>=0.12.13,<0.13",
        "protobuf>=5",
        "pyarrow>=16",
        "razdel==0.5.0",  # part of the Gazeta scoring protocol
        "rich>=13",
        "rouge-score>=0.1.2",
        "sacrebleu>=2.4",
        "safetensors>=0.6",
        "sentencepiece>=0.2.1",
        "seqio>=0.0.20",
        "tensorboardX>=2.6",
        "tensorflow>=2.22,<2.23",
        "tensorflow-datasets>=4.9.10",
        "tensorflow-text>=2.22,<2.23",
        "tokenizers>=0.22",
    ],
    extras_require={
        "cuda": ["jax[cuda13]"],
        "tpu": ["jax[tpu]"],
        "torch": ["torch>=2.6"],  # reads pytorch_model.bin; older releases load it unsafely
        "test": [
            "ctranslate2",
            "entmax",
            "matplotlib",
            "mypy",
            "pytest",
            "rouge==0.3.2",
            "ruff",
            "torch>=2.6",
            "transformers>=5",
        ],
    },
)
