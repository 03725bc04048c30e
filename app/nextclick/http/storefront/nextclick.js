// nextclick's storefront script. Until the page gives consent, it reads, stores and sends nothing.
(() => {
  "use strict";
  const script = document.currentScript;
  const options = script.dataset;
  const queuedCommands = window.nextclick ?? [];
  if (!Array.isArray(queuedCommands)) return; // loaded twice

  const COOKIE = "nextclick_visitor";
  const STORAGE_KEY = "nextclick";
  const TIMEOUT_MS = 10000;
  const RENEWAL_MS = 180 * 86400000;
  const ATTRIBUTION_MS = 30 * 60000;
  const MAX_STORED_CLICKS = 20;
  const STYLE = `
    :where(.nextclick-list) { display: grid; grid-template-columns: repeat(auto-fill, minmax(9rem, 1fr));
      gap: 1rem; margin: 0; padding: 0; list-style: none }
    :where(.nextclick-item a) { display: grid; gap: 0.25rem; color: inherit; text-decoration: none }
    :where(.nextclick-image) { width: 100%; aspect-ratio: 1; object-fit: contain }
    :where(.nextclick-price) { font-weight: bold }`;

  let hasConsent = false;
  let userToken = options.user;
  let isPageViewSent = false;
  let visitorPromise = null;
  // Lists wait for this promise, so that they reflect the events before them.
  let sentEvents = Promise.resolve();
  const visitorCallbacks = [];
  const lists = new WeakMap(); // element -> { id, observer }

  const logError = (error) => hasConsent && console.warn("nextclick:", error.message);
  const getTokenId = (token) => token?.split(".").slice(0, -2).join(".") ?? "";

  // Storage throws where the browser blocks it.
  function updateStorage(update) {
    try {
      const state = JSON.parse(localStorage.getItem(STORAGE_KEY)) ?? {};
      const result = update(state);
      localStorage.setItem(STORAGE_KEY, JSON.stringify(state));
      return result;
    } catch {}
  }

  const readCookie = () => document.cookie.match(`(?:^|; )${COOKIE}=([^;]+)`)?.[1];

  function writeCookie(token) {
    const domain = options.cookieDomain ? `; domain=${options.cookieDomain}` : "";
    const secure = location.protocol === "https:" ? "; secure" : "";
    document.cookie = `${COOKIE}=${token}; max-age=${token ? 31536000 : 0}; path=/; samesite=lax${domain}${secure}`;
  }

  function forgetVisitor() {
    visitorPromise = null;
    writeCookie("");
    try {
      localStorage.removeItem(STORAGE_KEY);
    } catch {}
  }

  async function postJson(path, body) {
    if (!hasConsent) throw new Error("no consent");
    // A text/plain body needs no preflight request, and keepalive lets it outlive the page.
    const response = await fetch(new URL(path, script.src), {
      method: "POST",
      body: JSON.stringify(body),
      credentials: "omit",
      keepalive: true,
      signal: AbortSignal.timeout(TIMEOUT_MS),
    });
    const result = await response.json();
    if (!hasConsent) throw new Error("no consent");
    if (!response.ok) throw Object.assign(new Error(result.error), { status: response.status });
    return result;
  }

  function getVisitorToken(mustRenew) {
    const loadToken = async () => {
      let token = readCookie();
      if (mustRenew || !(token?.split(".").at(-2) * 1000 > Date.now() + RENEWAL_MS))
        token = (await postJson("visitors", { visitor: token?.slice(0, 200) })).visitor;
      writeCookie(token);
      for (const callback of visitorCallbacks) setTimeout(callback, 0, token);
      return token;
    };
    if (mustRenew || !visitorPromise) {
      visitorPromise = loadToken();
      visitorPromise.catch(() => (visitorPromise = null));
    }
    return visitorPromise;
  }

  // Replaces a rejected visitor token, and continues anonymously after a rejected user token.
  async function postAsVisitor(path, body, retries = 2) {
    const promise = getVisitorToken();
    try {
      return await postJson(path, { ...body, visitor: await promise, user: userToken || undefined });
    } catch (error) {
      const field = error.status === 403 && error.message.split(":")[0];
      if (!retries || !["visitor", "user"].includes(field)) throw error;
      logError(error);
      if (field === "user") userToken = undefined;
      else if (promise === visitorPromise) getVisitorToken(true);
      return postAsVisitor(path, body, retries - 1);
    }
  }

  function sendEvent(event) {
    if (!hasConsent) return;
    const sent = postAsVisitor("events", { events: [event] }).catch(logError);
    sentEvents = sentEvents.then(() => sent);
  }

  // Returns the id of the list in which the visitor recently clicked this item, or a link to this page.
  const findRecommendationId = (type, itemId) =>
    updateStorage(({ clicks = [] }) => {
      const click = clicks.findLast(({ item, url }) => item === itemId || (type === "view" && url === location.href));
      if (!click || Date.now() - click.time > ATTRIBUTION_MS || click[type]) return undefined;
      Object.assign(click, { item: itemId, [type]: true });
      return click.id;
    });

  function sendItemEvent(type, id) {
    if (!hasConsent || id == null || id === "") return;
    const itemId = String(id);
    const recommendationId = type === "cart_remove" ? undefined : findRecommendationId(type, itemId);
    sendEvent({ type, item_id: itemId, recommendation_id: recommendationId });
  }

  function getSafeUrl(text) {
    const url = text && URL.canParse(text, location.href) && new URL(text, location.href);
    return url && ["http:", "https:"].includes(url.protocol) ? url.href : null;
  }

  function createElement(tag, className, properties, ...children) {
    const element = Object.assign(document.createElement(tag), { className: `nextclick-${className}` }, properties);
    element.append(...children.filter(Boolean));
    return element;
  }

  function formatPrice(price) {
    if (!options.currency || isNaN(price)) return String(price);
    const locale = document.documentElement.lang || undefined;
    return new Intl.NumberFormat(locale, { style: "currency", currency: options.currency }).format(price);
  }

  function renderItem({ item_id: id, fields }) {
    const href = getSafeUrl(fields.url ?? options.itemUrl?.replace("{id}", encodeURIComponent(id)));
    const src = getSafeUrl([fields.image_url].flat()[0]);
    const link = createElement(
      "a",
      "link",
      href && { href },
      src && createElement("img", "image", { alt: "", loading: "lazy", src }),
      createElement("span", "title", null, String(fields.title ?? id)),
      fields.price != null && createElement("span", "price", null, formatPrice(fields.price)),
    );
    const item = createElement("li", "item", null, link);
    item.dataset.nextclickItem = id;
    return item;
  }

  async function loadList(element) {
    lists.get(element)?.observer?.disconnect();
    const list = { id: lists.get(element)?.id };
    lists.set(element, list);
    await sentEvents;
    const { nextclick: placement, items = "", offset = 0 } = element.dataset;
    const itemIds = items.startsWith("[") ? JSON.parse(items).map(String) : items.split(",").filter(Boolean);
    const response = await postAsVisitor("recommendations", { placement, items: itemIds, offset: Number(offset) });
    if (lists.get(element) !== list || !response.items.length) return;
    list.id = response.id;
    const event = new CustomEvent("nextclick:render", { detail: response, bubbles: true, cancelable: true });
    if (element.dispatchEvent(event))
      element.replaceChildren(createElement("ul", "list", null, ...response.items.map(renderItem)));
    element.hidden = false;
    list.observer = new IntersectionObserver((entries) => {
      if (!entries.some((entry) => entry.isIntersecting)) return;
      list.observer.disconnect();
      sendEvent({ type: "impression", recommendation_id: list.id });
    });
    list.observer.observe(element);
  }

  function refreshLists() {
    if (!hasConsent) return;
    if (document.readyState === "loading") return addEventListener("DOMContentLoaded", refreshLists, { once: true });
    for (const element of document.querySelectorAll("[data-nextclick]")) loadList(element).catch(logError);
  }

  // After a logout or a change of user, the old anonymous id would still lead to the previous user's history.
  function syncUser() {
    if (!hasConsent || userToken === undefined) return;
    const userId = getTokenId(userToken);
    if (updateStorage(({ user }) => user && user !== userId)) forgetVisitor();
    updateStorage((state) => (state.user = userId));
  }

  function handleClick({ type, target }) {
    if (!hasConsent || !target.closest) return;
    const item = target.closest("[data-nextclick-item]");
    const id = item && lists.get(item.closest("[data-nextclick]"))?.id;
    if (id) {
      const click = { item: item.dataset.nextclickItem, url: target.closest("a")?.href, id, time: Date.now() };
      updateStorage((state) => (state.clicks = [...(state.clicks ?? []), click].slice(-MAX_STORED_CLICKS)));
    }
    if (type !== "click") return;
    sendItemEvent("cart", target.closest("[data-nextclick-cart]")?.dataset.nextclickCart);
    sendItemEvent("cart_remove", target.closest("[data-nextclick-cart-remove]")?.dataset.nextclickCartRemove);
  }

  const commands = {
    consent(isGiven = true) {
      const hadConsent = hasConsent;
      hasConsent = Boolean(isGiven);
      if (!hasConsent) return forgetVisitor();
      if (hadConsent) return;
      syncUser();
      getVisitorToken().catch(logError);
      if (!isPageViewSent) sendItemEvent("view", options.item);
      isPageViewSent = true;
      refreshLists();
      const sheet = new CSSStyleSheet();
      sheet.replaceSync(STYLE);
      document.adoptedStyleSheets = [...document.adoptedStyleSheets, sheet];
    },
    user(token) {
      userToken = token ?? "";
      syncUser();
    },
    visitor(callback) {
      visitorCallbacks.push(callback);
      if (hasConsent && visitorPromise && readCookie()) callback(readCookie());
    },
    view: (id) => sendItemEvent("view", id),
    cart: (id) => sendItemEvent("cart", id),
    cart_remove: (id) => sendItemEvent("cart_remove", id),
    refresh: refreshLists,
  };

  function runCommands(...commandList) {
    for (const command of commandList) {
      try {
        commands[command[0]](...command.slice(1));
      } catch (error) {
        console.warn(`nextclick: the command ${JSON.stringify(command)} failed:`, error.message);
      }
    }
  }

  // The context menu can open a link in a new tab without a click event.
  for (const type of ["click", "auxclick", "contextmenu"]) addEventListener(type, handleClick, true);
  window.nextclick = { push: runCommands };
  runCommands(...("consent" in options && options.consent !== "false" ? [["consent"]] : []), ...queuedCommands);
})();
