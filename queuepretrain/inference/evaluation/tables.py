"""The result of `evaluate` in words and tables, the same for the terminal and for the report."""

from typing import Any

from queuepretrain.inference.evaluation.exam import Table
from queuepretrain.inference.evaluation.results import NOISE, TOO_FEW

Result = dict[str, Any]

COUNTS = ("images", "texts", "skipped_images")
COMPARED = ["model", "against", "difference", "95% interval", "verdict"]


def verdict_sentence(result: Result, model_name: str) -> str:
    against = result["against"]
    score, difference = next(iter(against["difference"].items()))
    other, value = against["model"], _number(score, difference["value"], "+")
    if difference["verdict"] == TOO_FEW:
        return (
            f"{model_name} differs from {other} by {value} in {score}, but there are too few independent samples "
            f"({against['samples']}) to tell that from noise. Images that share a caption count as one."
        )
    measured = f"{value} in {score} (95% confidence interval {_interval(score, difference)})"
    if difference["verdict"] == NOISE:
        return f"The difference between {model_name} and {other} is within noise: {measured}."
    return f"{model_name} is {difference['verdict']} than {other}, by more than noise: {measured}."


def score_tables(result: Result) -> list[Table]:
    tables = [_overall(result)]
    if "by" in result:
        tables.append(_groups(result["by"]["column"], result["by"]["groups"]))
    if result.get("per_class"):
        tables.append(_classes(result))
    return tables


def starts_table(comparison: Result) -> Table:
    """Of `compare_inits`."""
    main, rows = comparison["score"], []
    for start in comparison["starts"]:
        score = _number(main, start["scores"][main])
        if start["spread"] is not None:
            score += f" ± {_number(main, start['spread'])}"
        gap = start["difference"]
        against = [_number(main, gap["value"], "+"), _interval(main, gap), gap["verdict"]] if gap else ["", "", ""]
        rows.append([start["init"], start["encoder"], score, *against])
    header = ["init", "encoder", main, "from the first", *COMPARED[-2:]]
    return Table(f"On {comparison['images']} validation images", header, rows)


def _overall(result: Result) -> Table:
    names = [name for name, value in result.items() if isinstance(value, int | float)]
    if "against" not in result:
        return Table("Scores", ["score", "model"], [[name, _number(name, result[name])] for name in names])
    against = result["against"]
    names += [name for name, value in against["scores"].items() if isinstance(value, float) and name not in result]
    # Those with an interval come first, led by the main one.
    names = list(dict.fromkeys([*against["difference"], *sorted(names, key=COUNTS.__contains__)]))
    return Table("Scores", ["score", *COMPARED], [[name, *_compared(name, result)] for name in names])


def _groups(column: str, groups: dict[str, Result]) -> Table:
    first = next(iter(groups.values()))
    sizes = [name for name in first if name in COUNTS]
    main, *others = (name for name in first if name not in (*COUNTS, "against"))
    shown = [*sizes, main, *(name for name in others if not name.endswith(("@5", "@10")))]
    if "against" not in first:
        rows = [[name, *(_number(key, group[key]) for key in shown)] for name, group in groups.items()]
        return Table(f"By {column}", [column, *shown], rows)
    rows = [[name, *(str(group[size]) for size in sizes), *_compared(main, group)] for name, group in groups.items()]
    return Table(f"{main} by {column}", [column, *sizes, *COMPARED], rows)


def _classes(result: Result) -> Table:
    """The weakest first."""
    models = [result, result["against"]["scores"]] if "against" in result else [result]
    names = sorted(result["per_class"], key=result["per_class"].get)
    rows = [[name, *(_number("", model["per_class"].get(name)) for model in models)] for name in names]
    return Table("By class", ["class", *COMPARED[: len(models)]], rows)


def _compared(name: str, result: Result) -> list[str]:
    against = result["against"]
    both = [_number(name, scores.get(name)) for scores in (result, against["scores"])]
    if difference := against["difference"].get(name):
        return [*both, _number(name, difference["value"], "+"), _interval(name, difference), difference["verdict"]]
    return [*both, "", "", ""]


def _interval(name: str, difference: Result) -> str:
    if difference["low"] is None:
        return ""
    return f"{_number(name, difference['low'], '+')} to {_number(name, difference['high'], '+')}"


def _number(name: str, value: float | None, sign: str = "") -> str:
    if value is None or isinstance(value, int):
        return "" if value is None else str(value)
    places = 1 if name.endswith("rank") else 2 if name == "mean_recall" or "R@" in name else 4
    return f"{value:{sign}.{places}f}"
