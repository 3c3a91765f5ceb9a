"""Backdoor triggers: label-independent waveform transforms, and their registry."""

from earmark.registry import Registry
from earmark.triggers.base import Materials, Trigger
from earmark.triggers.daba import DABA
from earmark.triggers.flowmur import FlowMur
from earmark.triggers.jingleback import JingleBack
from earmark.triggers.pbsm import PBSM
from earmark.triggers.piba import PIBA
from earmark.triggers.pitch import Pitch
from earmark.triggers.tuap import TUAP
from earmark.triggers.ultrasonic import Ultrasonic
from earmark.triggers.vsvc import VSVC

__all__ = [
    "DABA",
    "PBSM",
    "PIBA",
    "TRIGGERS",
    "TUAP",
    "VSVC",
    "FlowMur",
    "JingleBack",
    "Materials",
    "Pitch",
    "Trigger",
    "Ultrasonic",
]

TRIGGERS = Registry[Trigger](
    "trigger",
    {
        "pbsm": "earmark.triggers.pbsm:PBSM",
        "vsvc": "earmark.triggers.vsvc:VSVC",
        "pitch": "earmark.triggers.pitch:Pitch",
        "ultrasonic": "earmark.triggers.ultrasonic:Ultrasonic",
        "jingleback": "earmark.triggers.jingleback:JingleBack",
        "daba": "earmark.triggers.daba:DABA",
        "piba": "earmark.triggers.piba:PIBA",
        "tuap": "earmark.triggers.tuap:TUAP",
        "flowmur": "earmark.triggers.flowmur:FlowMur",
    },
)
