"""NIH ChestX-ray14, with its own labels and split or those of CXR-ML-GZSL. The patient stands in for the video."""

from endoshot.loaders.common.errors import refuse
from endoshot.loaders.common.folders import files_below
from endoshot.loaders.importers.formats.split_lists import SplitLists
from endoshot.loaders.importers.known_classes import FINDINGS, in_known_order
from endoshot.loaders.importers.matching.by_name import ImagesByName
from endoshot.loaders.importers.matching.naming import SPLIT, as_path
from endoshot.loaders.importers.reading import Dataset, Request, Row
from endoshot.loaders.tables.csv_io import name_key, open_table, parse_flag, plain_name, text_lines

COLUMNS = ("Image Index", "Finding Labels", "Patient ID")
LISTS = {"train_val_list.txt": "train", "test_list.txt": "test"}
LIST_LINE = r"(?m)^\S+\.png(?:\s+[01]){14}\s*$"  # CXR-ML-GZSL's: an image and 14 flags


def read_nih(request: Request) -> Dataset:
    """Read `Data_Entry_2017.csv`, or a table like it, and the two lists that split its patients."""
    files = request.label_files("*.csv")
    usual = [file for file in files if file.name.lower().startswith(("data_entry", "sample_labels"))]
    file = (usual or files)[-1]
    table = open_table(file, COLUMNS)
    name_at, labels_at = table.column(COLUMNS[0]), table.column(COLUMNS[1])
    patient_at = table.column(COLUMNS[2], required=False)
    refuse(table.problems)
    dataset = Dataset(notes=[f"read {file}"], read={file})
    nearby = [*file.parent.iterdir(), *files_below(request.source)]
    found = {name: path for path in reversed(nearby) if (name := plain_name(path).name.lower()) in LISTS}
    lists = SplitLists({path: LISTS[name] for name, path in found.items()}, dataset)
    images = ImagesByName(request, dataset)
    for row, cells in table.rows():
        name, findings = cells[name_at], [finding.strip() for finding in cells[labels_at].split("|")]
        if not name or not any(findings):
            table.complain(row, "needs an image's name and its findings, or 'No Finding'")
            continue
        labels = [finding for finding in findings if name_key(finding) not in ("", "nofinding")]
        patient = cells[patient_at] or _patient(name)
        # Spreadsheets drop leading zeros, and the full table has none.
        patient = patient.zfill(8) if patient.isdecimal() else patient
        images.add(name, Row(labels, patient, lists.split_of([name])), file, f"{file}, row {row}")
        dataset.names += labels
    dataset.names = in_known_order(dataset.names)
    dataset.problems += table.problems
    lists.finish()
    return images.finish()


def read_cxr_ml_gzsl(request: Request) -> Dataset:
    """Read one list, or a folder's `train.txt`, `val.txt` and `test.txt`."""
    files = request.label_files("*.txt", SPLIT, "train.txt, val.txt or test.txt")
    dataset = Dataset(list(FINDINGS), read=set(files))
    images = ImagesByName(request, dataset)
    for file in files:
        split = request.split_of(file)
        if not file.stat().st_size:
            dataset.problems.append(f"{file}: the list is empty")
        for row, line in enumerate(text_lines(file), 1):
            if not line.strip():
                continue
            name, *cells = line.strip().rsplit(maxsplit=len(FINDINGS))
            flags = list(map(parse_flag, cells))
            where = f"{file}, row {row}"
            if len(flags) < len(FINDINGS) or None in flags or parse_flag(name.split()[-1]) is not None:
                dataset.problems.append(f"{where}: needs a path and {len(FINDINGS)} flags, each 0 or 1")
            else:
                labels = [finding for finding, flag in zip(FINDINGS, flags, strict=True) if flag]
                images.add(name, Row(labels, _patient(name), split), file, where)
    return images.finish()


def _patient(name: str) -> str:
    """Images are named PATIENT_VISIT.png."""
    return as_path(name).stem.partition("_")[0]
