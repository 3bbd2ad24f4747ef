"""The backend for web servers, which can only be read."""

from typing import NoReturn

from featstore.errors import MissingFileError, UsageError
from featstore.storage.backend import Suffixes
from featstore.storage.location import Location
from featstore.storage.remote.server import Server


class WebServer(Server):
    can_list = False

    def is_folder(self, location: Location) -> bool:
        return False

    def walk(self, folder: Location, suffixes: Suffixes = "") -> NoReturn:
        raise MissingFileError(f"{folder}: a web server cannot list folders.")

    list_files = walk

    def glob(self, pattern: Location) -> list[Location]:
        return []

    def check_writable(self, location: Location) -> NoReturn:
        raise UsageError(f"{location}: HTTP is read-only. Write to a folder or a bucket.")

    def open_sink(self, location: Location, mode: str) -> NoReturn:
        self.check_writable(location)

    def whole_file(self, location: Location, replace: bool) -> NoReturn:
        self.check_writable(location)

    def move(self, source: Location, target: Location) -> NoReturn:
        self.check_writable(target)

    def remove_folder(self, folder: Location) -> NoReturn:
        self.check_writable(folder)
