"""Made-up word problems of one step, which a tiny model can learn from scratch."""

import itertools
import json
import operator
import random
from pathlib import Path

_KINDS = (
    ("Ann has {} pens and gets {}. How many now?", "+", operator.add),
    ("Bob has {} figs and eats {}. How many are left?", "-", operator.sub),
    ("Eve has {} bags of {} nuts. How many nuts?", "*", operator.mul),
)


def write_sample_problems(folder: Path, seed: int) -> None:
    lines = []
    for (wording, sign, work), a, b in itertools.product(_KINDS, range(10, 60), range(2, 10)):
        solution = f"<<{a}{sign}{b}={work(a, b)}>>\n#### {work(a, b)}"
        lines.append(json.dumps({"question": wording.format(a, b), "answer": solution}))
    random.Random(seed).shuffle(lines)
    (folder / "problems.jsonl").write_text("\n".join(lines))
