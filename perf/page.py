"""Write the docs' tables and plots from the stored reports. Needs no GPU."""

import argparse
from collections.abc import Callable
from operator import itemgetter
from pathlib import Path
from statistics import geometric_mean

from xsplit_build.markdown import filled, table

from . import HERE, model, real_input, reports, studies, summary, twins
from .isolation import Record
from .summary import factor

PAGES = ("README.md", "docs/performance.md", "docs/gate.md", "docs/serving.md")
_PLOTS = "docs/plots"
# A report's kind, and what follows the device in its file name.
_KINDS = {"survey": (), "studies": (), "model": ("tuned",), "twins": ()}
_OTHERS, _ENGINES = "other devices", "engine_step"
_NO_REPORT = "No report of this is stored in `perf/results`."


def stored_reports(folder: Path) -> dict[str, Record]:
    """By kind, for the device with the newest survey; the others' surveys; and engine steps."""
    surveys = [reports.read(path, "survey") for path in sorted(folder.glob("survey-*.json"))]
    if not surveys:
        return {}
    device = max(surveys, key=itemgetter("date", "device"))["device"]
    paths = {kind: folder / reports.file_name(kind, device, *rest) for kind, rest in _KINDS.items()}
    found = {kind: reports.read(path, kind) for kind, path in paths.items() if path.exists()}
    # Errors hardly depend on the device, so any one's will do.
    for path in sorted(folder.glob("real_input-*.json"))[:1]:
        found["real_input"] = reports.read(path, "real_input")
    others = {survey["device"]: survey for survey in surveys if survey["device"] != device}
    steps = {p.name: reports.read(p, _ENGINES) for p in sorted(folder.glob(f"{_ENGINES}-*.json"))}
    return found | {_OTHERS: others} | ({_ENGINES: steps} if steps else {})


def _paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def _setup(report: Record) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in report["versions"].items())
    left_out = [
        f"- {case}: {'; '.join(steps)}" for case, steps in report.get("left_out", {}).items()
    ]
    return _paragraphs(
        f"Measured on one {report['device']} on {report['date']}, by `{report['command']}`.\n"
        f"Versions: {versions}.",
        "\n".join(["Left out, for reasons that the report gives:\n", *left_out])
        if left_out
        else "",
    )


def _picture(name: str, text: str, folder: str = "plots") -> str:
    return f"![{text}]({folder}/{name}.png)"


def _losses(survey: Record) -> list[str]:
    gains = {name: summary.gain(case) for name, case in survey["cases"].items()}
    return [f"{name} ({factor(gain)})" for name, gain in gains.items() if gain and gain < 1]


def _headline(survey: Record) -> str:
    rows = [row[:4] for row in summary.group_rows(survey)]
    return _paragraphs(
        f"On one {survey['device']}, against the fastest rival of each case (geometric means).\n"
        f"xsplit is slower in {len(_losses(survey))} of the {len(survey['cases'])} cases.",
        table(rows),
        _picture("context", "Time against context", _PLOTS),
    )


def _groups(survey: Record) -> str:
    losses = ", ".join(_losses(survey))
    return _paragraphs(
        _setup(survey),
        table(summary.group_rows(survey)),
        f"xsplit is slower than the best rival in: {losses}." if losses else "",
        _picture("context", "Time against context"),
        _picture("speed_ups", "Speed-up in each case"),
    )


def _other_devices(surveys: Record) -> str:
    tables = (_paragraphs(_setup(own), table(summary.group_rows(own))) for own in surveys.values())
    return _paragraphs(*tables) or "Only one GPU has been timed."


def _model(report: Record) -> str:
    return _paragraphs(
        _setup(report),
        _picture("model_steps", "Tokens a second against context"),
        "Tokens a second, and xsplit's speed-up over the best rival:",
        table(model.speed_rows(report)),
        "Microseconds of a step with xsplit:",
        table(model.breakdown_rows(report)),
        model.exclusions(),
    )


def _study_rows(report: Record, study: str, heading: str) -> summary.Rows:
    cases = studies.cases_of(report, study)
    names = list(dict.fromkeys(name for results in cases.values() for name in results))
    cells = [[case, *(str(own.get(name, "-")) for name in names)] for case, own in cases.items()]
    return [[heading, *names], *cells]


def _study(study: str, heading: str) -> Callable[[Record], str]:
    def text(report: Record) -> str:
        rows = _study_rows(report, study, heading)
        return table(rows) if rows[1:] else "The stored report does not have this study."

    return text


