"""Models that users pickled with the first release name their activations and dropouts under this module."""

from lazygrad.nn.layers.activation import *  # noqa: F403
from lazygrad.nn.layers.dropout import *  # noqa: F403
