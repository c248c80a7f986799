"""PopVision's library. The stand-in's profile has each op's modelled temporaries as a tile."""

import json
from pathlib import Path
from types import SimpleNamespace as Record


def openReport(path):
    assert isinstance(path, str)
    sizes = json.loads(Path(path).read_text())
    tiles = [Record(memory=Record(total=Record(includingGaps=size))) for size in sizes]
    return Record(compilation=Record(tiles=tiles, target=Record(bytesPerTile=624 * 1024)))
