"""The columns of the papers' tables, each as the settings in which it differs from the full agent."""

import math
import random
from types import ModuleType
from typing import Any

import mssa_sac
import unreal_a3c
from mssa_sac import ROBUST

SCRIPTS: dict[str, ModuleType] = {"mssa": mssa_sac, "unreal": unreal_a3c}

NO_ROT, NO_INV, NO_CURL, NO_GRAY = {"lambda_rot": 0}, {"lambda_inv": 0}, {"lambda_curl": 0}, {"gray_prob": 0}
NO_PC, NO_RP, NO_VR = {"lambda_pc": 0}, {"lambda_rp": 0}, {"lambda_vr": 0}

VARIANTS: dict[str, dict[str, dict[str, Any]]] = {
    "mssa": {
        "sac": NO_ROT | NO_INV | NO_CURL | NO_GRAY,
        "rad": NO_ROT | NO_INV | NO_CURL,
        "pad": {**NO_ROT, **NO_CURL, **NO_GRAY, "lambda_mode": "separate"},  # scored by adapt.py
        "mssa": {},
        "id-curl": NO_ROT,
        "rot-curl": NO_INV,
        "rot-id": NO_CURL,
        "no-gray": NO_GRAY,
        "joint": {"lambda_mode": "joint"},
        "separate": {"lambda_mode": "separate"},
        "robust": ROBUST,
        "robust-no-color": ROBUST | {"color_std": 0},
        "robust-no-texture": ROBUST | {"texture_prob": 0},
    },
    "unreal": {
        "a3c": NO_PC | NO_RP | NO_VR,
        "unreal": {},
        "pc": NO_RP | NO_VR,
        "rp": NO_PC | NO_VR,
        "vr": NO_PC | NO_RP,
        **{kind: {**NO_RP, **NO_VR, "control": kind} for kind in ("feature", "change", "reconstruction")},
    },
}

# The robustness study draws these log-uniformly. Sample i is the same draw for both agents.
STUDY = {"a3c-sampled": "a3c", "unreal-sampled": "unreal"}
STUDY_RANGES = {"learning_rate": (1e-4, 5e-3), "ent_coef": (5e-4, 1e-2), "lambda_pc": (0.01, 0.1)}


def variants_of(script: str) -> list[str]:
    return [*VARIANTS[script], *(STUDY if script == "unreal" else ())]


def settings_of(script: str, variant: str, seed: int) -> dict[str, Any]:
    if variant not in STUDY:
        return VARIANTS[script][variant]
    draw = random.Random(seed).uniform
    sampled = {name: float(f"{math.exp(draw(*map(math.log, ends))):.3g}") for name, ends in STUDY_RANGES.items()}
    return sampled | VARIANTS[script][STUDY[variant]]


def as_flags(settings: dict[str, Any]) -> list[str]:
    """The words of a command line that gives these settings."""
    words = []
    for name, value in settings.items():
        name, text = name.replace("_", "-"), str(value)
        switch = {"True": [f"--{name}"], "False": [f"--no-{name}"]}
        words += switch.get(text, [f"--{name}={text}"] if text.startswith("-") else [f"--{name}", text])
    return words
