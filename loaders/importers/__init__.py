"""Datasets as they are published, turned into a frames table and a classes table."""

from endoshot.loaders.importers.tables import FORMATS, Imported, import_dataset

__all__ = ["FORMATS", "Imported", "import_dataset"]
