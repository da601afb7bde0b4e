"""The commands `inspect`, `profile` and `compare`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from strida import tools
from strida.cli import options, paths, terminal
from strida.cli.arrays import InputReader
from strida.ir.graph import TensorInfo
from strida.runtime.inputs import describe
from strida.tools.comparison import Comparison
from strida.tools.inspection import PlanBreak, PlanStep, Summary, breaks_of, plan_of
from strida.tools.profiling import Profile
from strida.tools.units import amount, duration, shape_text

_STAGE_HELP = "Print the model as it is after a stage: graph, lowered, the name of a pass, fused or executable."
_SHOWN = 60  # characters of each entry of metadata; --json has them all


def inspect(
    source: options.Source,
    inputs: options.Inputs = None,
    plan: Annotated[bool, Option("--plan", help="Run it once, and list the fused steps and their devices.")] = False,
    code: Annotated[bool, Option("--source", help="Run it once, and print each kernel's generated code.")] = False,
    stage: Annotated[list[str] | None, Option(metavar="NAME", help=_STAGE_HELP)] = None,
    shape: options.Shapes = None,
    size: options.Sizes = None,
    device: options.Device = "cpu",
    place: options.Places = None,
    threads: options.Threads = None,
    precision: options.Precision = "fp32",
    as_json: options.Json = False,
) -> None:
    """Show a model's inputs, outputs, state and operators."""
    paths.check_order(source, inputs or ())
    summary = tools.inspect(source)
    if shape and not summary.problem:
        opened = options.load_model(source, shape)
        summary = replace(summary, inputs=opened.inputs, outputs=opened.outputs)
    if not as_json and not stage:
        _print_summary(summary)
    steps, breaks, stages = list[PlanStep](), list[PlanBreak](), dict[str, str]()
    if (plan or code or stage) and not summary.problem:
        model = options.load_model(source, shape, device, place, threads, precision)
        arrays = InputReader(model, size, None, None).complete(inputs)
        if plan or code:
            steps, breaks = plan_of(model, arrays), breaks_of(model)
        if stage:
            from strida.tools.stages import stages_of

            stages = stages_of(model, stage, arrays)
    sources = {step.kernel: step.source for step in steps if step.source}
    if as_json:
        listed = [{key: value for key, value in vars(step).items() if key != "source"} for step in steps]
        extras = ({"plan": listed, "breaks": breaks} if plan else {}) | ({"source": sources} if code else {})
        terminal.print_json(vars(summary) | extras | ({"stages": stages} if stage else {}))
    else:
        if plan:
            _print_plan(steps, breaks)
        for name, text in stages.items():
            terminal.say(f"== {name}", *text.split("\n"), "")
        for text in sources.values() if code else ():
            terminal.say("", *text.split("\n"))
    if summary.problem:
        terminal.note(f"Unsupported: {summary.problem}")
        raise Exit(1)


def _print_plan(steps: list[PlanStep], breaks: list[PlanBreak]) -> None:
    rows = ((step.plan, step.device, step.kernel, shape_text(step.shape), ", ".join(step.nodes)) for step in steps)
    terminal.say()
    if steps:
        terminal.table([">Plan", "Device", "Kernel", "Shape", "Nodes"], rows)
    for each in breaks:
        terminal.say(f"{each.node} {'runs on the host' if each.on_host else 'begins a new plan'}: {each.why}")


def _print_summary(summary: Summary) -> None:
    for heading, infos in ("Input", summary.inputs), ("Output", summary.outputs), ("State", summary.state):
        if infos:
            terminal.table([heading, "Type", ""], ((info.name, describe(info), _quantization(info)) for info in infos))
            terminal.say()
    if summary.signatures:
        terminal.say(f"Signatures: {', '.join(summary.signatures)}", "")
    if summary.metadata:
        terminal.table(["Metadata", "Value"], ((key, _abridged(text)) for key, text in summary.metadata.items()))
        terminal.say()
    if summary.operators:
        marks = {"compiled": "", "host": "host step", "missing": "MISSING"}
        rows = ((use.name, use.opset, use.count, marks[use.support]) for use in summary.operators)
        terminal.table(["Operator", ">Opset", ">Count", ""], rows)
        nodes = sum(use.count for use in summary.operators)
        terminal.say("", f"{nodes} nodes, {amount(summary.weight_bytes)} of weights")


def _quantization(info: TensorInfo) -> str:
    return "" if info.scale is None else f"scale {info.scale:.8g}, zero point {info.zero_point or 0}"


def _abridged(text: str) -> str:
    lines = text.splitlines()
    joined = ", ".join(lines)
    return joined[:_SHOWN] + ("..." if joined[_SHOWN:] else "") + (f" ({len(lines)} lines)" if lines[1:] else "")


