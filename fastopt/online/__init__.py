"""Online learners: each plays a point, is shown the round's loss, and keeps track of its regret."""

from fastopt.online.descent import OnlineGradientDescent, OnlineMirrorDescent
from fastopt.online.hedge import Hedge
from fastopt.online.learner import Trace

__all__ = ["Hedge", "OnlineGradientDescent", "OnlineMirrorDescent", "Trace"]
