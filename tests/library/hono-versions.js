// The current Hono, the last of major version 4, and the oldest in the peer range. Each caches bodies differently.
import { Hono } from "hono";
import { validator } from "hono/validator";
import { Hono as Hono4 } from "hono-4";
import { validator as validator4 } from "hono-4/validator";
import { Hono as OldestHono } from "hono-4.0";
import { validator as oldestValidator } from "hono-4.0/validator";

export const HONO_VERSIONS = {
  hono: { Hono, validator },
  "hono-4": { Hono: Hono4, validator: validator4 },
  "hono-4.0": { Hono: OldestHono, validator: oldestValidator },
};
