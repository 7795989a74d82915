#!/usr/bin/env bash
# Checks wrangler.toml, then hands every argument to `wrangler deploy`. Run it through setup.sh.
set -euo pipefail

bash scripts/build.sh
node cli/bawaba.js check --deploy "$@"
exec wrangler deploy "$@"
