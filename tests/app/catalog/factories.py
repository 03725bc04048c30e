from nextclick.catalog.catalog import Catalog
from nextclick.settings.catalog import CatalogSettings
from nextclick_streams.events import CatalogEntry


def build_catalog(count, make_attributes, **options):
    """Build a catalogue of `count` items "0", "1", ..., where item n has the attributes `make_attributes(n)`."""
    catalog = Catalog(CatalogSettings(**options))
    catalog.upsert_entries(CatalogEntry(str(n), make_attributes(n)) for n in range(count))
    return catalog


def get_mined_values(catalog, attribute):
    """Return the mined label of each item that has one."""
    item_ids = list(catalog.get_item_ids())
    labels = zip(item_ids, catalog.get_mined_labels(item_ids, attribute), strict=True)
    return {item_id: label for item_id, label in labels if label is not None}
