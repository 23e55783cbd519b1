"""The kernels, by topic. Importing this fills `dispatch.KERNELS`."""

from lazygrad.nn._torch.ops import (  # noqa: F401
    complex,
    elementwise,
    embeddings,
    images,
    indexing,
    layers,
    lists,
    products,
    random,
    reductions,
    storage,
)
