"""The catalogue formats of shop systems, as tables. To support another one, add a `Vendor` to VENDORS.

A role lists column names in order of preference, separated by spaces. Matching ignores case and punctuation.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from nextclick_streams.mapping.names import ColumnNames

# The roles of any source. A vendor's own names take precedence.
COMMON_COLUMNS = {
    # Standard attributes.
    "title": "title name product_name product_title item_name item_title",
    "brand": "brand brand_name brands item_brand product_brand manufacturer vendor",
    "category": "category categories category_name item_category product_category product_type "
    "google_product_category",
    "image_url": "image_url image_link image_src image images image_urls product_image product_image_url thumbnail",
    "url": "url link product_url product_link permalink",
    "group_id": "group_id item_group_id parent_sku parent_product_id parent_asin",
    # Inputs of the standard attribute `price`.
    "price": "price variant_price unit_price product_price item_price regular_price retail_price list_price",
    "sale_price": "sale_price special_price discount_price discounted_price offer_price",
    "sale_start": "special_price_from_date sale_start_date date_on_sale_from",
    "sale_end": "special_price_to_date sale_end_date date_on_sale_to",
    "sale_period": "sale_price_effective_date",
    # Other ids of the item.
    "sku": "sku variant_sku product_sku item_sku",
    "aliases": "aliases variant_id variation_id",
    # An array of objects, one for each variant.
    "variants": "variants",
    # Availability. An unrecognised value under `available` is an error; elsewhere it is an attribute.
    "available": "available is_available in_stock availability",
    "stock_status": "is_in_stock stock_status inventory_status availability_status available_for_sale",
    "stock": "stock stock_quantity stock_qty stock_level stock_count current_stock units_in_stock inventory "
    "inventory_quantity inventory_qty inventory_count inventory_level total_inventory variant_inventory_qty "
    "quantity qty available_quantity quantity_available quantity_in_stock qty_on_hand on_hand",
    "tracked": "variant_inventory_tracker inventory_tracker inventory_management track_inventory manage_stock",
    "backorders": "variant_inventory_policy inventory_policy continue_selling_when_out_of_stock "
    "backorders_allowed allow_backorders",
    "status": "status product_status post_status item_status",
    "visibility": "visibility visibility_in_catalog catalog_visibility",
    "published": "published is_published published_on_online_store product_online active is_active enabled "
    "is_enabled visible is_visible product_visible",
    "hidden": "hidden is_hidden archived is_archived discontinued is_discontinued disabled is_disabled is_draft "
    "out_of_stock is_out_of_stock sold_out is_sold_out",
}
# Numbered columns that name an option, such as a size, and give its value. `n` stands for the number.
OPTION_COLUMNS = {
    "name": "option_{n}_name option_name_{n} attribute_{n}_name product_option_name_{n} variation_{n}_name "
    "attribut_{n}_name nom_de_l'attribut_{n} nombre_del_atributo_{n} nome_do_atributo_{n} "
    "nome_dell'attributo_{n} naam_eigenschap_{n}",
    "value": "option_{n}_value option_value_{n} attribute_{n}_value",
    "values": "option_{n}_values attribute_{n}_values product_option_description_{n} product_option_choices_{n} "
    "variation_{n}_values attribut_{n}_werte valeurs_de_l'attribut_{n} valores_del_atributo_{n} "
    "valores_do_atributo_{n} valore_dell'attributo_{n} waarde_eigenschap_{n}",
    "metadata": "option_{n}_linked_to attribute_{n}_visible attribute_{n}_global attribute_{n}_default "
    "product_option_type_{n} variation_{n}_type attribut_{n}_sichtbar attribut_{n}_global attribut_{n}_standard "
    "attribut_{n}_visible atributo_visible_{n} atributo_global_{n} visibilidade_do_atributo_{n} "
    "zichtbare_eigenschap_{n} globale_eigenschap_{n} standaardeigenschap_{n}",
}


class Vendor(NamedTuple):
    """A catalogue format. Besides the roles of COMMON_COLUMNS, `columns` may have these.

    item_id: the product's id, from the first of them that has a value.
    on_sale, surcharge, discount, discount_mode, discount_percent: further inputs of `price`.
    row_type: has `variant_word` in a variant's row, and `supplement_word` in a row that only fills gaps.
    store_view: has a value in a row that only fills gaps.
    parent: a variant's product, as its SKU or `id:ID`. Without it, a variant has the id of its product.
    children: a product's variants, whose SKUs `child_pattern` finds.
    packed: several attributes in one cell, whose names and values `packed_pattern` finds.
    lists: multi-valued cells, whose names do not say so.
    other: columns that have none of the common roles that their names suggest.
    """

    name: str = ""
    # Each lists columns that together identify the format.
    signatures: tuple[str, ...] = ()
    columns: Mapping[str, str] = {}
    # Role -> format string that turns a value, unless it is an absolute URL, into the standard attribute.
    templates: Mapping[str, str] = {}
    variant_word: str = ""
    supplement_word: str = ""
    child_pattern: str = ""
    packed_pattern: str = ""
    # Of `lists` and of option values. The default is a comma.
    list_separator: str = ""
    # Of several SKUs in one cell.
    sku_separator: str = ""
    # Whether an apostrophe before a SKU only keeps spreadsheets from reading it as a number or a formula.
    escapes_skus: bool = False
    # Whether a row without an id is another variant of the product above it.
    omits_repeated_ids: bool = False
    # The name of a variant in order lines, which is an alias. `options` are its values, joined by " / ".
    variant_name: str = ""


VENDORS = (
    Vendor(
        "Wix",
        ("handle_id field_type", "handle field_type"),
        {
            "item_id": "handle_id handle",
            "category": "collection primary_category_slug category_slugs",
            "image_url": "product_image_url media",
            "aliases": "name",
            "surcharge": "surcharge",
            "discount": "discount_value",
            "discount_mode": "discount_mode",
            "backorders": "pre_order_enabled",
            "row_type": "field_type",
            "lists": "collection category_slugs product_image_url",
        },
        templates={"image_url": "https://static.wixstatic.com/media/{}"},
        variant_word="variant",
        supplement_word="media",
        list_separator=";",
    ),
    Vendor(
        "Shopify",
        (
            "handle option1_value",
            "handle variant_sku",
            "handle variant_price",
            "handle variants",
            "url_handle",
        ),
        {
            "item_id": "id handle url_handle",
            "brand": "vendor",
            "category": "type product_type custom_product_type product_category",
            "image_url": "image_src product_image_url variant_image variant_image_url",
            "url": "url handle url_handle",
            "aliases": "handle url_handle title",
        },
        templates={"url": "/products/{}"},
        escapes_skus=True,
        variant_name="{title} - {options}",
    ),
    Vendor(
        "Magento",
        (
            "sku product_online",
            "sku attribute_set_code",
            "sku configurable_variations",
            "sku additional_attributes",
        ),
        {
            "item_id": "sku",
            "brand": "brand manufacturer",
            "image_url": "base_image small_image thumbnail_image",
            "url": "url url_key",
            "row_type": "visibility",
            "visibility": "visibility",
            "store_view": "store_view_code",
            "children": "configurable_variations",
            "packed": "additional_attributes",
            "other": "product_type",
        },
        templates={"image_url": "/media/catalog/product{}", "url": "/{}.html"},
        variant_word="notvisibleindividually",
        child_pattern=r"(?:^|[|,])sku=([^,|]+)",
        packed_pattern=r'(?:^|,)(\w+)=("(?:[^"]|"")*"(?:\|"(?:[^"]|"")*")*(?=,|$)|.*?(?=,\w+=|$))',
    ),
    Vendor(
        "PrestaShop",
        (
            "active_(0/1)",
            "price_tax_included",
            "price_tax_excluded",
            "price_(tax_incl.)",
            "action_when_out_of_stock",
        ),
        {
            "category": "categories_(x,y,z...)",
            "image_url": "image_urls_(x,y,z...)",
            "price": "price_tax_included price_(tax_incl.) final_price price_tax_excluded price_(tax_excl.)",
            "discount": "discount_amount",
            "discount_percent": "discount_percent",
            "sale_start": "discount_from_(yyyy-mm-dd) discount_from",
            "sale_end": "discount_to_(yyyy-mm-dd) discount_to",
            "sku": "reference",
            "published": "active_(0/1) available_for_order_(0=No,1=Yes) available_for_order",
            "backorders": "action_when_out_of_stock out_of_stock_action out_of_stock",
            "packed": "feature_(name:value:position:customized) feature_(name:value:position)",
            "lists": "categories_(x,y,z...) tags_(x,y,z...)",
        },
        packed_pattern=r"([^:,]+):([^:,]+)(?::[0-9]*)*",
    ),
    Vendor(
        "Squarespace",
        ("product_id_[non_editable]",),
        {
            "item_id": "product_id_[non_editable] product_url",
            "other": "product_url",
            "image_url": "hosted_image_urls",
            "aliases": "variant_id_[non_editable] title",
            "on_sale": "on_sale",
        },
        omits_repeated_ids=True,
    ),
    Vendor(
        "Etsy",
        ("title currency_code quantity sku", "title currency_code materials", "variation_1_type"),
        {
            "item_id": "id listing_id sku title",
            "image_url": "image1",
            "sku": "sku",
            "aliases": "title",
            "title": "title",
        },
        sku_separator=",",
    ),
    # Headers are in the shop's language: English, German, French, Spanish, Portuguese, Italian or Dutch.
    Vendor(
        "WooCommerce",
        (
            *(
                "type parent",
                "regular_price published",
                "regular_price in_stock",
                "veröffentlicht",
                "regulärer_preis",
            ),
            *("publié", "tarif_régulier", "publicado", "precio_normal", "pubblicato", "gepubliceerd"),
        ),
        {
            "item_id": "id sku artikelnummer ugs cod",
            "title": "name nom nombre nome naam",
            "brand": "marken marke marques marcas marca marchi merken",
            "category": "kategorien catégories categorías categorias categorie categorieën",
            "image_url": "bilder imágenes imagens immagini immagine afbeeldingen",
            "url": "external_url externe_url url_externe url_externa url_esterno",
            "price": "regulärer_preis tarif_régulier precio_normal preço preço_normal "
            "prezzo_di_listino reguliere_prijs",
            "sale_price": "angebotspreis tarif_promo precio_rebajado preço_promocional prezzo_in_offerta actieprijs",
            "sale_start": "date_sale_price_starts datum_an_dem_angebotspreis_beginnt date_de_début_de_promo "
            "día_en_que_empieza_el_precio_rebajado startdatum_actieprijs",
            "sale_end": "date_sale_price_ends datum_an_dem_angebotspreis_endet date_de_fin_de_promo "
            "día_en_que_termina_el_precio_rebajado einddatum_actieprijs",
            "sku": "sku artikelnummer ugs cod",
            "aliases": "name nom nombre nome naam",
            "stock_status": "vorrätig en_stock en_inventario existencias hay_existencias em_estoque op_voorraad",
            "stock": "lager bestand inventario estoque magazzino voorraad",
            "visibility": "sichtbarkeit_im_katalog visibilité_dans_le_catalogue visibilidad_en_el_catálogo "
            "visibilidade_no_catálogo visibilità_nel_catalogo zichtbaarheid_in_catalogus",
            "published": "veröffentlicht publié publicado pubblicato gepubliceerd",
            "row_type": "type typ tipo",
            "parent": "parent übergeordnetes_produkt superior ascendente genitore hoofd",
            "lists": "kategorien catégories categorías categorias categorie categorieën schlagwörter étiquettes "
            "etiquetas marken marques marcas merken",
        },
        variant_word="variation",
        escapes_skus=True,
    ),
)


class VendorColumns:
    """Detects the vendor of a source's `columns`, and finds the columns of each role."""

    def __init__(self, columns: Sequence[str]) -> None:
        self.names = names = ColumnNames(columns)
        self.vendor = next((vendor for vendor in VENDORS if _has_signature(names, vendor)), Vendor())
        self._own_columns = {role: names.find_columns(text) for role, text in self.vendor.columns.items()}
        # An id or an alias may have a second role, as a title does.
        self._claimed_columns = {
            column
            for role, role_columns in self._own_columns.items()
            if role not in ("item_id", "aliases", "lists")
            for column in role_columns
        }

    def find_columns(self, role: str) -> list[str]:
        common_columns = self.names.find_columns(COMMON_COLUMNS.get(role, ""))
        return self._own_columns.get(role, []) + [
            column for column in common_columns if column not in self._claimed_columns
        ]


def _has_signature(names: ColumnNames, vendor: Vendor) -> bool:
    return any(len(names.find_columns(signature)) > signature.count(" ") for signature in vendor.signatures)
