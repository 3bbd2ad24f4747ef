"""Goes with jobs/conversion/*copying.py."""

import math
from collections.abc import Sequence

from featstore.encoding.packing import LEAST_ROWS as LEAST_ROWS
from featstore.encoding.packing import is_small as is_small
from featstore.format.fields import Fields
from featstore.format.layout import Layout


def array_values(fields: Fields, layouts: Sequence[Layout]) -> int:
    """In one row, as a report counts them."""
    slots = [field.slot for field in fields if field.is_array] if fields else [0]
    return sum(math.prod(layouts[slot].shape) for slot in slots)
