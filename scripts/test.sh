#!/usr/bin/env bash
# Every check, quickest first. Run it through setup.sh.
set -euo pipefail
step() { printf '\n== %s\n' "$*"; "$@"; }
wasm=(--target wasm32-unknown-unknown)

step cargo fmt --check
step biome ci --error-on-warnings
step cargo clippy --locked --all-targets -- -D warnings
step cargo clippy --locked --lib --profile test "${wasm[@]}" -- -D warnings
step bash scripts/build.sh
for project in src/cloudflare src/console cli; do step tsc --project $project; done
step cargo test --locked
CARGO_TARGET_WASM32_UNKNOWN_UNKNOWN_RUNNER=wasm-bindgen-test-runner step cargo test --locked --lib "${wasm[@]}"
step bash scripts/browser.sh
step node --test --test-concurrency=2 --test-timeout=300000 tests/*/*.test.js
