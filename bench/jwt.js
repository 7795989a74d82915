// Issues RS256 tokens, whose key set the origin serves.
import { randomUUID } from "node:crypto";
import { exportJWK, generateKeyPair, SignJWT } from "jose";

const HEADER = { alg: "RS256", kid: "bench" };
const [ISSUER, AUDIENCE] = ["https://auth.example.com/", "api"];
const { publicKey, privateKey } = await generateKeyPair(HEADER.alg);

export const JWKS_PATH = "/jwks.json";
export const KEY_SET = { keys: [{ ...(await exportJWK(publicKey)), ...HEADER }] };

/**
 * The policy's `identity.jwt`.
 * @param {string} origin
 */
export const getJwtSettings = (origin) => ({
  jwks_url: origin + JWKS_PATH,
  issuer: ISSUER,
  audience: AUDIENCE,
  store_id: "store",
  install_id: "sub",
  plan: "plan",
});

/**
 * A unique JWT for the caller that `token` identifies.
 * @param {string} token `store.install`
 */
export const signJwt = (token) =>
  new SignJWT({ iss: ISSUER, aud: AUDIENCE, sub: token, store: token.split(".")[0], plan: "enterprise" })
    .setProtectedHeader(HEADER)
    .setJti(randomUUID())
    .setExpirationTime("1h")
    .sign(privateKey);
