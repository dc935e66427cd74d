// The pattern of asc-devkit's data_copy example: loads alone, all into one buffer.
#include <algorithm>

#include "examples.h"

namespace calibration {

void CopyKernel(const Copy& copy) {
    if (copy.toL1 != ASCEND_IS_AIC) {
        return;
    }
    constexpr uint32_t kRows = 12288;
    const GlobalTensor<half> matrix = At<half>(kTensors, uint64_t{2} * kRows * copy.width);
    const LocalTensor<half> tile(copy.toL1 ? TPosition::A1 : TPosition::VECCALC, 0, copy.tileRows * copy.tileCols);
    const uint32_t ownRows = kRows / GetBlockNum();
    const uint32_t stripCols = copy.width / copy.strips;
    for (uint32_t pass = 0; pass < copy.strips * copy.passes; ++pass) {
        for (uint32_t row = 0; row < ownRows; row += copy.tileRows) {
            const auto strip = matrix[(GetBlockIdx() * ownRows + row) * copy.width + pass / copy.passes * stripCols];
            for (uint32_t col = 0; col < stripCols; col += copy.tileCols) {
                const uint32_t cols = std::min(copy.tileCols, stripCols - col);
                if (copy.toL1) {
                    ToL1(tile, strip[col], copy.tileRows, cols, copy.width);
                } else {
                    DataCopyPad(tile, strip[col], {copy.tileRows, 2 * cols, 2 * (copy.width - cols), 0}, {});
                }
            }
        }
    }
}

}  // namespace calibration
