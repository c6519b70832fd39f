"""Datasets as they are published, turned into a frames table and a classes table."""

from endoshot.loaders.importers.columns import Columns
from endoshot.loaders.importers.tables import FORMATS, Imported, import_dataset

__all__ = ["FORMATS", "Columns", "Imported", "import_dataset"]