def _sweep(report: Record) -> str:
    columns = {studies.TUNED: studies.TUNED, "unsplit": "1"}
    columns |= {rule.label: rule.label for rule in studies.STEP_TABLES}
    rows = [["case", *columns, "best forced rule", "its speed-up over tuned"]]
    for case, us in studies.cases_of(report, "split_counts").items():
        best = min((rule for rule in us if rule != studies.TUNED), key=us.__getitem__, default="")
        gain = us[studies.TUNED] / us[best] if best and studies.TUNED in us else None
        cells = [str(us.get(rule, "-")) for rule in columns.values()]
        rows.append([case, *cells, f"{best}: {us[best]}" if best else "-", factor(gain)])
    return _paragraphs(_picture("split_sweep", "Time against forced splits"), table(rows))


def _short_sparse(report: Record) -> str:
    head, *rows = _study_rows(report, "short_sparse", "case")
    names = [f"{name} splits" if name.isdigit() else name for name in head]
    return table([["unsplit" if name == "1 splits" else name for name in names], *rows])


def _real_input(report: Record) -> str:
    source = f"Activations of {report['model']}, at up to {report['tokens']} tokens."
    return _paragraphs(f"{source}\n{_setup(report)}", table(real_input.rows(report)))


def _twins(report: Record) -> str:
    rows = [[twin, factor(mean)] for twin, mean in twins.slowdowns(report["cases"]).items()]
    return _paragraphs(_setup(report), table([["twin", "time"], *rows]))


def _engine_gains(report: Record) -> dict[str, float]:
    """By batch, over the engine's own backend, which a report lists second."""
    ours, theirs, *_ = report["step_ms"].values()
    return {batch: theirs[batch] / ms for batch, ms in ours.items()}


def _engine_steps(steps: Record) -> str:
    texts = []
    for report in steps.values():
        times = report["step_ms"]
        rows = [
            [batch, *(f"{ms[batch]:.3f}" for ms in times.values()), f"{gain:.3f}x"]
            for batch, gain in _engine_gains(report).items()
        ]
        texts += [_setup(report["setup"]), table([["batch", *times, "speed-up"], *rows])]
    return _paragraphs(*texts)


def _engine_headline(steps: Record) -> str:
    rows = [["model", "GPU", "vLLM's decode step, over FlashAttention-3"]]
    for report in steps.values():
        setup, gain = report["setup"], geometric_mean(_engine_gains(report).values())
        rows.append([setup["command"].split()[-1], setup["device"], factor(gain)])
    return table(rows)


# By the name in a page: the kind of report that a block shows, and its text.
_BLOCKS: dict[str, tuple[str, Callable[[Record], str]]] = {
    "headline": ("survey", _headline),
    "groups": ("survey", _groups),
    "cases": ("survey", lambda survey: table(summary.case_rows(survey))),
    _OTHERS: (_OTHERS, _other_devices),
    "twins": ("twins", _twins),
    "model": ("model", _model),
    "studies": ("studies", _setup),
    "split counts": ("studies", _sweep),
    "short sparse": ("studies", _short_sparse),
    "table width": ("studies", _study("table_width", "tokens")),
    "shared fraction": ("studies", _study("shared_fraction", "shared")),
    "host time": ("studies", _study("host_time", "case")),
    "cliffs": ("studies", _study("cliffs", "change")),
    "together and apart": ("studies", _study("together_and_apart", "chunk, policy")),
    "large batches": ("studies", _study("large_batches", "requests")),
    "long request": ("studies", _study("long_request", "shape")),
    "scratch": ("studies", _study("scratch", "shape")),
    "new batch size": ("studies", _study("new_batch_size", "shape")),
    "real input": ("real_input", _real_input),
    "engine steps": (_ENGINES, _engine_steps),
    "engine headline": (_ENGINES, _engine_headline),
}


def current_pages(root: Path, found: dict[str, Record]) -> dict[Path, str]:
    blocks = {
        name: text(found[kind]) if kind in found else _NO_REPORT
        for name, (kind, text) in _BLOCKS.items()
    }
    return {root / name: filled((root / name).read_text("utf-8"), blocks) for name in PAGES}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--results", type=Path, default=reports.RESULTS, help="the stored reports")
    parser.add_argument("--root", type=Path, default=HERE.parent, help="where the README lies")


def run(args: argparse.Namespace) -> int:
    from . import plots  # only this needs matplotlib

    found = stored_reports(args.results)
    pictures = {
        "survey": (plots.context, plots.speed_ups),
        "studies": (plots.split_sweep,),
        "model": (plots.model_steps,),
    }
    for path, text in current_pages(args.root, found).items():
        path.write_text(text, "utf-8")
        print(f"Wrote {path}")
    for kind, report in found.items():
        for draw in pictures.get(kind, ()):
            path = args.root / _PLOTS / f"{draw.__name__}.png"
            path.parent.mkdir(exist_ok=True)
            draw(report).savefig(path)
            print(f"Wrote {path}")
    for kind in sorted(_KINDS.keys() - found.keys()):
        print(f"{args.results} has no {kind} report, and the pages say so.")
    return 0
