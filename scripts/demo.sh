#!/usr/bin/env bash
# Sets up and runs the demo. Arguments go to `endoshot demo`.
set -euo pipefail
checkout=$(dirname "$0")/..
"$checkout/scripts/setup.sh"
exec "$checkout/.venv/bin/endoshot" demo "$@"
