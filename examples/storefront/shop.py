"""A small shop whose pages show recommendations. It needs only the standard library.

    nextclick serve --state example-shop --config examples/storefront/shop.toml &
    python examples/storefront/shop.py

Then open http://localhost:8080. The shop reads NEXTCLICK_TOKEN, and offers a login if
NEXTCLICK_STOREFRONT_SECRET is set.
"""

import argparse
import hmac
import json
import os
import secrets
import sys
import time
from html import escape
from http.cookies import SimpleCookie
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from string import Template
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

PAGE = Template(Path(__file__).with_name("page.html").read_text(encoding="utf-8"))
TOKEN, SECRET = os.environ.get("NEXTCLICK_TOKEN", ""), os.environ.get("NEXTCLICK_STOREFRONT_SECRET", "")
PRICES = {
    "Camping": {"Tent": 129, "Sleeping bag": 59, "Gas stove": 34.5, "Lantern": 19.9},
    "Kitchen": {"Teapot": 24, "Mug": 8.5, "Tea towel": 6, "Cake stand": 21},
    "Garden": {"Trowel": 9.9, "Watering can": 17, "Gloves": 7.5, "Seed box": 12},
    "Desk": {"Notebook": 5.5, "Fountain pen": 28, "Desk lamp": 45, "Alarm clock": 16},
}
PRODUCTS = {
    (item_id := title.lower().replace(" ", "-")): {
        "title": title,
        "category": category,
        "price": price,
        "url": f"/products/{item_id}",
    }
    for category, prices in PRICES.items()
    for title, price in prices.items()
}


def post_to_nextclick(url: str, body: object) -> dict:
    request = Request(url, json.dumps(body).encode(), {"authorization": f"Bearer {TOKEN}"})
    with build_opener(ProxyHandler({})).open(request, timeout=30) as response:
        return json.load(response)


def sign_user_id(user_id: str) -> str:
    message = f"{user_id}.{int(time.time()) + 86_400}"
    return f"{message}.{hmac.digest(SECRET.encode(), message.encode(), 'sha256').hex()}"


def send_order(url: str, item_ids: list[str], visitor_token: str | None, user_id: str | None) -> None:
    order_id = secrets.token_hex(8)
    try:
        # The browser controls the cookie, so nextclick verifies it first.
        visitor_id = post_to_nextclick(f"{url}/storefront/verify", {"visitor": visitor_token})["visitor_id"]
    except HTTPError as error:
        if error.code != 422:
            raise
        # The buyer gave no consent, so the order counts without a link to them.
        visitor_id, user_id = f"order-{order_id}", None
    order = {
        "type": "purchase",
        "order_id": order_id,
        "currency": "EUR",
        "timestamp": int(time.time() * 1000),
    }
    order |= {"visitor_id": visitor_id, "user_id": user_id}
    lines = [order | {"item_id": item_id, "revenue": PRODUCTS[item_id]["price"]} for item_id in item_ids]
    post_to_nextclick(f"{url}/clicks", lines)


def render_button(action: str, label: str, attributes: str = "") -> str:
    return f'<form method="post" action="{action}"><button {attributes}>{label}</button></form>'


def render_link(item_id: str) -> str:
    return f'<a href="{PRODUCTS[item_id]["url"]}">{escape(PRODUCTS[item_id]["title"])}</a>'


