"""How often a heat map's peak lies in a box of its class, beside chance.

python scripts/heat_map_peaks.py RUN M2CAI16 [FRAMES]

M2CAI16 holds `Annotations/` in VOC's format, and the run's test frames. The run must not crop them.
"""

import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd

import endoshot


def main(folder: str, data: str, count: str = "48") -> None:
    model, run = endoshot.load(folder), endoshot.open_run(folder)
    paths, classes = run.test_frames().paths, run.classes(model.origin.variant)
    masks, peaks, groups = [], [], []
    for row in np.linspace(0, len(paths) - 1, int(count)).astype(int):
        maps = model.explain(path := Path(data, paths[row]))
        (width, height), inside = maps.picture.size, dict[str, np.ndarray]()
        for box in ElementTree.parse(Path(data, "Annotations", f"{path.stem}.xml")).iter("object"):
            x0, y0, x1, y1 = (
                int(box.findtext(f"bndbox/{key}", "")) for key in ("xmin", "ymin", "xmax", "ymax")
            )
            inside.setdefault(box.findtext("name", ""), np.zeros((height, width), bool))[y0:y1, x0:x1] = True
        for name, mask in inside.items():
            masks.append(mask)
            peaks.append(np.add(maps.peak(name), 0.5) / (width, height))
            groups.append("seen" if classes.groups[model.place(name)] == "seen" else "unseen")

    def hit(mask: np.ndarray, x: float, y: float) -> bool:
        return bool(mask[int(y * mask.shape[0]), int(x * mask.shape[1])])

    table = pd.DataFrame(
        {
            "peak": hit(mask, *peaks[i]),
            "a random point": mask.mean(),
            "the centre": hit(mask, 0.5, 0.5),
            "another map's peak": np.mean([hit(mask, *one) for one in np.delete(peaks, i, 0)]),
        }
        for i, mask in enumerate(masks)
    )
    for name, own in [*table.groupby(np.array(groups)), ("all", table)]:
        print(f"{name}, {len(own)} maps, in %:", (100 * own.mean()).round().astype(int).to_dict())


if __name__ == "__main__":
    main(*sys.argv[1:])
