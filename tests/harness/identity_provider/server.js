// A certified OpenID provider for the sign-in tests. Usage: node server.js PORT CONFIGURATION_FILE
// The file is read at each request, so that a test can change a person's claims.

import { generateKeyPairSync } from "node:crypto";
import { readFileSync } from "node:fs";
import { text } from "node:stream/consumers";
import Provider from "oidc-provider";

const [port, configurationPath] = process.argv.slice(2);
const readConfiguration = () => JSON.parse(readFileSync(configurationPath, "utf8"));
const { privateKey } = generateKeyPairSync("rsa", { modulusLength: 2048 }); // so each start rotates the signing key

const provider = new Provider(`http://localhost:${port}`, {
  clients: [readConfiguration().client],
  jwks: { keys: [privateKey.export({ format: "jwk" })] },
  claims: { profile: ["name", "preferred_username", "roles"], email: ["email"] },
  conformIdTokenClaims: false,
  pkce: { required: () => true },
  features: { devInteractions: { enabled: false } }, // their pages load a font from the internet
  findAccount: (_, accountId) => ({
    accountId,
    claims: (use) => ({ sub: accountId, ...readConfiguration().accounts[accountId][use] }),
  }),
});

provider.use(async (context, next) => {
  if (!context.path.startsWith("/interaction/")) return next();
  const { params } = await provider.interactionDetails(context.req, context.res);
  if (context.method === "GET") {
    context.body = '<!doctype html><form method="post"><label>User name <input name="account"></label></form>';
    return;
  }
  const accountId = new URLSearchParams(await text(context.req)).get("account");
  let result = { error: "access_denied", error_description: "The user is not assigned to this application." };
  if (accountId in readConfiguration().accounts) {
    const grant = new provider.Grant({ accountId, clientId: params.client_id });
    grant.addOIDCScope(params.scope);
    result = { login: { accountId }, consent: { grantId: await grant.save() } };
  }
  context.status = 303;
  context.redirect(await provider.interactionResult(context.req, context.res, result));
});

provider.listen(port, "127.0.0.1", () => console.log("listening"));
