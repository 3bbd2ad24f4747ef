"""Single archives as files: fetching a record, scanning, listing, appending and removing."""
