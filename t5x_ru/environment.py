"""Settings that TensorFlow and Google's clients read once, when they are first imported."""

import os

_PROBE = "NO_GCE_CHECK"
_users_own = _PROBE in os.environ
_cloud_wanted = False


def keep_tensorflow_offline() -> None:
    """Stops its probe of Google's metadata server, and its start-up chatter. The user's own values stand."""
    if not _cloud_wanted:
        os.environ.setdefault(_PROBE, "true")
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")


def allow_google_cloud() -> None:
    """For a user who has named a bucket: a TPU host gets its credentials from the metadata server."""
    global _cloud_wanted
    if not (_cloud_wanted or _users_own):
        os.environ.pop(_PROBE, None)
    _cloud_wanted = True
    os.environ["EPATH_USE_TF"] = "0"
