// The part of Cloudflare's Vitest integration that testing.js uses.
declare module "cloudflare:test" {
  export function runInDurableObject<Result>(
    stub: DurableObjectStub,
    callback: (instance: unknown, state: DurableObjectState) => Promise<Result>,
  ): Promise<Result>;
}