class ShopHandler(BaseHTTPRequestHandler):
    nextclick_url = ""

    def do_GET(self) -> None:
        cart, item_id = self.get_cart(), self.path.removeprefix("/products/")
        if item_id in PRODUCTS:
            product = PRODUCTS[item_id]
            button = render_button(f"/add/{item_id}", "Add to cart", f'data-nextclick-cart="{item_id}"')
            self.send_page(product["title"], f"<p>€{product['price']:.2f}</p>{button}", "product", [item_id])
        elif self.path == "/cart":
            rows = "".join(
                f"<li>{render_link(item_id)}"
                + render_button(f"/remove/{item_id}", "Remove", f'data-nextclick-cart-remove="{item_id}"')
                for item_id in cart
            )
            content = (
                f'<ul id="cart">{rows}</ul>{render_button("/checkout", "Buy")}' if cart else "It is empty."
            )
            self.send_page("Your cart", content, "cart", cart)
        elif self.path in ("/", "/thanks"):
            content = f'<nav id="products">{"".join(map(render_link, PRODUCTS))}</nav>'
            self.send_page("All products" if self.path == "/" else "Thank you", content, "home", [])
        else:
            self.send_error(404)

    def do_POST(self) -> None:
        action, _, item_id = self.path[1:].partition("/")
        cart = [other for other in self.get_cart() if other != item_id]
        if action in ("login", "logout"):
            self.send_redirect("/", "user", "ann" if action == "login" else "")
        elif action == "checkout":
            try:
                send_order(self.nextclick_url, cart, self.get_cookie("nextclick_visitor"), self.get_user_id())
            except OSError as error:
                print(f"The order was not sent to nextclick: {error}", file=sys.stderr)
            self.send_redirect("/thanks", "cart", "")
        else:
            self.send_redirect("/cart", "cart", ".".join([*cart, item_id] if action == "add" else cart))

    def get_cookie(self, name: str) -> str | None:
        cookie = SimpleCookie(self.headers.get("cookie", "")).get(name)
        return cookie.value if cookie else None

    def get_cart(self) -> list[str]:
        return [item_id for item_id in (self.get_cookie("cart") or "").split(".") if item_id in PRODUCTS]

    def get_user_id(self) -> str | None:
        # A real shop authenticates its users. This one has a single account without a password.
        return "ann" if SECRET and self.get_cookie("user") else None

    def send_page(self, title: str, content: str, placement: str, item_ids: list[str]) -> None:
        user_id = self.get_user_id()
        account = render_button("/logout", "Log out") if user_id else render_button("/login", "Log in")
        page = PAGE.substitute(
            title=escape(title),
            content=content,
            account=account if SECRET else "",
            nextclick_url=escape(self.nextclick_url),
            placement=placement,
            item_ids=",".join(item_ids),
            viewed_item_id=item_ids[0] if placement == "product" else "",
            user_token=sign_user_id(user_id) if user_id else "",
        )
        self.send_response(200)
        self.send_header("content-type", "text/html; charset=utf-8")
        self.end_headers()
        self.wfile.write(page.encode())

    def send_redirect(self, path: str, cookie_name: str, cookie_value: str) -> None:
        self.send_response(303)
        self.send_header("location", path)
        self.send_header("set-cookie", f"{cookie_name}={cookie_value}; path=/; samesite=lax")
        self.end_headers()


def send_catalog(url: str, timeout_seconds: float = 120) -> None:
    entries = [{"item_id": item_id, "attributes": attributes} for item_id, attributes in PRODUCTS.items()]
    deadline = time.monotonic() + timeout_seconds
    while True:
        try:
            post_to_nextclick(f"{url}/catalog", entries)
            return
        except HTTPError as error:
            sys.exit(f"nextclick rejected the catalogue: {error.read().decode()}")
        except OSError as error:
            if time.monotonic() > deadline:
                sys.exit(f"nextclick does not respond at {url}: {error}")
            time.sleep(1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--port", type=int, default=8080)
    parser.add_argument("--nextclick", default="http://127.0.0.1:8000", help="the URL of nextclick serve")
    arguments = parser.parse_args()
    ShopHandler.nextclick_url = arguments.nextclick
    send_catalog(arguments.nextclick)
    with ThreadingHTTPServer(("127.0.0.1", arguments.port), ShopHandler) as server:
        print(f"The shop is at http://localhost:{server.server_port}", flush=True)
        server.serve_forever()


if __name__ == "__main__":
    main()
