import { gateway } from "bawaba/hono";
import { createApp, identify, policy } from "./app.js";

export { Install, Store } from "bawaba";
export default createApp(gateway({ policy, identify }));
