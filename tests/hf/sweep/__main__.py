"""Judges the model types that are named, or all of them."""

import argparse
import gc
import sys
import warnings

import transformers
from tqdm import tqdm

from .catalogue import entries
from .report import print_report, shortfalls
from .verdicts import judge


def main():
    parser = argparse.ArgumentParser(prog="python -m hf.sweep", description=__doc__)
    parser.add_argument("model_types", nargs="*", metavar="MODEL_TYPE")
    named = parser.parse_args().model_types
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    warnings.simplefilter("ignore")
    unknown = [name for name in named if name not in entries()]
    if unknown:
        parser.error(f"no model that uses AttentionInterface has the type {', '.join(unknown)}")
    gc.freeze()  # searches for live models then skip all that was imported
    results = {name: judge(name) for name in tqdm(named or entries(), leave=False, disable=None)}
    print_report(results)
    failures = shortfalls(results, is_whole=not named)
    return "\n".join(f"FAILED: {failure}" for failure in failures) or 0


if __name__ == "__main__":
    sys.exit(main())
