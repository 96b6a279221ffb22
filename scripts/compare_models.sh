#!/usr/bin/env bash
# Trains each kind of model to write headlines on a CPU, and scores them all: the table of docs/models.md.
# Usage: scripts/compare_models.sh DATA OUT [RUN ...]. DATA has splits with the fields "text" and "title".
# With names of runs, it trains only those. Finished runs are not trained again.
set -euo pipefail
data=(--data "$1" --target-field title) out=$2
shift 2
every=(pointer no_coverage no_copying t5 gpt bertsum)
bert=sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2

mkdir -p "$out"
[[ -e $out/words.json ]] || t5x-ru vocab train "${data[@]}" --kind word --size 1500 --out "$out/words.json"
[[ -e $out/pieces.model ]] || t5x-ru vocab train "${data[@]}" --size 4000 --out "$out/pieces.model"

# About the first 40 words of each text.
words=(--gin_file models/pointer_generator.gin --vocab "$out/words.json" --steps 5000
  --gin.Architecture.embed_dim=64 --gin.Architecture.hidden_dim=128 --gin.DROPOUT_RATE=0.3
  "--gin.TASK_FEATURE_LENGTHS={'inputs': 48, 'targets': 24}" --gin.BATCH_SIZE=16 --gin.EVAL_PERIOD=500)
pieces=("--gin.TASK_FEATURE_LENGTHS={'inputs': 80, 'targets': 48}" --gin.BATCH_SIZE=8)

for run in "${@:-${every[@]}}"; do
  case $run in
    pointer) model=("${words[@]}") ;;
    no_coverage) model=("${words[@]}" --gin.Architecture.coverage=False) ;;
    no_copying) model=("${words[@]}" --gin.Architecture.copying=False) ;;
    t5) model=(--gin_file models/t5_tiny.gin --vocab "$out/pieces.model" "${pieces[@]}" --steps 2500) ;;
    gpt) model=(--gin_file models/gpt2_tiny.gin --vocab "$out/pieces.model" "${pieces[@]}" --steps 2500) ;;
    bertsum)
      [[ -e $out/bert ]] || t5x-ru vocab trim --model $bert "${data[@]}" --size 8000 --out "$out/bert"
      model=(--init "$out/bert" --gin.Architecture.decoder_layers=2 --steps 600 --gin.EVAL_PERIOD=600
        "--gin.TASK_FEATURE_LENGTHS={'inputs': 64, 'targets': 32}" --gin.BATCH_SIZE=8 --gin.NUM_MICROBATCHES=1) ;;
    *) echo "There is no run $run; choose from ${every[*]}." >&2 && exit 2 ;;
  esac
  TIMEFORMAT="$run took %U + %S seconds of CPU time."
  time t5x-ru finetune "${model[@]}" "${data[@]}" --out "$out/$run" --gin.EVAL_EXAMPLES=250
done
(($#)) || t5x-ru evaluate --model "${every[@]/#/$out/}" --baseline lead1 lead3 oracle "${data[@]}"
