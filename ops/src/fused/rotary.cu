// RotateHalves: a thread for each element of the first half of a row, and its partner.

#include "support/data.cuh"

// The first walk gives the rows of `x` and `cos`, and the second those of `sin`.
KERNEL RotateHalves(Data x, Data cos, Data sin, Data out, unsigned pairs, Divisor half, Walk first,
                    Walk second) {
    if (thread_index() >= pairs) return;
    auto [row, column] = half.divide(thread_index());
    const Offsets rows = first.offsets(row);
    const Data all[] = {x, cos, sin};
    const unsigned own[] = {rows.first, rows.second, second.offsets(row).first};
    Raw<1> raw[3][2];
    EACH(i, 3) EACH(j, 2) raw[i][j] = fetch<1>(all[i], (2 * own[i] + j) * half.value + column);
    const auto at = [&](unsigned i, unsigned j) { return widen(raw[i][j], all[i].type)[0]; };
    store<1>(out, 2 * row * half.value + column, {at(0, 0) * at(1, 0) - at(0, 1) * at(2, 0)});
    store<1>(out, (2 * row + 1) * half.value + column, {at(0, 1) * at(1, 1) + at(0, 0) * at(2, 1)});
}
