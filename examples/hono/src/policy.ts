import type { Policy } from "bawaba";

export default {
  passthrough: ["GET /health"],
  limits: {
    plans: { free: { requests: 10 }, pro: { requests: 600 } },
  },
  idempotency: { required: ["POST"], at_most_once: true },
} satisfies Policy;
