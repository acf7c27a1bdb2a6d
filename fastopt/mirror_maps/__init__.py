"""Mirror maps: the geometries in which mirror descent steps. They know nothing of the data."""

from fastopt.mirror_maps.custom import CustomMap
from fastopt.mirror_maps.entropy import Entropy
from fastopt.mirror_maps.euclidean import Euclidean
from fastopt.mirror_maps.protocol import MirrorMap

__all__ = ["CustomMap", "Entropy", "Euclidean", "MirrorMap"]
