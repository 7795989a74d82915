#!/usr/bin/env bash
# Builds the Worker and serves it on localhost. Run it through setup.sh.
set -euo pipefail

bash scripts/build.sh
exec node demo/start.js
