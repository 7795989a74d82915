#!/usr/bin/env bash
# The simulation and the kill test, for longer. Run it through setup.sh.
set -euo pipefail

bash scripts/build.sh
SEEDS=${SEEDS:-0..7000} cargo test --locked --test simulation the_contract -- --nocapture
KILLS=${KILLS:-200} node --test --test-name-pattern='^killed' tests/resilience/kill.test.js