def profile(
    source: options.Source,
    inputs: options.Inputs = None,
    runs: Annotated[int, Option(help="Each step's time is its median over these.")] = 10,
    top: Annotated[int, Option(min=0, help="How many steps to print; 0 prints all.")] = 20,
    trace: Annotated[Path | None, Option(metavar="FILE", help="Write a Chrome trace.")] = None,
    html: Annotated[Path | None, Option(metavar="FILE", help="Write a page of charts.")] = None,
    shape: options.Shapes = None,
    size: options.Sizes = None,
    seed: options.Seed = 0,
    mean: options.Mean = None,
    std: options.Std = None,
    device: options.Device = "cpu",
    place: options.Places = None,
    threads: options.Threads = None,
    precision: options.Precision = "fp32",
    as_json: options.Json = False,
) -> None:
    """Time each kernel of a model."""
    paths.check_order(source, inputs or ())
    paths.check_suffix(trace, "a trace in JSON", ".json")
    paths.check_suffix(html, "an HTML page", ".html", ".htm")
    model = options.load_model(source, shape, device, place, threads, precision)
    found = tools.profile(model, InputReader(model, size, mean, std, seed).complete(inputs), runs=runs)
    if trace:
        found.save_trace(trace)
    if html:
        found.save_html(html, f"{Path(source).name} on {device}")
    if as_json:
        rates = "gflops_per_second", "gigabytes_per_second"
        steps = [vars(step) | {rate: getattr(step, rate) for rate in rates} for step in found.steps]
        terminal.print_json({"seconds": found.seconds, "steps": steps})
    else:
        _print_profile(found, top or len(found.steps))


def _print_profile(found: Profile, count: int) -> None:
    rows = [
        (
            duration(step.seconds),
            f"{found.share_of(step):.1%}",
            f"{step.gflops_per_second:.1f}",
            f"{step.gigabytes_per_second:.1f}",
            step.calls,
            f"{step.kind} {shape_text(step.shape)}",
            ", ".join(step.nodes),
        )
        for _, step in found.hot_spots()[:count]
    ]
    terminal.table([">Time", ">Share", ">GFLOP/s", ">GB/s", ">Calls", "Kernel", "Nodes"], rows)
    rest = f"; --top 0 shows the other {len(found.steps) - count}" if len(found.steps) > count else ""
    terminal.say("", f"{duration(found.seconds)} in {len(found.steps)} steps{rest}")


def compare(
    source: options.Source,
    inputs: options.Inputs = None,
    against: Annotated[
        str | None, Option(help="The device that is taken to be right: reference, or --device for a second model.")
    ] = None,
    against_precision: Annotated[str, Option(help="Its precision.")] = "fp32",
    tolerance: Annotated[
        float | None, Option(help="As a share of a tensor's largest value. By default 0.001, or 0.03 for 16 bits.")
    ] = None,
    shape: options.Shapes = None,
    size: options.Sizes = None,
    seed: options.Seed = 0,
    mean: options.Mean = None,
    std: options.Std = None,
    device: options.Device = "cpu",
    threads: options.Threads = None,
    precision: options.Precision = "fp32",
    as_json: options.Json = False,
) -> None:
    """Find where two devices or precisions part, or compare MODEL with a second model that follows it."""
    paths.check_order(source, inputs or ())
    other = next((argument for argument in inputs or () if paths.is_model(argument)), None)
    arguments = [argument for argument in inputs or () if argument != other]
    feeds = InputReader(options.load_model(source, shape), size, mean, std, seed).complete(arguments)
    with terminal.progress_shown():
        found = tools.compare(
            source,
            feeds,
            other=other,
            shapes=options.parse_shapes(shape),
            device=device,
            precision=precision,
            threads=threads,
            against=against,
            against_precision=against_precision,
            tolerance=tolerance,
        )
    if as_json:
        terminal.print_json(found)
    elif other:
        _print_models(found, f"{source} and {other}")
    else:
        _print_comparison(found, f"{device} ({precision}) and {against or 'reference'} ({against_precision})")
    if found.first:
        raise Exit(1)


def _print_models(found: Comparison, sides: str) -> None:
    rows = (
        (
            each.tensor,
            f"{each.error:.2g}",
            "" if each.centred_cosine is None else f"{each.centred_cosine:.4f}",
            "" if each.top1_agreement is None else f"{each.top1_agreement:.1%}",
            "agrees" if each.agrees else "DIFFERS",
        )
        for each in found.outputs
    )
    terminal.table(["Output", ">Error", ">Centred cosine", ">Top-1 agreement", ""], rows)
    terminal.say("", f"{sides} {'differ by more than' if found.first else 'agree within'} {found.tolerance:g}")


def _print_comparison(found: Comparison, sides: str) -> None:
    rows = ((each.tensor, f"{each.error:.2g}", "agrees" if each.agrees else "DIFFERS") for each in found.outputs)
    terminal.table(["Output", ">Error", ""], rows)
    if (first := found.first) is None:
        terminal.say("", f"{sides} agree within {found.tolerance:g}")
        return
    terminal.say("", f"{sides} part at the tensor {first.tensor!r}, by {first.error:.2g}")
    terminal.say(f"It is made by {first.node}, whose inputs agree within {found.tolerance:g}")
    for kernel, nodes in first.kernels.items():
        terminal.say(f"  {kernel} computes {', '.join(nodes)}")
