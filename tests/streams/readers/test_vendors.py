"""Shop systems' catalogues, on made-up rows under their exports' headers."""

import json

import msgspec
import pytest

from nextclick_streams.events import COMPLETE_MARKER_ID, CatalogEntry
from nextclick_streams.mapping.mapper import EventMapper, Rejected
from nextclick_streams.mapping.settings import InputSettings
from nextclick_streams.readers import detect_content_type, read_catalog


@pytest.fixture
def read_export(tmp_path):
    def read_lines(*lines, rejected=0, **options):
        (path := tmp_path / "export").write_text("\n".join(lines) + "\n", "utf-8")
        assert detect_content_type(path) == "items"
        entries, report, _ = read_catalog(path, InputSettings(**options))
        assert report.rejected == rejected
        # Kafka workers map the encoded entries again, which must change nothing.
        mapper = EventMapper(InputSettings())
        assert [mapper.map_entries(msgspec.json.encode(entry))[0] for entry in entries] == entries
        return {entry.item_id: entry for entry in entries}

    return read_lines


def get_offers(entries):
    return {item_id: entry.attributes.get("price") for item_id, entry in entries.items() if entry.available}


def select_attributes(entry, names):
    return [entry.attributes.get(name) for name in names.split()]


@pytest.mark.parametrize(
    "header",
    [
        "ID,Type,SKU,Name,Published,In stock?,Sale price,Regular price,Categories,Images,Parent,"
        "Attribute 1 name,Attribute 1 value(s)",
        "ID,Typ,Artikelnummer,Name,Veröffentlicht,Vorrätig?,Angebotspreis,Regulärer Preis,Kategorien,Bilder,"
        "Übergeordnetes Produkt,Attribut 1 Name,Attribut 1 Wert(e)",
        "ID,Type,UGS,Nom,Publié,En stock ?,Tarif promo,Tarif régulier,Catégories,Images,Parent,"
        "Nom de l\u2019attribut 1,Valeur(s) de l\u2019attribut 1",
        "ID,Tipo,SKU,Nombre,Publicado,¿En inventario?,Precio rebajado,Precio normal,Categorías,Imágenes,Superior,"
        "Nombre del atributo 1,Valor(es) del atributo 1",
        "ID,Type,Artikelnummer,Naam,Gepubliceerd,Op voorraad?,Actieprijs,Reguliere prijs,Categorieën,Afbeeldingen,"
        "Hoofd,Naam eigenschap 1,Waarde eigenschap 1",
    ],
)
def test_woocommerce_export_in_any_language(read_export, header):
    rows = [
        '7,"variation, virtual",C-S,Coat - S,1,1,"49,50","80,00",,,COAT,Size,S',
        '5,variable,COAT,Coat,1,1,,,"Men, Coats","https://s.test/a.jpg, https://s.test/b.jpg",,Size,"S, L"',
        '8,variation,,Coat - L,1,1,,"85,00",,,id:5,Size,L',
        "6,simple,SOFA,Sofa,1,1,,1.299,Home,,,,",
        "9,variable,,Draft,-1,1,,,Home,,,,",
        "10,variation,D-1,Draft - S,1,1,,5,,,id:9,,",
    ]
    entries = read_export(header, *rows)
    assert (list(entries), get_offers(entries)) == (["5", "6", "9"], {"5": 49.5, "6": 1299})
    assert select_attributes(entries["5"], "title category image_url size") == [
        *("Coat", ["Men", "Coats"], "https://s.test/a.jpg", ["S", "L"])
    ]
    assert {"COAT", "7", "C-S", "8"} <= set(entries["5"].aliases)
    by_sku = read_export(header, *rows, catalog_item_id=header.split(",")[2])
    assert (get_offers(by_sku), by_sku["D-1"].available) == ({"COAT": 49.5, "SOFA": 1299, "C-S": 49.5}, False)


