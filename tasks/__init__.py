"""seqio tasks, and the bridge from any task to the token cache. Only this package imports TensorFlow.

Importing it keeps TensorFlow off the accelerators, and stops TFDS from asking Google Cloud about data sets.
"""

from t5x_ru.environment import keep_tensorflow_offline

keep_tensorflow_offline()

import tensorflow as tf  # noqa: E402
from tensorflow_datasets.core.utils import gcs_utils  # noqa: E402

gcs_utils._is_gcs_disabled = True
for _kind in "GPU", "TPU":
    tf.config.set_visible_devices([], _kind)
