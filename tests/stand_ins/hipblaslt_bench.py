"""A stand-in for `hipblaslt-bench`, with its traps.

A race runs inflated, its bracket numbers drift, a wrong solution can be the Winner, and an index
that does not fit ends with status 0. A scenario can add a crash, a hang or an older release.
"""

import json
import os
import random
import signal
import sys
import time

SWITCHES = ["any_stride", "bias_vector", "print_kernel_info", "use_gpu_timer", "verify", "swizzleA"]
VALUED = [
    *(name.format(x) for name in ("ld{}", "stride_{}", "{}_type") for x in "abcd"),
    *("alpha", "beta", "transA", "transB", "batch_count", "compute_type", "scale_type"),
    *("bias_type", "bias_source", "activation_type", "api_method", "algo_method", "device"),
    *("solution_index", "requested_solution", "iters", "cold_iters", "rotating", "workspace"),
    *("skip_slow_solution_ratio", "scaleA", "scaleB"),
]
NAME = "Cijk_Alik_Bljk_BBS_BH_UserArgs_MT128x128x64_MI16x16x1_SN_GSU1_K1_MIWT4_4_WG32_8_1_WGM8"
DEFAULT = 300100


def parse(words, valued):
    options, rest = {"algo_method": "heuristic"}, iter(words)
    for word in rest:
        name = word.lstrip("-")
        if name not in [*"mnk", *SWITCHES, *valued]:
            print(f"Option {word} is not defined.", file=sys.stderr)
            sys.exit(255)
        options[name] = True if name in SWITCHES else next(rest)
    if "HIPBLASLT_TUNING_FILE" in os.environ:
        options["algo_method"] = "all"
    return options


def print_row(position, index, tflops, options, problem, chance):
    flops = 2 * int(options["m"]) * int(options["n"]) * int(options["k"])
    us = flops / (tflops * chance.gauss(1, problem.get("noise", 0.004))) / 1e6
    columns = ["transA", "transB", "batch_count", *"mnk", "a_type", "d_type"]
    cells = {name: options.get(name, 1) for name in columns}
    cells |= {"hipblaslt-Gflops": f"{flops / us / 1e3:.6g}", "us": f"{us:.6g}"}
    if options.get("verify"):
        error = "nan" if index in problem.get("wrong", ()) else 3e-4
        cells |= {"CPU-us": 5e6, "norm_error": error, "atol": 1e-5, "rtol": 1e-5}
    print(f"[{position}]:{','.join(cells)}\n    {','.join(map(str, cells.values()))}")
    if index > 0:
        name = problem.get("names", {}).get(str(index), NAME)
        print(f"    --Solution index: {index}\n    --Solution name:  {name}")
        print(f"    --kernel name:    {name.removesuffix('_WGM8')}")


def main(launcher, *words):
    with open(f"{launcher}.scenario") as file:  # noqa: PTH123 (pathlib would slow every start)
        scenario = json.load(file)
    with open(f"{launcher}.calls", "a+") as file:  # noqa: PTH123
        chance = random.Random(file.tell())
        print(json.dumps(words), file=file)
    version = scenario.get("version", 100201)
    valued = [*VALUED, "scaleC", "scaleD"] if version >= 100000 else VALUED
    if words == ("--help",):
        print(*(f"--size{size} |-{size} <value>" for size in "mnk"), sep="\n")
        print(*(f"--{name} <value>  Text" for name in valued), sep="\n")
        print(*(f"--{name}  Text" for name in SWITCHES), sep="\n")
        return
    options = parse(words, valued)
    print(f"hipBLASLt version: {version}\nhipBLASLt git version: {scenario.get('git', 'ab12cd34')}")
    print(f"Device ID {options.get('device', 0)} : AMD Instinct MI355X gfx950:sramecc+:xnack-")
    print("with 309.2 GB memory, max. SCLK 2400 MHz, max. MCLK 2000 MHz")
    problem = scenario | scenario.get("x".join(options[size] for size in "mnk"), {})
    rates = problem.get("tflops", {DEFAULT: 100, 300200: 120, 300300: 90, 300400: 60})
    rates = {int(index): rate for index, rate in rates.items()}
    if int(options.get("scaleA", 0)) >= 3:
        if options["algo_method"] == "all":
            print('MX data types do not support algorithm "all"')
            return
        rates = {-index: rate for index, rate in rates.items()}
    first, *others = rates
    chance.shuffle(others)
    lists_all = options.get("requested_solution") == "-1" and not problem.get("short_heuristic")
    is_race = options["algo_method"] == "all" or lists_all
    chosen = [first, *others] if is_race else [int(options.get("solution_index", first))]
    if chosen[0] not in rates or problem.get("unsupported"):
        print("error: NO solution found! at testing_matmul.hpp:2741", file=sys.stderr)
        return
    print(f"Is supported {len(chosen)} / Total solutions: {len(chosen)}")
    if is_race:
        rates = {index: rate * problem.get("inflation", 1.25) for index, rate in rates.items()}
        rates |= {int(index): rate for index, rate in problem.get("claimed", {}).items()}
        chosen.sort(key=lambda index: index in (problem.get("crashes"), problem.get("hangs")))
    for position, index in enumerate(chosen):
        sys.stdout.flush()
        if index == problem.get("crashes"):
            print("Memory access fault by GPU node-2", file=sys.stderr, flush=True)
            os.kill(os.getpid(), signal.SIGKILL)
        if index == problem.get("hangs"):
            time.sleep(60)
        print_row(position, index, rates[index], options, problem, chance)
    if len(chosen) > 1:
        print("Winner: ")
        best = max(chosen, key=rates.get)
        print_row(chosen.index(best), best, rates[best], options, problem, chance)


if __name__ == "__main__":
    main(*sys.argv[1:])
