"""Settings that TensorFlow reads once, when it is first imported."""

import os


def keep_tensorflow_offline() -> None:
    """Stops its probe of Google's metadata server, and its start-up chatter. The user's own values stand."""
    os.environ.setdefault("NO_GCE_CHECK", "true")
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")
