"""The project's speed targets, and whether a result meets them. One that was not measured is left out."""

from benchmarks.report import Entry

_HEADLINE = ("resnet18", 128, 32)
_HEADLINE_METHODS = ("law", "fgsm-rs", "pgd")
# GradAlign's double backward is not fused. LAS's baseline is a masked loop, which runs dead steps.
_OWN_SPEED_UPS = {"grad-align": 1.2, "las-at": 3.0}
_LAS_OVER_PGD = 1.25
_LAS_ATTACK_EXCESS = 1.15
# Model, batch size and image size. None is any.
_SPEED_UPS: dict[tuple[str, int | None, int], float] = {
    _HEADLINE: 2.0,
    ("resnet18", 512, 32): 1.5,
    ("wrn-34-10", None, 32): 1.5,
    ("torchvision:resnet50", None, 224): 1.5,
}


def _at_least(name: str, value: float, goal: float) -> Entry:
    return {"target": f"{name} at least {goal:g}", "value": value, "met": value >= goal}


def _at_most(name: str, value: float, goal: float) -> Entry:
    return {"target": f"{name} at most {goal:g}", "value": value, "met": value <= goal}


def _no_slower(ours: Entry, other: Entry) -> Entry:
    return _at_least(f"speed-up over {other['name']}", other["ms"]["q50"] / ours["ms"]["q50"], 1)


def kernel_targets(result: Entry) -> list[Entry]:
    """For a result from a GPU."""
    timed = {entry["name"]: entry for entry in result["contenders"] if "error" not in entry}
    if result["size"] == "large" and "ours" in timed:
        return [_at_least("share of copy", timed["ours"]["share_of_copy"], 0.8)]
    if result["size"] != "cifar" or not {"ours", "eager"} <= timed.keys():
        return []
    return [
        _at_least(f"speed-up over eager ({label})", timed["eager"][key]["q50"] / timed["ours"][key]["q50"], 2)
        for key, label in (("device_us", "device"), ("call_us", "Python call"))
        if key in timed["eager"]
    ]


def step_targets(result: Entry, model: str, batch_size: int, image_size: int, on_gpu: bool) -> list[Entry]:
    timed = {entry["name"]: entry for entry in result["variants"] if "error" not in entry}
    if "ours" not in timed:
        return []
    ours, method, targets = timed["ours"], result["name"], []
    # Beating the baselines proves nothing unless the strongest one ran.
    raced = any(name.startswith("tuned") for name in timed)
    headline = (model, batch_size, image_size) == _HEADLINE
    if not on_gpu:
        if raced and (method, model) == ("law", "resnet18"):
            targets.append(_at_least("speed-up over the best baseline", ours["speed_up"], 1))
        if "plain" in timed:
            targets.append(_no_slower(ours, timed["plain"]))
        return targets
    goal = _SPEED_UPS.get((model, batch_size, image_size)) or _SPEED_UPS.get((model, None, image_size))
    if raced and goal and (headline or method in _HEADLINE_METHODS):
        goal = _OWN_SPEED_UPS.get(method, goal)
        targets.append(_at_least("speed-up over the best baseline", ours["speed_up"], goal))
        if method in _HEADLINE_METHODS:
            memory = ours["peak_mb"] / timed[result["best_baseline"]]["peak_mb"]
            targets.append(_at_most("peak memory over the best baseline's", memory, 1))
    if headline and method == "law" and "bf16" in timed:
        targets.append(_no_slower(ours, timed["bf16"]))
    if ours["caches"] != "partly warm":
        limit = 10 if ours["caches"] == "warm" else 60
        targets.append(_at_most(f"seconds to a first step ({ours['caches']})", ours["first_step_s"], limit))
    return targets


def _our_time(results: list[Entry], method: str) -> float | None:
    entries = (entry for result in results if result["name"] == method for entry in result["variants"])
    return next((entry["ms"]["q50"] for entry in entries if entry["name"] == "ours" and "ms" in entry), None)


def add_targets_between_methods(
    results: list[Entry], model: str, batch_size: int, image_size: int, on_gpu: bool
) -> None:
    """For a finished race. LAS's time includes its strategy steps."""
    las, pgd = _our_time(results, "las-at"), _our_time(results, "pgd")
    if las and pgd and on_gpu and (model, batch_size, image_size) == _HEADLINE:
        result = next(result for result in results if result["name"] == "las-at")
        result["targets"].append(_at_most("time over our pgd's", las / pgd, _LAS_OVER_PGD))


def sorted_attack_target(excess: float) -> Entry:
    return _at_most("las-at's attack FLOPs over its mean step count's", excess, _LAS_ATTACK_EXCESS)


def compat_target(speed_up: float, on_gpu: bool) -> Entry:
    return _at_least("speed-up over the original", speed_up, 4 if on_gpu else 1)


def quick_answer_target(entry: Entry) -> Entry:
    return _at_most(f"seconds for {entry['name']},", entry["seconds"]["q50"], 0.3)


def evaluation_targets(result: Entry, on_gpu: bool) -> list[Entry]:
    ours, targets = result["contenders"][0], []
    if "speed_up" in result:
        extra = result["survive_only_ours"] - result["survive_only_reference"]
        shared = result["shared_samples"]
        targets += [
            _at_least("speed-up over the reference", result["speed_up"], 5 if on_gpu else 1.5),
            _at_most(f"more survivors than the reference, of {shared:,},", extra, max(shared // 500, 1)),
        ]
    full_size = (result["model"], result["shape"], ours["samples"]) == ("resnet18", [3, 32, 32], 10_000)
    if on_gpu and full_size and "error" not in ours:
        total = ours["start_up_s"] + ours["seconds"]
        targets.append(_at_most("seconds for 10,000 images, with start-up,", total, 180))
    return targets


def loader_targets(result: Entry) -> list[Entry]:
    rates = {
        entry["name"]: entry["images_per_s"]["q50"] for entry in result["contenders"] if "error" not in entry
    }
    goals = {
        "small": [("resident", "DataLoader", 10), ("resident", "stock ffcv", 2)],
        "large": [("torch", "stock ffcv", 1)],
    }
    return [
        _at_least(f"{ours} over {other}", rates[ours] / rates[other], goal)
        for ours, other, goal in goals[result["name"]]
        if {ours, other} <= rates.keys()
    ]


def waiting_targets(result: Entry) -> list[Entry]:
    """For a result from a GPU."""
    fed = (entry for entry in result["feeds"][1:] if "waiting" in entry)
    return [_at_most(f"% of a step waiting for {entry['name']},", 100 * entry["waiting"], 3) for entry in fed]


def scaling_targets(runs: list[Entry]) -> list[Entry]:
    """Growth over the data's growth. 1 is linear, and the rest is room for noise.

    System time is left out: it follows the state of the page cache and the disk.
    """
    targets = []
    for name in ("pack", "stream"):
        few, many = (run for run in runs if run["name"] == name)
        for key, label in (("user_seconds", "user time"), ("peak_mb", "memory")):
            if few.get(key) and key in many:
                growth = many[key] / few[key] / (many["images"] / few["images"])
                targets.append(_at_most(f"{name}: {label} an image, large set over small,", growth, 1.25))
    return targets
