// Powertools idempotency over a Durable Object, for the peers.
import { DurableObject } from "cloudflare:workers";
import {
  IdempotencyConfig,
  IdempotencyItemAlreadyExistsError,
  IdempotencyItemNotFoundError,
} from "@aws-lambda-powertools/idempotency";
import { BasePersistenceLayer, IdempotencyRecord } from "@aws-lambda-powertools/idempotency/persistence";

export class Records extends DurableObject {
  claim(record) {
    const existing = this.read(record.idempotencyKey);
    const now = Date.now();
    const abandoned = existing?.status === "INPROGRESS" && existing.inProgressExpiryTimestamp < now;
    if (existing && existing.expiryTimestamp * 1000 > now && !abandoned) return existing;
    this.write(record);
  }
  read(key) {
    return this.ctx.storage.kv.get(key);
  }
  write(record) {
    this.ctx.storage.kv.put(record.idempotencyKey, record);
  }
  drop(key) {
    this.ctx.storage.kv.delete(key);
  }
}

const toPlainRecord = (record) => ({ ...record, status: record.getStatus() });

export class Persistence extends BasePersistenceLayer {
  constructor(stub) {
    super();
    this.stub = stub;
  }
  async _putRecord(record) {
    const existing = await this.stub.claim(toPlainRecord(record));
    if (existing) throw new IdempotencyItemAlreadyExistsError("held", new IdempotencyRecord(existing));
  }
  async _getRecord(key) {
    const existing = await this.stub.read(key);
    if (!existing) throw new IdempotencyItemNotFoundError();
    return new IdempotencyRecord(existing);
  }
  async _updateRecord(record) {
    await this.stub.write(toPlainRecord(record));
  }
  async _deleteRecord(record) {
    await this.stub.drop(record.idempotencyKey);
  }
}

export const config = new IdempotencyConfig({
  eventKeyJmesPath: "[keyId, key]",
  payloadValidationJmesPath: "[method, path, body]",
  expiresAfterSeconds: 86_400,
  hashFunction: "sha256",
  lambdaContext: { getRemainingTimeInMillis: () => 100_000 },
  responseHook: (response) => ({ ...response, replay: true }),
});
