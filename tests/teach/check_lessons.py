"""Runs lessons, and checks what they say. Prints one line for each fault, and writes the pages into a folder.

    python tests/teach/check_lessons.py FOLDER [PART-OF-A-NAME | LESSON.md ...]

Every cell must run, and every claim must hold. Each exercise is tried with the answer beneath it, and each puzzle with
its solution, which must pass, and with its near miss, which must not.
"""

import re
import sys
import time
import warnings
from pathlib import Path

from spmdsim.teach import Feedback
from spmdsim.teach.course import page, source
from spmdsim.teach.course.running import fresh_kernel

COUNTS = "zero one two three four five six seven eight nine ten eleven twelve"
WORDS = {word: n for n, word in enumerate(COUNTS.split())} | {"sixteen": 16, "twenty": 20, "twice": 2, "double": 2}
WORDS |= {"half": 1 / 2, "third": 1 / 3, "quarter": 1 / 4, "eighth": 1 / 8, "three quarters": 3 / 4}
UNITS = {"KiB": 2**10, "MiB": 2**20, "GiB": 2**30, "%": 0.01, "µs": 1e-6, "thousand": 1e3, "million": 1e6}
UNITS |= {"GB/s": 1e9, "TFLOP/s": 1e12}
SPELLED = "|".join(sorted(WORDS, key=len, reverse=True))
NUMBER = re.compile(rf"(\d[\d,]*(?:\.\d+)?|\b(?:{SPELLED})\b)\s?({'|'.join(UNITS)})?", re.IGNORECASE)


def holds(words, value):
    """A truth value must be true. A number must be the one in the words: within a fifth if they say "about"."""
    if type(value).__name__ == "bool" or isinstance(value, Feedback):
        return bool(value)
    written, unit = NUMBER.search(" ".join(words.split())).groups()
    number = WORDS.get(written.lower()) or float(written.replace(",", ""))
    return abs(value / (number * UNITS.get(unit, 1)) - 1) <= (0.2 if re.search("(?i)about|nearly", words) else 1e-9)


def faults_of(lesson, outputs):
    """A claim is checked where it stands, or after the next cell if it speaks of a name that is not there yet."""
    with fresh_kernel() as kernel:
        waiting, exercise, right_answers = [], "", []
        for cell in lesson.cells:
            outputs.append(kernel.run(cell.text) if cell.is_code else [])
            yield from errors_in(outputs[-1])
            if cell.is_code:
                exercise = cell.text
                if "Axes" in type(kernel.value).__name__ and not exercise.endswith(";"):
                    yield f"a picture's Axes are printed:\n{exercise}"
                if ".check(" in exercise and (kernel.value or "stops with an error" in str(kernel.value)):
                    yield f"a puzzle is solved or broken as it is set:\n{exercise}\n{kernel.value}"
            elif cell.title in ("Answer", "Solution", "A near miss"):
                yield from marking_faults(cell, exercise, kernel)
                right_answers += [] if cell.title == "A near miss" else [(cell, exercise)]
            claims, waiting = [*waiting, *source.CLAIM.findall(cell.text)], []
            for words, expression in claims:
                try:
                    if not holds(words, value := eval(f"({expression})", dict(kernel.variables))):
                        yield f"it says {words!r}, but {expression} is {value}"
                except NameError as error:
                    waiting.append((words, expression))
                    if cell.is_code or cell is lesson.cells[-1]:
                        yield f"cannot check {words!r}: {error}"
                        waiting.pop()
        for fold, exercise in right_answers:  # A learner may run everything first, and then go back.
            yield from marking_faults(fold, exercise, kernel)


def errors_in(outputs):
    return ("".join(output["traceback"][-4:]) for output in outputs if output["output_type"] == "error")


def marking_faults(fold, exercise, kernel):
    """Leaves the marking in `verdict`, for the fold's claims."""
    if fold.title == "Answer":
        code = exercise.replace("check(...,", f"check({re.match('`(.+?)`', fold.text)[1]},")
    else:
        code = re.search(r"```py\n(.*?)\n```", fold.text, re.DOTALL)[1]
    yield from errors_in(kernel.run(code + ";"))
    verdict = kernel.variables["verdict"] = kernel.value
    if getattr(verdict, "correct", None) is not (fold.title != "A near miss"):
        yield f"{fold.title} is marked {verdict}\n{code}"


def main(folder, *chosen):
    warnings.filterwarnings("error", message=".*(Glyph|layout|eprecat).*")
    extra = [source.parse(Path(path).stem, Path(path).read_text("utf-8")) for path in chosen if path.endswith(".md")]
    parts = [part for part in chosen if not part.endswith(".md")] or [""]
    course = [lesson for lesson in source.lessons() if any(part in lesson.name for part in parts)]
    for lesson in [*course, *extra]:
        start, outputs = time.process_time(), []
        for fault in faults_of(lesson, outputs):
            print(f"FAULT in {lesson.name}: {fault}")
        if lesson in course:
            Path(folder, f"{lesson.name}.html").write_text(page.render(lesson, outputs), "utf-8")
        print(f"ran {lesson.name} from {source.__file__} in {time.process_time() - start:.1f} s")


if __name__ == "__main__":
    main(*sys.argv[1:])
