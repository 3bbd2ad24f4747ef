"""The codecs of packed rows, each of which decodes alone from parameters that it shares."""
