// Proof that a kernel ran: CANN's launch functions report success even where they could not load it.
#pragma once

#include "rows.h"

namespace npo {

__aicore__ inline void MarkWord(const NpoProbeArgs& args, uint32_t index) {
    const LocalTensor<int32_t> word(TPosition::VECCALC, 0, kDataBlockBytes / sizeof(int32_t));
    word.SetValue(0, 1);
    Fence<HardEvent::S_MTE3>();
    MoveRows<Way::kOut>(Vector(word, 1), Global<int32_t>(args.words), index, 0);
}

}  // namespace npo
