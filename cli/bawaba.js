#!/usr/bin/env node
// The `bawaba` executable.
import { runCli } from "./commands.js";

process.exitCode = runCli(process.argv.slice(2), console);
