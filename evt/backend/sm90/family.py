"""evt's own warp-specialised Hopper kernel."""

from evt.backend.family import Family
from evt.backend.sm90.candidates import candidates
from evt.backend.sm90.cost_model import estimator
from evt.backend.sm90.nodes import IMPLEMENTATIONS
from evt.backend.sm90.plan import Sm90Plan

FAMILY = Family(Sm90Plan, IMPLEMENTATIONS, candidates, estimator)
