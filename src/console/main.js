// Signs in, and shows the view that the URL names.

import { ApiError, callApi, checkHealth, hasStatus, setAdminToken } from "./api.js";
import { renderAuditView } from "./audit.js";
import {
  createElement,
  createForm,
  createInput,
  patchChildren,
  renderActions,
  renderButton,
  renderCard,
  renderField,
  renderHeading,
  renderNote,
  renderNotice,
  renderSubmit,
  renderText,
} from "./dom.js";
import { renderOverview } from "./overview.js";
import { parseSubjectUrl } from "./routes.js";
import { renderSubjectView } from "./store.js";
import { copyTokenToHistory, loadToken, saveToken } from "./token.js";
import { renderUsageView } from "./usage.js";

/** @import { Child, Session, View } from "./types.js" */

const TOP_LEVEL_VIEWS = [
  { href: "#/", label: "Overview", render: renderOverview },
  { href: "#/audit", label: "Audit log", render: renderAuditView },
  { href: "#/usage", label: "Usage", render: renderUsageView },
];
const NOTIFICATION_DURATION = 8000;

const [pageHeader, pageMain] = document.querySelectorAll("header, main");
/** @type {View | undefined} Undefined while signed out. */
let currentView;
let viewController = new AbortController();

/**
 * Each view gets new elements, so a late response can only reach elements that have left the page.
 * @type {(header: Child[], content: Child[]) => void}
 */
function replacePage(header, content) {
  pageHeader.replaceChildren(createElement("div", {}, createElement("b", {}, "Bawaba"), ...header));
  pageMain.replaceChildren(createElement("div", "stack", ...content));
  document.title = `${pageMain.querySelector("h1")?.textContent} · Bawaba`;
  scrollTo(0, 0);
}

/** @type {(session: Session, hash: string) => Child[]} */
function renderNavigation({ name, access }, hash) {
  const links = TOP_LEVEL_VIEWS.map(({ href, label }) =>
    createElement("a", { href, ariaCurrent: href === hash ? "page" : null }, label),
  );
  const identity = renderNote(renderText(name), access === "read" && " (read-only)", " · times in UTC");
  return [createElement("nav", {}, ...links), renderActions(identity, renderButton("Sign out", signOut))];
}

/** @type {(view: View, hash: string) => Child[]} */
function renderRoute(view, hash) {
  const subject = parseSubjectUrl(hash);
  if (subject) return renderSubjectView(view, subject);
  const render = TOP_LEVEL_VIEWS.find(({ href }) => href === hash)?.render;
  return render?.(view) ?? [renderHeading(["Not found"]), renderNotice("error", "The console has no such page.")];
}

/** @param {Session} session */
function showView(session) {
  viewController.abort();
  viewController = new AbortController();
  copyTokenToHistory();
  const notification = createElement("div", { className: "notification", role: "status" });
  let timer = 0;
  currentView = {
    session,
    signal: viewController.signal,
    refreshers: [],
    notify(message, isError) {
      clearTimeout(timer);
      patchChildren(notification, [createElement("p", isError ? "notice error" : "notice", message)]);
      if (!isError) timer = setTimeout(() => notification.replaceChildren(), NOTIFICATION_DURATION);
    },
  };
  const hash = location.hash || "#/";
  replacePage(renderNavigation(session, hash), [...renderRoute(currentView, hash), notification]);
  pageMain.querySelector("h1")?.focus();
}

/** @param {string} token */
async function signIn(token) {
  if (!/^[ -~]+$/.test(token)) throw new Error("Enter an admin token. It has only ASCII characters.");
  setAdminToken(token);
  try {
    const session = await callApi(["session"]);
    saveToken(token);
    showView(session);
  } catch (error) {
    if (!(error instanceof ApiError) || error.status < 500) throw error;
    // With an invalid policy, only the health check responds, and it names the field.
    const { problems } = await checkHealth();
    throw new Error(problems[0] ?? error.message);
  }
}

/** @param {string} [token] prefills the form */
function showSignIn(token = "") {
  const input = createInput("token", { type: "password", value: token });
  const form = createForm((values) => signIn(values.token), renderField("Admin token", input), renderSubmit("Sign in"));
  replacePage(
    [],
    [createElement("div", "stack narrow", renderHeading(["Console"]), renderCard("Sign in", null, form))],
  );
  input.focus();
  return form;
}

function signOut() {
  viewController.abort();
  currentView = undefined;
  setAdminToken("");
  saveToken("");
  showSignIn();
}

async function resumeSession() {
  const token = loadToken();
  if (!token) return showSignIn();
  try {
    await signIn(token);
  } catch (error) {
    if (hasStatus(error, 401)) signOut();
    else showSignIn(token).requestSubmit();
  }
}

addEventListener("hashchange", () => currentView && showView(currentView.session));
resumeSession();
