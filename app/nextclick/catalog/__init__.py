"""Item attributes and availability, attribute selection, and the index that rules filter on."""
