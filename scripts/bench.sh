#!/usr/bin/env bash
# Builds the Worker and those that it is compared with, then times them. Run it through setup.sh.
set -euo pipefail

bash scripts/build.sh
npm ci --prefix bench/peers --ignore-scripts --silent
esbuild bench/{metered,peers/hono-stack,peers/passthrough}.js --outdir=target/peers '--entry-names=[name]' \
  --bundle --format=esm --log-level=warning --conditions=workerd,worker '--external:cloudflare:*' '--external:node:*'
exec node bench/run.js "$@"