def test_magento_variants_store_views_and_special_prices(read_export):
    entries = read_export(
        "sku,store_view_code,product_type,name,price,special_price,special_price_to_date,product_online,visibility,"
        "qty,is_in_stock,url_key,additional_attributes,configurable_variations",
        'T-G,,virtual,Tee-Green,22,,,1,Not Visible Individually,4,1,,"color=Green,size=L",',
        'T-R,,simple,Tee-Red,19,,,1,"Catalog, Search",4,1,,"color=Red,size=L",',
        'T,,configurable,Tee,,,,1,"Catalog, Search",0,1,tee,"manufacturer=Dye, Inc.,fit=Slim|Tall",'
        '"sku=T-G,color=Green|sku=T-R,color=Red"',
        "T,de,configurable,Leibchen,,,,2,,,,,,",
        'OLD,,simple,Old sale,30,10,1/31/20,1,Catalog,4,1,,"note=""a,b=c""",',
        "NEW,,simple,New sale,30,10,12/31/2999,1,Search,4,1,,,",
        "PART,,simple,Spare part,2,,,1,Not Visible Individually,4,1,,,",
    )
    assert get_offers(entries) == {"T-R": 19, "T": 19, "OLD": 30, "NEW": 10}
    assert select_attributes(entries["T"], "title brand color fit url category") == [
        *("Tee", "Dye, Inc.", ["Green", "Red"], ["Slim", "Tall"], "/tee.html", None)
    ]
    assert (entries["T"].aliases, entries["T-R"].attributes["group_id"]) == (["T-G"], "T")
    assert entries["OLD"].attributes["note"] == "a,b=c"


WIX = [
    "handleId,fieldType,name,productImageUrl,collection,sku,price,surcharge,visible,discountMode,discountValue,"
    "inventory,productOptionName1,productOptionType1,productOptionDescription1",
    'p1,Product,Scarf,a.jpg;b.jpg,"Silk, fine;Gifts",,40.0,,true,PERCENT,25,,Color,COLOR,'
    '"#ffffff:White;rgb(0,0,0):Black"',
    "p1,Variant,,,,S-W,,,true,,,0,,,White",
    "p1,Variant,,,,S-B,,8,true,,,3,,,Black",
    "p2,Product,Hidden,,,,30,,false,AMOUNT,0,InStock,,,",
    "p2,Variant,,,,H-1,,,true,,,InStock,,,",
    "p3,Product,Soap,,,SOAP,9,,true,AMOUNT,1.5,InStock,,,",
]


def test_wix_surcharges_discounts_and_hidden_products(read_export):
    entries = read_export(*WIX)
    assert get_offers(entries) == {"p1": 36, "p3": 7.5}
    assert select_attributes(entries["p1"], "category color image_url") == [
        *(["Silk, fine", "Gifts"], ["White", "Black"], "https://static.wixstatic.com/media/a.jpg")
    ]
    assert get_offers(read_export(*WIX, catalog_item_id="sku")) == {"SOAP": 7.5, "S-B": 36}


def test_wix_media_rows_supply_first_image(read_export):
    rows = ["jug,PRODUCT,Jug,TRUE,,12,IN_STOCK,J", "jug,MEDIA,,,1.png,,,", "jug,MEDIA,,,2.png,,,"]
    entries = read_export("handle,fieldType,name,visible,media,price,inventory,sku", *rows)
    assert get_offers(entries) == {"jug": 12} and entries["jug"].attributes["image_url"].endswith("/1.png")


def test_prestashop_availability_discounts_and_features(read_export):
    entries = read_export(
        "Product ID;Active (0/1);Name *;Categories (x,y,z...);Price tax excluded;Discount percent;Reference #;"
        "Quantity;Visibility;Available for order (0 = No, 1 = Yes);Feature(Name:Value:Position);Out of stock",
        "1;1;Pan;Home,Cookware;20;10;PAN;5;both;1;Material:Iron:1,Size:24 cm:2;0",
        "2;0;Inactive;Home;5;;;5;both;1;;0",
        "3;1;Invisible;Home;5;;;5;none;1;;0",
        "4;1;Showroom;Home;5;;;5;search;0;;0",
        "5;1;Backorder;Home;5;;;0;catalog;1;;1",
        "6;1;Sold out;Home;5;;;0;both;1;;2",
    )
    assert (get_offers(entries), entries["1"].aliases) == ({"1": 18, "5": 5}, ["PAN"])
    assert select_attributes(entries["1"], "title category material size") == [
        *("Pan", ["Home", "Cookware"], "Iron", "24 cm")
    ]


def test_squarespace_rows_without_id_continue_product(read_export):
    entries = read_export(
        "Product ID [Non Editable],Variant ID [Non Editable],Product URL,Title,SKU,Option Name 1,Option Value 1,"
        "Price,Sale Price,On Sale,Stock,Visible,Hosted Image URLs",
        "p1,v1,jam,Jam,J-1,Flavour,Fig,9.00,1.00,No,5,Yes,https://s.test/1.jpg https://s.test/2.jpg",
        ",v2,,,J-2,Flavour,Plum,11.00,8.00,Yes,Unlimited,,",
        "p2,v3,tea,Tea,T-1,,,4.00,0.00,No,3,No,",
    )
    assert (list(entries), get_offers(entries)) == (["p1", "p2"], {"p1": 8})
    assert select_attributes(entries["p1"], "flavour image_url") == [["Fig", "Plum"], "https://s.test/1.jpg"]
    assert {"v1", "v2", "J-1", "J-2"} <= set(entries["p1"].aliases)


