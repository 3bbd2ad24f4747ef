"""The limits of spec/format.md. Sizes from a file are checked against them before allocating."""

MAX_ID_BYTES = 65_535
MAX_ATTRS_BYTES = 2**24
MAX_ATTRS_DEPTH = 64
MAX_RANK = 32
MAX_SHAPE_BYTES = 48
MAX_VALUES = 2**48  # the product of an array's non-zero sizes
MAX_CHUNKS = 2**20
MAX_CHUNK_BYTES = 2**31 - 1
MAX_DECODED_CHUNK_BYTES = 2**30
MAX_DESCRIPTOR_BYTES = 2**25
MAX_INDEX_BYTES = 2**26  # of one index block, stored or decoded
MAX_LILCOM_RANK = 15
MAX_TICK_POWER = 20
MAX_FIELDS = 1024
MAX_FIELD_NAME_BYTES = 255
MAX_CELL_BYTES = 2**16
MAX_PACK_SLOTS = 2**20  # rows times columns
MAX_ROW_VALUES = 2**18  # in one column
MAX_ROW_NUMBER = 10**18 - 1
