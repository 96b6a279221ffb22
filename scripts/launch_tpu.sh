#!/usr/bin/env bash
# Runs a t5x-ru command on every host of a TPU pod that you have created. Not yet run on a real pod.
#
#   TPU=my-pod ZONE=us-central2-b PACKAGE=git+https://example.org/t5x_ru.git \
#     scripts/launch_tpu.sh pretrain --gin_file recipes/t5_large_mc4_ru.gin --data gs://... --out gs://...
#
# PACKAGE is a URL that pip on the hosts can install from. The command outlives your connection, and writes
# to ~/t5x_ru.log on each host. After a preemption, create the pod again and repeat this: the run resumes.
set -euo pipefail
: "${TPU:?name the pod}" "${ZONE:?name its zone}" "${PACKAGE:?give the URL to install t5x_ru from}"

on_all_hosts() { gcloud compute tpus tpu-vm ssh "$TPU" --zone "$ZONE" --worker all --command "$1"; }

on_all_hosts "$(printf '%q ' "${PYTHON:-python3.11}") -m venv ~/t5x_ru_env &&
  ~/t5x_ru_env/bin/pip install --quiet $(printf '%q' "t5x_ru[tpu] @ $PACKAGE")"
on_all_hosts "nohup ~/t5x_ru_env/bin/t5x-ru $(printf '%q ' "$@") --distributed >>~/t5x_ru.log 2>&1 </dev/null &"
