"""Archives as files: fetching a record, scanning, listing and appending."""
