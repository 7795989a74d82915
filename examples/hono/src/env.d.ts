declare namespace Cloudflare {
  interface Env {
    NOTEBOOK: DurableObjectNamespace<import("./notebook").Notebook>;
    /** Signs the API keys. */
    SIGNING_SECRET: string;
  }
  interface GlobalProps {
    mainModule: typeof import("./index");
  }
}
