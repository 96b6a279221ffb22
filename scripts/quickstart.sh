#!/usr/bin/env bash
# Trains a vocabulary, pretrains and fine-tunes a tiny summarizer, shows and scores its summaries, and exports it.
#
#   scripts/quickstart.sh                  on synthetic news briefs
#   scripts/quickstart.sh PATH [FLAGS]     on your data; FLAGS are --source-field, --target-field, --encoding
#
# STEPS=N trains for longer, and OUT=DIR chooses the folder.
set -euo pipefail
if [[ ${1:-} == -* ]]; then
  sed -n '2,7s/^# \?//p' "$0"
  [[ $1 == -h || $1 == --help ]] && exit 0 || exit 2
fi
root=$(cd "$(dirname "$0")/.." && pwd)
"$root/scripts/setup.sh"
PATH=$root/.venv/bin:$PATH

out=${OUT:-runs/quickstart}
if [[ -z ${OUT:-} ]]; then
  for ((number = 2; ; number++)); do [[ -e $out ]] || break; out=runs/quickstart-$number; done
fi
steps=${STEPS:-600}
heading() { printf '\n== %s\n' "$1"; }

if (($#)); then
  data=$1 fields=("${@:2}") size=2000
  heading "Data"
  t5x-ru data split --data "$data" --held-out 100 --out "$out/data" ${fields[@]+"${fields[@]}"}
  fields+=(--encoding utf-8)
  caveat="A tiny model after a few minutes only shows that the steps work on your data. For quality, use --init."
else
  fields=(--encoding utf-8) size=740
  heading "Data: synthetic news briefs, filled in from templates"
  t5x-ru data synthetic --out "$out/data"
  caveat="These briefs are synthetic and easy: the scores show that training works, not how good a summarizer is."
fi
source=(--data "$out/data" "${fields[@]}")

heading "Vocabulary"
t5x-ru vocab train "${source[@]}" --size "$size" --out "$out/vocab.model"

heading "Pretraining: the model learns to write sentences taken out of the articles"
t5x-ru pretrain "${source[@]}" --gin_file runs/quickstart.gin --gin_file objectives/gap_sentences.gin \
  --vocab "$out/vocab.model" --steps $(((steps + 3) / 4)) --out "$out/pretrained"

heading "Fine-tuning on the summaries"
t5x-ru finetune "${source[@]}" --gin_file runs/quickstart.gin --init "$out/pretrained" \
  --steps "$steps" --out "$out/run"

heading "Summaries of test articles, which the model has not seen"
t5x-ru summarize --model "$out/run" "$out/data/test.jsonl" "${fields[@]}" >"$out/predictions.jsonl"
python "$root/scripts/quickstart_report.py" "$out" "${fields[@]}"
echo "$caveat"

heading "Export"
t5x-ru export "$out/run" "$out/export"
