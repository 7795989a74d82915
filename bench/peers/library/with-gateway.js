import { withGateway } from "bawaba";
import { createApp, identify, policy } from "./app.js";

export { Install, Store } from "bawaba";
export default withGateway(createApp(), { policy, identify });
