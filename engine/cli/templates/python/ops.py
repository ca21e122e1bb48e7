"""The operators of the domain `@DOMAIN@`."""

import numpy as np
import opweave
from numpy.typing import NDArray


@opweave.operator(
    "@DOMAIN@",
    pure=True,
    examples=[opweave.Example([["I think so", ""]], [[2, 0]], attrs={"min_length": 2})],
)
def count_words(lines: NDArray[np.str_], *, min_length: int = 1) -> NDArray[np.int64]:
    """Counts the words in each line that have at least `min_length` characters."""
    counts = [sum(len(word) >= min_length for word in line.split()) for line in lines.flat]
    return np.array(counts, np.int64).reshape(lines.shape)