def test_etsy_skus_are_aliases_of_listing(read_export):
    header = (
        "TITLE,PRICE,CURRENCY_CODE,QUANTITY,IMAGE1,VARIATION 1 TYPE,VARIATION 1 NAME,VARIATION 1 VALUES,SKU"
    )
    rows = ['Map print,16,USD,5,https://s.test/m.jpg,Size,Size,"A4,A3","P-A4, P-A3"', "Card,3,USD,9,,,,,"]
    entries = read_export(header, *rows)
    assert (get_offers(entries), entries["P-A4"].aliases) == ({"P-A4": 16, "Card": 3}, ["P-A3", "Map print"])
    assert select_attributes(entries["P-A4"], "title size") == ["Map print", ["A4", "A3"]]
    assert read_export(f"{header},LISTING_ID", f"{rows[0]},77")["77"].aliases == ["P-A4", "P-A3", "Map print"]


def test_merchant_sale_price_applies_only_in_its_period(read_export):
    entries = read_export(
        "id\titem_group_id\tprice\tsale_price\tsale_price_effective_date\tlink\tavailability",
        "a\tg\t60.00 EUR\t20.00 EUR\t\thttps://s.test/a\tin_stock",
        "b\tg\t60.00 EUR\t20.00 EUR\t2020-01-01T00:00-0800/2020-02-01T00:00-0800\t\tin_stock",
        "c\t\t60.00 EUR\t20.00 EUR\t2020-01-01T00:00Z/2999-02-01T00:00Z\t\tin_stock",
    )
    assert get_offers(entries) == {"a": 20, "b": 60, "c": 20}
    assert select_attributes(entries["a"], "group_id regular_price url") == ["g", 60, "https://s.test/a"]


def test_json_product_with_variant_array(read_export):
    variants = [
        {"id": 11, "product_id": 1, "title": "S", "sku": "T-S", "price": "9.00", "inventory_quantity": 0},
        {"id": 12, "product_id": 1, "title": "L", "sku": "T-L", "price": "14.00", "inventory_quantity": 2},
    ]
    product = {"id": 1, "handle": "tee", "title": "Tee", "image": {"src": "https://s.test/t.jpg"}}
    entries = read_export(json.dumps(product | {"variants": variants}))
    assert get_offers(entries) == {"1": 14}
    assert set(entries["1"].aliases) == {"tee", "Tee", "11", "12", "T-S", "T-L", "Tee - S", "Tee - L"}
    assert select_attributes(entries["1"], "image_url url") == ["https://s.test/t.jpg", "/products/tee"]


def test_partial_entry_updates_standard_attributes_and_keeps_aliases():
    row = {"id": "a", "sku": "a-s", "name": "Saw", "vendor": None}
    [entry] = EventMapper(InputSettings()).map_entries(row, partial=True)
    assert (select_attributes(entry, "title"), entry.attributes["brand"], entry.aliases) == (
        ["Saw"],
        None,
        None,
    )


def test_only_documented_message_marks_catalog_complete(read_export):
    assert list(read_export("id,brand", "a,acme", f"{COMPLETE_MARKER_ID},", rejected=1)) == ["a"]
    map_entries = EventMapper(InputSettings()).map_entries
    assert map_entries({"item_id": COMPLETE_MARKER_ID}) == [CatalogEntry(COMPLETE_MARKER_ID)]
    with pytest.raises(Rejected, match="reserved"):
        map_entries({"item_id": COMPLETE_MARKER_ID, "brand": "acme"})


@pytest.mark.parametrize(
    "column",
    [
        {"description": "__debezium_unavailable_value"},
        {"tags": ["__debezium_unavailable_value"]},
        {"attributes": "__debezium_unavailable_value"},
        {"sizes": list(b"__debezium_unavailable_value")},
    ],
)
def test_unchanged_debezium_column_is_kept_and_other_columns_apply(column):
    change = {"op": "u", "before": None, "after": {"id": 7, "stock": 0, "brand": "acme"} | column}
    assert EventMapper(InputSettings()).map_entries(change) == [
        CatalogEntry("7", {"brand": "acme"}, available=False, partial=True)
    ]


def test_typography_and_row_of_totals_do_not_change_products(read_export):
    rows = ["mug,Acme\xa0Co,Cafe\u0301,M-1,4.50", "Total,,,,4.50"]
    entries = read_export("Handle,Vendor,Type,Variant SKU,Variant Price", *rows, rejected=1)
    assert [select_attributes(entry, "brand category") for entry in entries.values()] == [["Acme Co", "Café"]]
