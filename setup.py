from pathlib import Path

from setuptools import find_packages, setup

JAX = ">=0.10.2,<0.12"  # flax 0.12 fails to import with jax 0.12
TORCH = "torch>=2.6,<3"  # reads pytorch_model.bin; older releases load it unsafely
COMPILE = [f"jax[cuda13-local]{JAX}", "nvidia-cuda-nvcc>=13,<14"]  # XLA's CUDA compiler, which needs no GPU
BEAM = ["apache-beam>=2.79,<3"]
WANDB = ["wandb>=0.32,<0.33"]
MLFLOW = ["mlflow-skinny>=3.19,<4", "sqlalchemy>=2,<3", "alembic>=1.13,<2"]  # the client, and its local store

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
    package_data={"t5x_ru": ["configs/**/*.gin", "**/*.jinja", "*/*.js", "*/*.html", "py.typed"]},
    entry_points={"console_scripts": ["t5x-ru = t5x_ru.cli.main:main"]},
    # Each range ends below the next release that may break: the next major one, or before 1.0 the next minor.
    install_requires=[
        "absl-py>=2,<3",
        "backports.zstd>=1.0,<2",
        "charset-normalizer>=3.4,<4",
        "etils[epath]>=1.13,<2",
        "fastapi>=0.170,<0.171",
        "filelock>=3.30,<5",
        "flax>=0.12.8,<0.13",
        "gcsfs>=2025.3,<2027",  # numbered by date, so the range ends with the tested year
        "gin-config>=0.5,<0.6",
        "google-crc32c>=1.9,<2",
        "grain>=0.2.19,<0.3",
        "huggingface-hub>=1.0,<3",
        "ijson>=3.3,<4",
        "importlib-resources>=6,<8",  # TFDS imports it without asking for it
        f"jax{JAX}",
        "jaxtyping>=0.3,<0.4",
        "jinja2>=3.1,<4",
        "loky>=3.5,<4",
        "markdown-it-py>=3,<5",
        "ml-dtypes>=0.5,<0.8",
        "nltk>=3.9,<4",
        "numpy>=2.0,<2.6",  # tensorflow 2.22 fails to import with numpy 2.6
        "optax>=0.2.9,<0.3",
        "orbax-checkpoint>=0.12.13,<0.13",
        "prometheus-client>=0.20,<1",
        "protobuf>=5,<8",
        "py3langid>=0.4,<0.5",
        "pyarrow>=16,<28",
        "pypdfium2>=5,<6",
        "PyStemmer>=3,<4",
        "python-calamine>=0.12,<0.13",
        "python-docx>=1.2,<2",
        "razdel==0.5.0",  # part of the Gazeta scoring protocol
        "regex>=2024.4,<2027",  # numbered by date
        "rich>=13,<16",
        "sacrebleu>=2.4,<3",
        "safetensors>=0.6,<0.9",
        "scipy>=1.13,<2",
        "selectolax>=1.0,<2",
        "sentencepiece>=0.2.1,<0.3",
        "seqio>=0.0.20,<0.1",
        "tensorboardX>=2.6,<3",
        "tensorflow>=2.22,<2.23",
        "tensorflow-datasets>=4.9.10,<5",
        "tensorflow-text>=2.22,<2.23",
        "tensorstore>=0.1.80,<0.2",
        "tokenizers>=0.22,<0.24",  # 1.0 has no Tokenizer.encode
        "uvicorn>=0.59,<0.60",
    ],
    extras_require={
        "cuda": [f"jax[cuda13]{JAX}"],
        "cuda12": [f"jax[cuda12]{JAX}"],
        "tpu": [f"jax[tpu]{JAX}"],
        "compile": COMPILE,
        "torch": [TORCH],
        "beam": BEAM,
        "wandb": WANDB,
        "mlflow": MLFLOW,
        "test": [
            *(f'{requirement}; sys_platform == "linux"' for requirement in COMPILE),
            "ctranslate2>=4,<5",
            "datasketch>=1.6,<3",
            "entmax>=1.3,<2",
            "matplotlib>=3,<4",
            "mypy>=2,<3",
            "packaging>=24,<27",
            "pandas>=2,<4",
            "peft>=0.22,<0.23",
            "pytest>=9,<10",
            "rouge==0.3.2",
            "rouge-score>=0.1.2,<0.2",
            "ruff>=0.17,<0.18",
            TORCH,
            "transformers>=5,<6",
            *BEAM,
            *WANDB,
            *MLFLOW,
        ],
    },
)
