"""Datasets as they are published, turned into a frames table and a classes table."""

from endoshot.loaders.importers.convert import Imported, import_dataset
from endoshot.loaders.importers.reading import Columns

__all__ = ["Columns", "Imported", "import_dataset"]
