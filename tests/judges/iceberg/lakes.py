"""A warehouse that our catalog serves, and the names under which engines find its tables."""

import secrets
from dataclasses import dataclass


@dataclass(frozen=True)
class Lake:
    # The name of its catalog in the engines.
    name: str
    uri: str
    url: str

    def new_place(self):
        return Place(self, f"t{secrets.token_hex(4)}")


@dataclass(frozen=True)
class Place:
    lake: Lake
    table: str

    @property
    def uri(self):
        return f"{self.lake.uri}/db/{self.table}"

    @property
    def name(self):
        return f"{self.lake.name}.db.{self.table}"

    @property
    def path_name(self):
        """The view's folder as a table of Spark's Hadoop catalog, which commits by path."""
        return f"paths.db.{self.table}.`.hoodie`.hudilike.iceberg"
