#!/usr/bin/env bash
# Creates .venv from the pinned versions: scripts/setup.sh [runtime|test]. Quick when nothing changed.
set -euo pipefail
cd "$(dirname "$0")/.."
pins=requirements/${1:-runtime}.txt
stamp=.venv/installed-${1:-runtime}

wanted=$(pwd; cat requirements/*.txt setup.py | cksum)
if [[ -f $stamp && $(<"$stamp") == "$wanted" ]]; then exit 0; fi

if [[ ! -x .venv/bin/pip ]]; then
  supported='import sys; sys.exit(sys.version_info[:2] not in [(3, 11), (3, 12)])'
  for python in ${PYTHON:-python3 python3.12 python3.11} ""; do
    if [[ -z $python ]]; then
      echo "t5x_ru needs Python 3.11 or 3.12; install one, or set PYTHON to its path." >&2
      exit 2
    fi
    if "$python" -c "$supported" 2>/dev/null; then break; fi
  done
  "$python" -m venv .venv
fi

echo "Installing $pins into .venv; the first time takes a few minutes." >&2
.venv/bin/python -m pip install --quiet --requirement "$pins" >&2
.venv/bin/python -m pip install --quiet --no-deps --no-build-isolation --editable . >&2
echo "$wanted" >"$stamp"
