// Authentication state and the sign-in page.
import { useEffect, useState } from "preact/hooks";
import { TOKEN_STORAGE_KEY, requestJson } from "./api.js";
import { useAction, useEvent } from "./hooks.js";
import { ErrorAlert } from "./components.jsx";

export function useSession(code) {
  const [session, setSession] = useState(null);
  async function signIn(token) {
    const user = await requestJson("console/me", undefined, { token });
    if (token) localStorage.setItem(TOKEN_STORAGE_KEY, token);
    setSession({ user });
  }
  const restoreSession = (cause) =>
    signIn(localStorage.getItem(TOKEN_STORAGE_KEY)).catch((error) =>
      setSession({ error: cause ?? (localStorage.getItem(TOKEN_STORAGE_KEY) || !error.status ? error : undefined) }),
    );
  useEffect(() => {
    if (!code) return void (session || restoreSession());
    requestJson("console/sign-in", { code }, { token: "" })
      .then(({ token }) => signIn(token))
      .catch(restoreSession)
      .then(() => location.replace("#/"));
  }, [code]);
  useEvent("unauthorized", ({ detail }) => session?.user && setSession({ error: detail }));
  useEvent("storage", ({ key }) => key === TOKEN_STORAGE_KEY && restoreSession());
  const signOut = () => (localStorage.removeItem(TOKEN_STORAGE_KEY), setSession({}));
  return session && { ...session, signIn, signOut };
}

export function SignIn({ session }) {
  const { runAction, error } = useAction();
  useEffect(() => void (document.title = "Sign in · Depute"), []);
  function submitToken(event) {
    event.preventDefault();
    const token = event.target.elements.token.value.trim().replace(/^Bearer\s+/i, "");
    runAction(() =>
      /^[!-~]+$/.test(token)
        ? session.signIn(token)
        : Promise.reject(new Error("The token contains whitespace or a non-ASCII character. Copy it again.")),
    );
  }
  return (
    <main class="sign-in">
      <form class="panel stack" onSubmit={submitToken}>
        <div class="row">
          <img src="console/static/icon.svg" alt="" width="28" height="28" />
          <h1>Sign in to Depute</h1>
        </div>
        <p class="muted">
          Open the link that <code>depute up</code> printed, or paste a token from{" "}
          <code>depute token NAME --approver</code>.
        </p>
        <div class="field">
          <label for="token">Token</label>
          <input id="token" type="password" required autofocus autocomplete="off" />
        </div>
        <ErrorAlert error={error ?? session.error} />
        <button class="primary">Sign in</button>
      </form>
    </main>
  );
}
